#include "checkpoint/shards.h"

enum {
    MAX_SHARDS = 4096
};

static bool collect(json_t *weight_map, json_t *shards, struct error *err) {
    if (json_object_size(weight_map) == 0)
        return fail(err, ERROR_INVALID, "weight_map must map tensors to their files");
    const char *tensor;
    json_t *value;
    json_object_foreach(weight_map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || !name_is_plain(name) || !name_ends_with(name, ".safetensors"))
            return fail(err, ERROR_INVALID,
                        "tensor %s must be in a .safetensors file beside the index, not in %s", tensor,
                        name ? name : "a value that is no string");
        if (json_object_set(shards, name, json_true()) != 0)
            return fail_memory(err);
        if (json_object_size(shards) > MAX_SHARDS)
            return fail(err, ERROR_INVALID, "weight_map names more than the limit of %d files", MAX_SHARDS);
    }
    return true;
}

bool shards_find(const char *folder, bool has_single, struct shards *shards, struct error *err) {
    shards->indexed = json_object();
    shards->files = NULL;
    if (!folder_read_json(folder, FOLDER_INDEX, &shards->index, err))
        return false;
    if (shards->index.root && !collect(json_member(shards->index.root, "weight_map"), shards->indexed, err))
        return fail_within(err, "%s", shards->index.path);
    bool is_single = !shards->index.root || (has_single && !json_member(shards->indexed, FOLDER_WEIGHTS));
    shards->files = is_single ? json_pack("{sb}", FOLDER_WEIGHTS, true) : json_incref(shards->indexed);
    return shards->files || fail_memory(err);
}

void shards_free(struct shards *shards) {
    json_decref(shards->index.root);
    json_decref(shards->indexed);
    json_decref(shards->files);
}
