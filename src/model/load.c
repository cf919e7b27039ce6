#include <stdlib.h>

#include "model/buffers.h"
#include "model/edits.h"

struct model *model_describe(const struct model_config *config, struct error *err) {
    struct model *model = calloc(1, sizeof *model);
    if (model)
        model->config = *config;
    if (model ? manifest_build(model, err) : fail_memory(err)) {
        model->sources = arena_alloc(&model->arena, manifest_count(&model->manifest), sizeof *model->sources);
        if (model->sources || fail_memory(err))
            return model;
    }
    model_destroy(model);
    return NULL;
}

struct model *model_open(const char *folder, const struct model_config *config, struct error *err) {
    struct model *model = model_describe(config, err);
    if (model)
        model->tensors = tensor_set_open(folder, err);
    if (model && model->tensors && sources_match(model, folder, err))
        return model;
    model_destroy(model);
    return NULL;
}

void model_quantise(struct model *model, enum quant quant) {
    for (int64_t i = 0; i < manifest_count(&model->manifest); i++) {
        struct matrix *matrix = manifest_weight(&model->manifest, i)->matrix;
        if (!matrix || matrix->shape.is_whole) // a router is small, and its errors change the experts
            continue;
        // The head's errors reach the logits with nothing to average them out, and the patch matrix is small.
        matrix->shape.quant = quant != QUANT_Q4                ? quant
                              : matrix == &model->decoder.head ? QUANT_Q6
                              : matrix == &model->tower.patch  ? QUANT_Q8
                                                               : QUANT_Q4;
    }
}

static void free_embedding(struct model *model) {
    const struct ops *ops = model->backend->ops;
    (model->embedding_is_on_host ? ops->free_host : ops->free)(model->backend, model->embedding_memory);
    model->embedding_memory = NULL;
    model->embedding_bytes = 0;
    model->embedding_is_on_host = false;
}

void model_unpack(struct model *model) {
    if (!model->backend)
        return;
    free_embedding(model);
    model->backend->ops->free(model->backend, model->memory);
    model->backend->ops->free_host(model->backend, model->host_memory);
    model->memory = model->host_memory = NULL;
    model->backend = NULL;
}

void model_destroy(struct model *model) {
    if (!model)
        return;
    model_unpack(model);
    if (model->tensors)
        tensor_set_close(model->tensors);
    buffer_free(&model->manifest.weights);
    arena_free(&model->arena);
    free(model);
}

// Of the manifest's weight at `index`, with the gap that aligns the next.
static int64_t weight_bytes(const struct model *model, const struct ops *ops, int64_t index) {
    const struct weight *weight = manifest_weight(&model->manifest, index);
    const struct view *source = model->sources[index].values;
    int64_t bytes = 0;
    if (weight->kind == WEIGHT_MATRIX)
        bytes = ops_matrix_bytes(ops, &weight->matrix->shape);
    else if (weight->kind == WEIGHT_FLOATS)
        bytes = weight_parameters(weight) * (int64_t)sizeof(float);
    else if (ops->is_device)
        bytes = weight_parameters(weight) * dtype_bytes(source->data ? source->dtype : DTYPE_BF16);
    return round_up(bytes, OPS_ALIGNMENT);
}

// The number of the last layer to offload, or 0.
static int count_offloaded_layers(const struct model *model, const struct ops *ops, int64_t offload_bytes) {
    int64_t layer_bytes[1 + 2 * CONFIG_MAX_LAYERS] = {};
    for (int64_t i = 0; i < manifest_count(&model->manifest); i++) {
        const struct weight *weight = manifest_weight(&model->manifest, i);
        if (weight->kind == WEIGHT_MATRIX)
            layer_bytes[weight->layer_number] += weight_bytes(model, ops, i);
    }
    int count = 0;
    while (offload_bytes > 0 && count < 2 * CONFIG_MAX_LAYERS)
        offload_bytes -= layer_bytes[++count];
    return count;
}

static bool is_offloaded(const struct weight *weight, int offloaded_layers) {
    return weight->kind == WEIGHT_MATRIX && weight->layer_number > 0 &&
           weight->layer_number <= offloaded_layers;
}

// How many matrices lie side by side with this one, and pass through the window with it.
static int64_t stack_size(const struct model *model, const struct weight *weight) {
    return weight->experts_module ? model->config.decoder.experts : 1;
}

struct model_size model_measure(const struct model *model, const struct ops *ops, int64_t offload_bytes) {
    struct model_size size = {};
    int offloaded_layers = count_offloaded_layers(model, ops, offload_bytes);
    for (int64_t i = 0; i < manifest_count(&model->manifest); i++) {
        const struct weight *weight = manifest_weight(&model->manifest, i);
        int64_t bytes = weight_bytes(model, ops, i);
        if (is_offloaded(weight, offloaded_layers)) {
            size.offloaded_bytes += bytes;
            size.window_bytes = MAX(size.window_bytes, bytes * stack_size(model, weight));
        } else {
            size.device_bytes += bytes;
        }
        if (weight->kind != WEIGHT_EMBEDDING || !model->config.decoder.tied_head)
            size.parameters += weight_parameters(weight);
    }
    size.device_bytes += size.window_bytes;
    return size;
}

// A layer's first expert takes the room for all of them.
static void *place_weight(const struct model *model, const struct weight *weight, struct buffers *buffers,
                          int64_t bytes) {
    if (weight->expert == 0)
        return buffers_take(buffers, bytes * stack_size(model, weight));
    const struct mlp *first = model->decoder.layers[weight->layer_number - 1].experts;
    return (char *)(weight->matrix->shape.gated ? first->up : first->down).packed + weight->expert * bytes;
}

// The embedding's room is apart from the rest, since an update may bring it in a wider type.
static int64_t embedding_bytes(const struct model *model, const struct ops *ops) {
    int64_t index = 0;
    while (manifest_weight(&model->manifest, index)->kind != WEIGHT_EMBEDDING)
        index++;
    return weight_bytes(model, ops, index);
}

static bool take_memory(struct model *model, struct model_size size, struct error *err) {
    struct backend *backend = model->backend;
    model->memory = backend->ops->alloc(backend, size.device_bytes - embedding_bytes(model, backend->ops));
    if (!model->memory)
        return fail(err, ERROR_MEMORY, "out of memory: the weights need %.1f GB%s",
                    (double)size.device_bytes / 1e9,
                    backend->ops->is_device ? " on the GPU; raise --cpu-offload-gb" : "");
    if (size.offloaded_bytes == 0)
        return true;
    model->host_memory = backend->ops->alloc_host(backend, size.offloaded_bytes);
    return model->host_memory ||
           fail(err, ERROR_MEMORY,
                "out of memory: the offloaded layers need %.1f GB of pinned host memory; lower "
                "--cpu-offload-gb",
                (double)size.offloaded_bytes / 1e9);
}

bool model_allocate(struct model *model, struct backend *backend, int64_t offload_bytes, struct error *err) {
    const struct ops *ops = backend->ops;
    model->backend = backend;
    struct model_size size = model_measure(model, ops, offload_bytes);
    if (!take_memory(model, size, err))
        return false;
    int offloaded_layers = count_offloaded_layers(model, ops, offload_bytes);
    struct buffers device = {model->memory, 0}, host = {model->host_memory, 0};
    void *window = buffers_take(&device, size.window_bytes);
    for (int64_t i = 0; i < manifest_count(&model->manifest); i++) {
        const struct weight *weight = manifest_weight(&model->manifest, i);
        struct buffers *home = is_offloaded(weight, offloaded_layers) ? &host : &device;
        if (home == &host)
            weight->matrix->window = window;
        if (weight->kind == WEIGHT_MATRIX)
            weight->matrix->packed = place_weight(model, weight, home, weight_bytes(model, ops, i));
        else if (weight->kind == WEIGHT_FLOATS)
            *weight->floats = place_weight(model, weight, home, weight_bytes(model, ops, i));
    }
    return true;
}

// A step reads only its tokens' rows, so the host's memory serves when the device has none left.
bool model_reserve_embedding(struct model *model, struct error *err) {
    struct backend *backend = model->backend;
    int64_t bytes = embedding_bytes(model, backend->ops);
    if (bytes <= model->embedding_bytes)
        return true;
    void *on_device = backend->ops->alloc(backend, bytes);
    void *memory = on_device ? on_device : backend->ops->alloc_host(backend, bytes);
    if (!memory)
        return fail(err, ERROR_MEMORY, "out of memory: the embedding needs %.1f GB", (double)bytes / 1e9);
    if (model->embedding_memory)
        backend->ops->copy(backend, memory, model->embedding_memory, model->embedding_bytes);
    free_embedding(model);
    model->decoder.embedding.data = model->embedding_memory = memory;
    model->embedding_bytes = bytes;
    model->embedding_is_on_host = !on_device;
    return true;
}

// Of a tensor that holds all of a layer's experts, only this one's share: the rest would take as long
// to walk each time.
static void release_sources(const struct weight *weight, const struct weight_sources *sources) {
    for (int part = 0; part < MATRIX_MAX_PARTS && sources->tensors[part]; part++) {
        struct tensor read = *sources->tensors[part];
        read.data = sources->values[part].data;
        read.bytes = sources_span(&sources->values[part], weight, part, false);
        tensor_release_pages(&read);
    }
}

void model_pack_weight(struct model *model, int64_t index, const struct weight_sources *sources) {
    struct backend *backend = model->backend;
    const struct weight *weight = manifest_weight(&model->manifest, index);
    const struct view *values = sources->values;
    switch (weight->kind) {
    case WEIGHT_MATRIX:
        backend->ops->pack(backend, weight->matrix, values, sources->biases);
        break;
    case WEIGHT_FLOATS:
        backend->ops->load_rows(backend, *weight->floats, values, 1, weight_parameters(weight));
        break;
    case WEIGHT_EMBEDDING:
        model->decoder.embedding = *values;
        if (backend->ops->is_device) {
            backend->ops->upload(backend, model->embedding_memory, values->data,
                                 weight_parameters(weight) * dtype_bytes(values->dtype));
            model->decoder.embedding.data = model->embedding_memory;
        }
        break;
    }
    release_sources(weight, &model->sources[index]);
}

bool model_pack_all(struct model *model, const struct reporter *reporter, struct error *err) {
    const struct ops *ops = model->backend->ops;
    if (!model_reserve_embedding(model, err))
        return false;
    int64_t total = model_measure(model, ops, 0).device_bytes, done = 0;
    for (int64_t i = 0; i < manifest_count(&model->manifest); i++) {
        model_pack_weight(model, i, &model->sources[i]);
        done += weight_bytes(model, ops, i);
        if (!report_progress(reporter, "Loading weights", done, total))
            return fail(err, ERROR_CANCELLED, "loading was cancelled");
    }
    return backend_finish(model->backend, err);
}

bool model_pack(struct model *model, struct backend *backend, int64_t offload_bytes,
                const struct reporter *reporter, struct error *err) {
    return model_allocate(model, backend, offload_bytes, err) && model_pack_all(model, reporter, err);
}
