#include "model/sources.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SHAPE_TEXT_BYTES = 24 * TENSOR_MAX_RANK
};

struct matcher {
    const struct model *model;
    struct tensor_claims *claims;
    const char *folder; // of a checkpoint, which must hold every tensor; NULL for replacements
    struct error *err;
};

static const char *shape_text(char text[SHAPE_TEXT_BYTES], int rank, const int64_t *sizes) {
    int length = 0;
    text[0] = '\0';
    for (int i = 0; i < rank; i++)
        length +=
            snprintf(text + length, SHAPE_TEXT_BYTES - length, "%s%lld", i ? ", " : "", (long long)sizes[i]);
    return text;
}

bool sources_has_shape(const struct tensor *tensor, struct shape shape) {
    return tensor && tensor->rank == shape.rank &&
           memcmp(tensor->shape, shape.sizes, shape.rank * sizeof shape.sizes[0]) == 0;
}

const struct tensor *claims_find(const struct tensor_claims *claims, const char *name, const char *suffix) {
    char full[SOURCES_NAME_BYTES];
    snprintf(full, sizeof full, "%s%s", name, suffix);
    return tensor_set_find(claims->tensors, full);
}

bool sources_check_tensor(const struct tensor *tensor, struct shape shape, const char *authority,
                          struct error *err) {
    char found[SHAPE_TEXT_BYTES], wanted[SHAPE_TEXT_BYTES];
    if (tensor->dtype == DTYPE_OTHER)
        return fail(err, ERROR_UNSUPPORTED, "%s: the tensor %s is %s; qvl reads BF16, F16 and F32",
                    tensor->path, tensor->stored_name, tensor->dtype_name);
    if (!sources_has_shape(tensor, shape))
        return fail(err, ERROR_INVALID, "%s: the tensor %s has shape [%s], but %s calls for [%s]",
                    tensor->path, tensor->stored_name, shape_text(found, tensor->rank, tensor->shape),
                    authority, shape_text(wanted, shape.rank, shape.sizes));
    return true;
}

bool claims_take(struct tensor_claims *claims, struct view *source, const struct tensor *tensor,
                 struct shape shape, struct error *err) {
    if (!sources_check_tensor(tensor, shape, claims->authority, err))
        return false;
    claims->is_taken[tensor - tensor_set_list(claims->tensors)] = true;
    int64_t elements = tensor->bytes / dtype_bytes(tensor->dtype);
    *source = (struct view){tensor->data, tensor->dtype, elements / shape.sizes[0], 1};
    return true;
}

struct shape sources_convolution_shape(const struct model *model, int64_t rows) {
    const struct tower_config *tower = &model->config.tower;
    return (struct shape){5, {rows, 3, tower->temporal_patch, tower->patch, tower->patch}};
}

struct shape sources_shape(const struct model *model, const struct weight *weight, int part) {
    struct extent extent = weight_extent(weight, part);
    if (weight->is_convolution)
        return sources_convolution_shape(model, extent.rows);
    return weight->kind == WEIGHT_MATRIX || weight->rows ? (struct shape){2, {extent.rows, extent.width}}
                                                         : (struct shape){1, {extent.width}};
}

static const struct tensor *find(const struct matcher *matcher, const char *name, const char *suffix) {
    const struct tensor *tensor = claims_find(matcher->claims, name, suffix);
    // A tied pair is stored once, under either name. When both are stored, each is used as it is.
    if (!tensor && matcher->folder && matcher->model->config.decoder.tied_head) {
        if (strcmp(name, "lm_head") == 0)
            return claims_find(matcher->claims, "embed_tokens", ".weight");
        if (strcmp(name, "embed_tokens.weight") == 0)
            return claims_find(matcher->claims, "lm_head", ".weight");
    }
    return tensor;
}

// Old saves hold RoPE's table, which the config defines. Some that pool keep the head that they came from.
bool sources_is_ignorable(const struct model *model, const struct tensor *tensor) {
    return strstr(tensor->name, ".inv_freq") ||
           (model->config.head.kind != HEAD_TOKENS && strcmp(tensor->name, "lm_head.weight") == 0);
}

// An absent replacement leaves `source` and `*holder` as they are.
static bool take(struct matcher *matcher, struct view *source, const struct tensor **holder, const char *name,
                 const char *suffix, struct shape shape) {
    const struct tensor *tensor = find(matcher, name, suffix);
    if (!tensor)
        return !matcher->folder || fail(matcher->err, ERROR_INVALID,
                                        "%s: the weights lack the tensor %s%s, which config.json calls for",
                                        matcher->folder, name, suffix);
    *holder = tensor;
    return claims_take(matcher->claims, source, tensor, shape, matcher->err);
}

// Fused experts are [experts][outputs][inputs], or have the last two swapped. One tensor can be
// square, but never both, so the pair decides.
static bool are_experts_transposed(const struct matcher *matcher, const char *module) {
    const struct decoder_config *config = &matcher->model->config.decoder;
    struct shape gate_up = {3, {config->experts, config->hidden, 2 * (int64_t)config->expert_hidden}};
    struct shape down = {3, {config->experts, config->expert_hidden, config->hidden}};
    if (config->hidden == 2 * config->expert_hidden)
        return sources_has_shape(find(matcher, module, ".down_proj"), down);
    return sources_has_shape(find(matcher, module, ".gate_up_proj"), gate_up);
}

static bool match_fused_expert(struct matcher *matcher, struct weight_sources *sources,
                               const struct weight *weight) {
    const struct matrix_shape *matrix = &weight->matrix->shape;
    int64_t rows = matrix_rows(matrix), experts = matcher->model->config.decoder.experts;
    bool is_transposed = are_experts_transposed(matcher, weight->experts_module);
    struct shape shape = {
        3, {experts, is_transposed ? matrix->inputs : rows, is_transposed ? rows : matrix->inputs}};
    struct view all;
    const struct tensor *tensor = NULL;
    if (!take(matcher, &all, &tensor, weight->experts_module, sources_fused_suffix(weight), shape))
        return false;
    for (int part = 0; tensor && part < matrix->parts; part++) {
        struct view *source = &sources->values[part];
        *source =
            (struct view){NULL, all.dtype, is_transposed ? 1 : matrix->inputs, is_transposed ? rows : 1};
        int64_t first = weight->expert * all.row_stride + part * matrix->part_rows[0] * source->row_stride;
        source->data = (const char *)all.data + first * dtype_bytes(all.dtype);
        sources->tensors[part] = tensor;
    }
    return true;
}

static bool match_matrix(struct matcher *matcher, struct weight_sources *sources,
                         const struct weight *weight) {
    const char *module = weight->experts_module;
    if (module && (find(matcher, module, ".gate_up_proj") || find(matcher, module, ".down_proj")))
        return match_fused_expert(matcher, sources, weight);

    const struct matrix_shape *matrix = &weight->matrix->shape;
    for (int part = 0; part < matrix->parts; part++) {
        int64_t rows = matrix->part_rows[part];
        struct shape shape = sources_shape(matcher->model, weight, part);
        const char *name = weight->names[part];
        const struct tensor *bias;
        if (!take(matcher, &sources->values[part], &sources->tensors[part], name, ".weight", shape) ||
            (weight->has_bias &&
             !take(matcher, &sources->biases[part], &bias, name, ".bias", (struct shape){1, {rows}})))
            return false;
    }
    return true;
}

static bool match_weight(struct matcher *matcher, struct weight_sources *sources,
                         const struct weight *weight) {
    if (weight->kind == WEIGHT_MATRIX)
        return match_matrix(matcher, sources, weight);
    struct shape shape = sources_shape(matcher->model, weight, 0);
    return take(matcher, &sources->values[0], &sources->tensors[0], weight->names[0], "", shape);
}

bool sources_replace(const struct model *model, struct tensor_claims *claims, struct weight_sources *sources,
                     const struct weight *weight, struct error *err) {
    return match_weight(&(struct matcher){model, claims, NULL, err}, sources, weight);
}

bool sources_match(struct model *model, const char *folder, struct error *err) {
    const struct manifest *manifest = &model->manifest;
    int64_t count = tensor_set_count(model->tensors);
    struct tensor_claims claims = {model->tensors, calloc(count + 1, sizeof(bool)), "config.json"};
    struct matcher matcher = {model, &claims, folder, err};
    bool ok = claims.is_taken || fail_memory(err);
    for (int64_t i = 0; ok && i < manifest_count(manifest); i++)
        ok = match_weight(&matcher, &model->sources[i], manifest_weight(manifest, i));
    for (int64_t i = 0; ok && i < count; i++) {
        const struct tensor *tensor = &tensor_set_list(model->tensors)[i];
        if (!claims.is_taken[i] && !sources_is_ignorable(model, tensor))
            ok = fail(err, ERROR_INVALID,
                      "%s: the tensor %s has no place in the %s model that config.json describes",
                      tensor->path, tensor->stored_name, model->config.family);
    }
    free(claims.is_taken);
    return ok;
}

// ---- Fetching

struct fetch {
    struct view *view;
    int64_t bytes;
};

static int64_t span_of(const struct view *view, struct extent extent) {
    int64_t last = (extent.rows - 1) * view->row_stride + (extent.width - 1) * view->column_stride;
    return (last + 1) * dtype_bytes(view->dtype);
}

int64_t sources_span(const struct view *view, const struct weight *weight, int part, bool is_bias) {
    struct extent extent = weight_extent(weight, part);
    return span_of(view, is_bias ? (struct extent){1, extent.rows} : extent);
}

static bool fetch_all(const struct model *model, struct fetch *list, int count, struct buffer *fetched,
                      struct error *err) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        if (!model->tensors || !tensor_set_maps(model->tensors, list[i].view->data))
            list[i].bytes = 0;
        total += list[i].bytes;
    }
    buffer_truncate(fetched, 0);
    char *to = buffer_extend(fetched, (size_t)total);
    if (!to)
        return fail_memory(err);
    for (int i = 0; i < count; to += list[i++].bytes) {
        if (list[i].bytes == 0)
            continue;
        if (!tensor_set_read(model->tensors, to, list[i].view->data, list[i].bytes, err))
            return false;
        list[i].view->data = to;
    }
    return true;
}

bool sources_fetch(const struct model *model, const struct weight *weight, struct weight_sources *sources,
                   struct buffer *fetched, struct error *err) {
    struct fetch list[2 * MATRIX_MAX_PARTS];
    int count = 2 * weight_parts(weight);
    for (int i = 0; i < count; i++) {
        struct view *view = &(i % 2 ? sources->biases : sources->values)[i / 2];
        list[i] = (struct fetch){view, sources_span(view, weight, i / 2, i % 2)};
    }
    return fetch_all(model, list, count, fetched, err);
}

bool sources_fetch_view(const struct model *model, struct view *view, struct extent extent,
                        struct buffer *fetched, struct error *err) {
    return fetch_all(model, &(struct fetch){view, span_of(view, extent)}, 1, fetched, err);
}
