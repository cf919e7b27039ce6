#include <stdlib.h>

#include "model/sources.h"

static int64_t weight_bytes(const struct weight *weight, const struct ops *ops) {
    switch (weight->kind) {
    case WEIGHT_MATRIX:
        return round_up(ops->matrix_bytes(&weight->matrix->shape), 64);
    case WEIGHT_FLOATS:
        return round_up(MAX(weight->rows, 1) * weight->width * (int64_t)sizeof(float), 64);
    case WEIGHT_EMBEDDING:
        break;
    }
    return 0;
}

static int64_t weight_parameters(const struct weight *weight) {
    if (weight->kind != WEIGHT_MATRIX)
        return MAX(weight->rows, 1) * weight->width;
    const struct matrix_shape *shape = &weight->matrix->shape;
    return matrix_rows(shape) * (shape->inputs + weight->has_bias);
}

static struct model_size measure(const struct model *model, const struct ops *ops) {
    struct model_size size = {0};
    for (int64_t i = 0; i < manifest_count(&model->manifest); i++) {
        const struct weight *weight = manifest_weight(&model->manifest, i);
        size.packed_bytes += weight_bytes(weight, ops);
        if (weight->kind != WEIGHT_EMBEDDING || !model->config.decoder.tied_head)
            size.parameters += weight_parameters(weight);
    }
    return size;
}

// A model with its manifest and no weights.
static struct model *describe(const struct model_config *config, struct error *err) {
    struct model *model = calloc(1, sizeof *model);
    if (model)
        model->config = *config;
    if (model ? manifest_build(model, err) : fail_memory(err))
        return model;
    model_destroy(model);
    return NULL;
}

bool model_measure(const struct model_config *config, const struct ops *ops, struct model_size *size,
                   struct error *err) {
    struct model *model = describe(config, err);
    if (!model)
        return false;
    *size = measure(model, ops);
    model_destroy(model);
    return true;
}

struct model *model_open(const char *folder, const struct model_config *config, struct error *err) {
    struct model *model = describe(config, err);
    if (model)
        model->tensors = tensor_set_open(folder, err);
    if (model && model->tensors && sources_match(model, folder, err))
        return model;
    model_destroy(model);
    return NULL;
}

static void pack_weight(struct model *model, const struct weight *weight,
                        const struct weight_sources *sources, void *memory) {
    struct backend *backend = model->backend;
    switch (weight->kind) {
    case WEIGHT_MATRIX:
        weight->matrix->packed = memory;
        backend->ops->pack(backend, weight->matrix, sources->values, sources->biases);
        break;
    case WEIGHT_FLOATS:
        *weight->floats = memory;
        backend->ops->load_row(backend, memory, sources->values, 0, weight_parameters(weight));
        break;
    case WEIGHT_EMBEDDING:
        model->decoder.embedding = sources->values[0];
        break;
    }
}

static bool pack_weights(struct model *model, const struct reporter *reporter, struct error *err) {
    const struct ops *ops = model->backend->ops;
    int64_t total = measure(model, ops).packed_bytes, done = 0;
    model->memory = ops->alloc(model->backend, total);
    if (!model->memory)
        return fail(err, ERROR_MEMORY, "out of memory: the weights need %.1f GB", (double)total / 1e9);
    for (int64_t i = 0; i < manifest_count(&model->manifest); i++) {
        const struct weight *weight = manifest_weight(&model->manifest, i);
        const struct weight_sources *sources = &model->sources[i];
        pack_weight(model, weight, sources, (char *)model->memory + done);
        for (int part = 0; part < MATRIX_MAX_PARTS && sources->tensors[part]; part++)
            tensor_release_pages(sources->tensors[part]);
        done += weight_bytes(weight, ops);
        if (!report_progress(reporter, "Loading weights", done, total))
            return fail(err, ERROR_CANCELLED, "loading was cancelled");
    }
    return true;
}

struct model *model_load(const char *folder, const struct model_config *config, struct backend *backend,
                         const struct reporter *reporter, struct error *err) {
    struct model *model = model_open(folder, config, err);
    if (!model)
        return NULL;
    model->backend = backend;
    if (pack_weights(model, reporter, err))
        return model;
    model_destroy(model);
    return NULL;
}

void model_destroy(struct model *model) {
    if (!model)
        return;
    if (model->memory)
        model->backend->ops->free(model->backend, model->memory);
    if (model->tensors)
        tensor_set_close(model->tensors);
    buffer_free(&model->manifest.weights);
    arena_free(&model->arena);
    free(model);
}
