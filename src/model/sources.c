#include "model/sources.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    NAME_BYTES = 160,
    SHAPE_TEXT_BYTES = 24 * TENSOR_MAX_RANK
};

struct matcher {
    const struct model *model;
    const char *folder;
    bool *is_used; // for each of the checkpoint's tensors
    struct error *err;
};

struct shape {
    int rank;
    int64_t sizes[TENSOR_MAX_RANK];
};

static const char *shape_text(char text[SHAPE_TEXT_BYTES], int rank, const int64_t *sizes) {
    int length = 0;
    text[0] = '\0';
    for (int i = 0; i < rank; i++)
        length +=
            snprintf(text + length, SHAPE_TEXT_BYTES - length, "%s%lld", i ? ", " : "", (long long)sizes[i]);
    return text;
}

static bool has_shape(const struct tensor *tensor, struct shape shape) {
    return tensor && tensor->rank == shape.rank &&
           memcmp(tensor->shape, shape.sizes, shape.rank * sizeof shape.sizes[0]) == 0;
}

static const struct tensor *find(const struct matcher *matcher, const char *name, const char *suffix) {
    char full[NAME_BYTES];
    snprintf(full, sizeof full, "%s%s", name, suffix);
    const struct tensor_set *tensors = matcher->model->tensors;
    const struct tensor *tensor = tensor_set_find(tensors, full);
    // A tied pair is stored once, under either name. When both are stored, each is used as it is.
    if (!tensor && matcher->model->config.decoder.tied_head) {
        if (strcmp(full, "lm_head.weight") == 0)
            return tensor_set_find(tensors, "embed_tokens.weight");
        if (strcmp(full, "embed_tokens.weight") == 0)
            return tensor_set_find(tensors, "lm_head.weight");
    }
    return tensor;
}

static bool is_ignorable(const struct tensor *tensor) {
    return strstr(tensor->name, ".inv_freq") != NULL; // old saves hold RoPE's table, which the config defines
}

static const struct tensor *take(struct matcher *matcher, struct source *source, const char *name,
                                 const char *suffix, struct shape shape) {
    const struct tensor *tensor = find(matcher, name, suffix);
    char found[SHAPE_TEXT_BYTES], wanted[SHAPE_TEXT_BYTES];
    if (!tensor) {
        error_set(matcher->err, ERROR_INVALID,
                  "%s: the weights lack the tensor %s%s, which config.json calls for", matcher->folder, name,
                  suffix);
    } else if (tensor->dtype == DTYPE_OTHER) {
        error_set(matcher->err, ERROR_UNSUPPORTED, "%s: the tensor %s is %s; qvl reads BF16, F16 and F32",
                  tensor->path, tensor->stored_name, tensor->dtype_name);
    } else if (!has_shape(tensor, shape)) {
        error_set(matcher->err, ERROR_INVALID,
                  "%s: the tensor %s has shape [%s], but config.json calls for [%s]", tensor->path,
                  tensor->stored_name, shape_text(found, tensor->rank, tensor->shape),
                  shape_text(wanted, shape.rank, shape.sizes));
    } else {
        matcher->is_used[tensor - tensor_set_list(matcher->model->tensors)] = true;
        int64_t elements = tensor->bytes / dtype_bytes(tensor->dtype);
        *source = (struct source){tensor->data, tensor->dtype, elements / shape.sizes[0], 1};
        return tensor;
    }
    return NULL;
}

// Fused experts are [experts][outputs][inputs], or have the last two swapped. One tensor can be
// square, but never both, so the pair decides.
static bool are_experts_transposed(const struct matcher *matcher, const char *module) {
    const struct decoder_config *config = &matcher->model->config.decoder;
    struct shape gate_up = {3, {config->experts, config->hidden, 2 * (int64_t)config->expert_hidden}};
    struct shape down = {3, {config->experts, config->expert_hidden, config->hidden}};
    if (config->hidden == 2 * config->expert_hidden)
        return has_shape(find(matcher, module, ".down_proj"), down);
    return has_shape(find(matcher, module, ".gate_up_proj"), gate_up);
}

static bool match_fused_expert(struct matcher *matcher, struct weight_sources *sources,
                               const struct weight *weight) {
    const struct matrix_shape *matrix = &weight->matrix->shape;
    int64_t rows = matrix->parts * matrix->part_rows[0], experts = matcher->model->config.decoder.experts;
    bool is_transposed = are_experts_transposed(matcher, weight->experts_module);
    struct shape shape = {
        3, {experts, is_transposed ? matrix->inputs : rows, is_transposed ? rows : matrix->inputs}};
    struct source all;
    const struct tensor *tensor =
        take(matcher, &all, weight->experts_module, matrix->gated ? ".gate_up_proj" : ".down_proj", shape);
    for (int part = 0; tensor && part < matrix->parts; part++) {
        struct source *source = &sources->values[part];
        *source =
            (struct source){NULL, all.dtype, is_transposed ? 1 : matrix->inputs, is_transposed ? rows : 1};
        int64_t first = weight->expert * all.row_stride + part * matrix->part_rows[0] * source->row_stride;
        source->data = (const char *)all.data + first * dtype_bytes(all.dtype);
        sources->tensors[part] = tensor;
    }
    return tensor != NULL;
}

static bool match_matrix(struct matcher *matcher, struct weight_sources *sources,
                         const struct weight *weight) {
    const char *module = weight->experts_module;
    if (module && (find(matcher, module, ".gate_up_proj") || find(matcher, module, ".down_proj")))
        return match_fused_expert(matcher, sources, weight);

    const struct matrix_shape *matrix = &weight->matrix->shape;
    const struct tower_config *tower = &matcher->model->config.tower;
    for (int part = 0; part < matrix->parts; part++) {
        int64_t rows = matrix->part_rows[part];
        struct shape shape = {2, {rows, matrix->inputs}};
        if (weight->is_convolution)
            shape = (struct shape){5, {rows, 3, tower->temporal_patch, tower->patch, tower->patch}};
        sources->tensors[part] = take(matcher, &sources->values[part], weight->names[part], ".weight", shape);
        if (!sources->tensors[part])
            return false;
        if (weight->has_bias &&
            !take(matcher, &sources->biases[part], weight->names[part], ".bias", (struct shape){1, {rows}}))
            return false;
    }
    return true;
}

static bool match_weight(struct matcher *matcher, struct weight_sources *sources,
                         const struct weight *weight) {
    if (weight->kind == WEIGHT_MATRIX)
        return match_matrix(matcher, sources, weight);
    struct shape shape =
        weight->rows ? (struct shape){2, {weight->rows, weight->width}} : (struct shape){1, {weight->width}};
    sources->tensors[0] = take(matcher, &sources->values[0], weight->names[0], "", shape);
    return sources->tensors[0] != NULL;
}

bool sources_match(struct model *model, const char *folder, struct error *err) {
    const struct manifest *manifest = &model->manifest;
    model->sources = arena_alloc(&model->arena, manifest_count(manifest), sizeof *model->sources);
    int64_t count = tensor_set_count(model->tensors);
    struct matcher matcher = {model, folder, calloc(count + 1, sizeof(bool)), err};
    bool ok = (model->sources && matcher.is_used) || fail_memory(err);
    for (int64_t i = 0; ok && i < manifest_count(manifest); i++)
        ok = match_weight(&matcher, &model->sources[i], manifest_weight(manifest, i));
    for (int64_t i = 0; ok && i < count; i++) {
        const struct tensor *tensor = &tensor_set_list(model->tensors)[i];
        if (!matcher.is_used[i] && !is_ignorable(tensor))
            ok = fail(err, ERROR_INVALID,
                      "%s: the tensor %s has no place in the %s model that config.json describes",
                      tensor->path, tensor->stored_name, model->config.family);
    }
    free(matcher.is_used);
    return ok;
}
