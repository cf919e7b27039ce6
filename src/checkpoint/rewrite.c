#include "checkpoint/rewrite.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "checkpoint/folder.h"
#include "checkpoint/safetensors_header.h"

enum {
    BLOCK_BYTES = 8 << 20,
    MAX_METADATA_BYTES = 256 << 20,
};

struct writer {
    const struct rewrite *rewrite;
    const struct staging *staging;
    struct tensor *tensors; // in the order of the original's files
    int64_t count;
    char twin_name[PATH_MAX]; // of the tensor that untying adds
    struct buffer block;
    int64_t done_bytes, total_bytes;
    struct error *err;
};

static const char *file_name(const struct tensor *tensor) {
    return strrchr(tensor->path, '/') + 1;
}

// The half of a tied pair that the original leaves out starts as the other half.
static bool add_twin(struct writer *writer) {
    const struct tensor_set *set = writer->rewrite->tensors;
    const struct tensor *embedding = tensor_set_find(set, "embed_tokens.weight");
    const struct tensor *head = tensor_set_find(set, "lm_head.weight"),
                        *norm = tensor_set_find(set, "norm.weight");
    if (embedding && head)
        return true;
    struct tensor *twin = &writer->tensors[writer->count++];
    *twin = embedding ? *embedding : *head;
    twin->name = embedding ? "lm_head.weight" : "embed_tokens.weight";
    twin->stored_name = writer->twin_name;
    int prefix = embedding ? 0 : (int)(norm->name - norm->stored_name);
    return path_format(writer->twin_name, writer->err, "%.*s%s", prefix, norm->stored_name, twin->name);
}

static int compare_places(const void *left, const void *right) {
    const struct tensor *a = left, *b = right;
    int order = strcmp(a->path, b->path);
    order = order ? order : (a->data > b->data) - (a->data < b->data);
    return order ? order : strcmp(a->name, b->name);
}

static bool list_tensors(struct writer *writer) {
    const struct tensor_set *set = writer->rewrite->tensors;
    writer->count = tensor_set_count(set);
    writer->tensors = calloc(writer->count + 1, sizeof *writer->tensors);
    if (!writer->tensors)
        return fail_memory(writer->err);
    memcpy(writer->tensors, tensor_set_list(set), writer->count * sizeof *writer->tensors);
    if (writer->rewrite->unties_head && !add_twin(writer))
        return false;
    qsort(writer->tensors, writer->count, sizeof *writer->tensors, compare_places);
    for (int64_t i = 0; i < writer->count; i++)
        writer->total_bytes += writer->tensors[i].bytes;
    return true;
}

static bool report(const struct writer *writer) {
    return report_progress(writer->rewrite->reporter, "Writing weights", writer->done_bytes,
                           writer->total_bytes) ||
           fail(writer->err, ERROR_CANCELLED, "writing %s was cancelled", writer->staging->target);
}

static bool write_tensor(struct writer *writer, struct staged_file *file, const struct tensor *tensor) {
    const struct rewrite *rewrite = writer->rewrite;
    int64_t slice = tensor->rank > 1 && tensor->bytes ? tensor->bytes / tensor->shape[0] : tensor->bytes;
    for (int64_t at = 0; at < tensor->bytes;) {
        struct tensor part = {.data = (const char *)tensor->data + at,
                              .bytes = MIN(round_up(BLOCK_BYTES, slice), tensor->bytes - at)};
        buffer_truncate(&writer->block, 0);
        buffer_append(&writer->block, part.data, part.bytes);
        if (writer->block.failed)
            return fail_memory(writer->err);
        int64_t size = dtype_bytes(tensor->dtype);
        struct tensor_block block = {tensor, at / size, (at + part.bytes) / size, writer->block.data};
        if (!rewrite->edit(rewrite->user, &block, writer->err) ||
            !staged_file_write(file, block.data, part.bytes, writer->err) || !report(writer))
            return false;
        tensor_release_pages(&part);
        at += part.bytes;
        writer->done_bytes += part.bytes;
    }
    return true;
}

static bool write_shard(struct writer *writer, const struct tensor *tensors, int64_t count) {
    struct staged_file file;
    struct buffer header = {0};
    bool ok = staged_file_open(&file, writer->staging, file_name(tensors), writer->err) &&
              safetensors_format_header(&header, tensors, count, writer->err) &&
              staged_file_write(&file, header.data, header.size, writer->err);
    buffer_free(&header);
    for (int64_t i = 0; ok && i < count; i++)
        ok = write_tensor(writer, &file, &tensors[i]);
    return staged_file_close(&file, ok, writer->err);
}

static bool write_shards(struct writer *writer) {
    for (int64_t first = 0, end = 0; first < writer->count; first = end) {
        while (end < writer->count && strcmp(writer->tensors[end].path, writer->tensors[first].path) == 0)
            end++;
        if (!write_shard(writer, writer->tensors + first, end - first))
            return false;
    }
    return true;
}

static bool write_file(const struct writer *writer, const char *name, const char *data, size_t size) {
    struct staged_file file;
    bool ok = staged_file_open(&file, writer->staging, name, writer->err) &&
              staged_file_write(&file, data, size, writer->err);
    return staged_file_close(&file, ok, writer->err);
}

// Consumes `value`, which is NULL when building it ran out of memory.
static bool write_json(const struct writer *writer, const char *name, json_t *value) {
    char *text = json_dumps(value, JSON_INDENT(2));
    bool ok = text ? write_file(writer, name, text, strlen(text)) : fail_memory(writer->err);
    free(text);
    json_decref(value);
    return ok;
}

static bool write_index(const struct writer *writer) {
    const struct tensor *first = writer->tensors, *last = first + writer->count - 1;
    if (strcmp(file_name(first), FOLDER_WEIGHTS) == 0 && strcmp(first->path, last->path) == 0)
        return true;
    json_t *map = json_object();
    for (const struct tensor *tensor = first; map && tensor <= last; tensor++) {
        if (json_object_set_new(map, tensor->stored_name, json_string(file_name(tensor))) != 0) {
            json_decref(map);
            map = NULL;
        }
    }
    return write_json(writer, FOLDER_INDEX,
                      json_pack("{s{sI} so}", "metadata", "total_size", (json_int_t)writer->total_bytes,
                                "weight_map", map));
}

static bool write_untied_config(const struct writer *writer) {
    struct json_file config;
    if (!folder_read_json(writer->rewrite->folder, FOLDER_CONFIG, &config, writer->err))
        return false;
    json_t *text = json_member(config.root, "text_config");
    if (json_object_set(config.root, "tie_word_embeddings", json_false()) == 0 &&
        (!text || json_object_set(text, "tie_word_embeddings", json_false()) == 0))
        return write_json(writer, FOLDER_CONFIG, config.root);
    json_decref(config.root);
    return fail_memory(writer->err);
}

static bool copy_metadata(const struct writer *writer, const char *name) {
    const char *folder = writer->rewrite->folder;
    if (!folder_has(folder, name))
        return true;
    if (writer->rewrite->unties_head && strcmp(name, FOLDER_CONFIG) == 0)
        return write_untied_config(writer);
    char path[PATH_MAX];
    struct buffer content = {0};
    bool ok = folder_locate(folder, name, path, writer->err) &&
              file_read(path, MAX_METADATA_BYTES, &content, writer->err) &&
              write_file(writer, name, content.data, content.size);
    buffer_free(&content);
    return ok;
}

bool rewrite_checkpoint(const struct rewrite *rewrite, const struct staging *staging, struct error *err) {
    struct writer writer = {rewrite, staging, .err = err};
    bool ok = list_tensors(&writer);
    for (int i = 0; ok && i < folder_metadata_count; i++)
        ok = copy_metadata(&writer, folder_metadata_files[i]);
    ok = ok && write_index(&writer) && write_shards(&writer) && report(&writer);
    free(writer.tensors);
    buffer_free(&writer.block);
    return ok;
}
