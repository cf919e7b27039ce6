#include "model/update.h"

#include <stdlib.h>

#include "checkpoint/folder.h"

struct update *update_create(struct live *live, int threads, struct error *err) {
    struct update *update = calloc(1, sizeof *update);
    if (!(update ? slots_init(&update->slots, live->model, err) : fail_memory(err))) {
        free(update);
        return NULL;
    }
    update->live = live;
    update->threads = threads;
    return update;
}

void update_destroy(struct update *update) {
    if (!update)
        return;
    update_stream_free(&update->stream);
    slots_free(&update->slots);
    pool_destroy(update->pool);
    free(update);
}

// ---- Arrivals

static bool is_transposed(const struct arrival *arrival, struct shape shape) {
    struct shape swapped = {3, {shape.sizes[0], shape.sizes[2], shape.sizes[1]}};
    return arrival->place->kind == PLACE_FUSED && sources_has_shape(&arrival->tensor, swapped);
}

bool arrival_locate(const struct update *update, struct arrival *arrival, struct error *err) {
    const struct model *model = update->live->model;
    const struct tensor *tensor = &arrival->tensor;
    arrival->place = places_find(&update->live->places, tensor->stored_name);
    if (!arrival->place)
        return sources_is_ignorable(model, tensor) ||
               fail(err, ERROR_INVALID, "%s: the tensor %.400s has no place in this %s model%s", tensor->path,
                    tensor->stored_name, model->config.family,
                    strstr(tensor->stored_name, ".lora_")
                        ? "; merge the adapter first, or load it as an adapter"
                        : "");
    struct shape shape = place_shape(arrival->place, model);
    if (is_transposed(arrival, shape))
        memcpy(shape.sizes, tensor->shape, sizeof shape.sizes);
    return sources_check_tensor(tensor, shape, "the model", err);
}

bool arrival_make_room(const struct update *update, struct arrival *arrival, struct error *err) {
    const struct model *model = update->live->model;
    const struct tensor *tensor = &arrival->tensor;
    struct copy *copy = arrival->copy = copy_create(update->live->stash, tensor->dtype, tensor->bytes, err);
    if (!copy)
        return fail_within(err, "the tensor %s", tensor->stored_name);
    copy->row_stride = tensor->bytes / dtype_bytes(tensor->dtype) / tensor->shape[0];
    copy->column_stride = 1;
    copy->is_fused = arrival->place->kind == PLACE_FUSED;
    if (copy->is_fused) {
        copy->is_square = tensor->shape[1] == tensor->shape[2];
        copy_orient(copy, manifest_weight(&model->manifest, arrival->place->weight),
                    is_transposed(arrival, place_shape(arrival->place, model)));
    }
    return true;
}

bool arrival_store(const struct update *update, const struct arrival *arrival, int64_t offset,
                   const void *data, int64_t bytes, struct error *err) {
    if (update->is_cancelled)
        return fail(err, ERROR_CANCELLED, "the update was cancelled");
    return piece_write(&arrival->copy->piece, offset, data, bytes, err) &&
           tensor_check_finite(&arrival->tensor, data, bytes, err);
}

static int64_t slot_of(const struct place *place) {
    return slot_index((struct slot_place){place->weight, place->part, place->kind == PLACE_BIAS});
}

// The copy of a tied pair's other half, if it has come with these very bytes, as it does from a state dict.
static struct copy *find_twin(const struct update *update, const struct arrival *arrival, const void *data) {
    const struct places *places = &update->live->places;
    int64_t own = arrival->place->weight, other = own == places->head ? places->embedding : places->head;
    if (!update->live->model->config.decoder.tied_head || (own != places->head && own != places->embedding))
        return NULL;
    struct copy *twin = update->slots.copies[slot_index((struct slot_place){.weight = other})];
    bool is_same = twin && twin->tensor.dtype == arrival->tensor.dtype &&
                   memcmp(twin->piece.data, data, (size_t)twin->piece.bytes) == 0;
    return is_same ? twin : NULL;
}

static bool fill_slot(struct update *update, int64_t slot, const struct arrival *arrival, struct copy *copy,
                      struct error *err) {
    char name[SOURCES_NAME_BYTES];
    if (update->slots.copies[slot])
        return fail(err, ERROR_INVALID, "%s: the tensor %s gives %s a second time", arrival->tensor.path,
                    arrival->tensor.stored_name, slot_name(name, update->live->model, slot));
    slots_set(&update->slots, slot, copy);
    return true;
}

bool arrival_finish(struct update *update, const struct arrival *arrival, struct error *err) {
    const struct model *model = update->live->model;
    const struct place *place = arrival->place;
    if (place->kind != PLACE_FUSED) {
        struct copy *twin = find_twin(update, arrival, arrival->copy->piece.data);
        return fill_slot(update, slot_of(place), arrival, twin ? twin : arrival->copy, err);
    }
    int parts = weight_parts(manifest_weight(&model->manifest, place->weight));
    for (int64_t i = 0; i < (int64_t)model->config.decoder.experts * parts; i++) {
        struct slot_place slot = {place->weight + i / parts * EXPERT_WEIGHTS, (int)(i % parts), false};
        if (!fill_slot(update, slot_index(slot), arrival, arrival->copy, err))
            return false;
    }
    return true;
}

// ---- Whole tensors, on all threads

struct destination {
    const struct update *update;
    const struct arrival *arrival;
};

static bool store_block(const void *context, int64_t offset, const void *block, int64_t bytes,
                        struct error *err) {
    const struct destination *to = context;
    return arrival_store(to->update, to->arrival, offset, block, bytes, err);
}

static bool take_tensor(struct update *update, const struct tensor *tensor, const struct tensor_set *files,
                        struct error *err) {
    struct arrival arrival = {.tensor = *tensor};
    if (!arrival_locate(update, &arrival, err))
        return false;
    if (!arrival.place)
        return true;
    arrival.tensor.bytes = dtype_bytes(tensor->dtype);
    for (int i = 0; i < tensor->rank; i++)
        arrival.tensor.bytes *= tensor->shape[i];
    struct copy *twin = files ? NULL : find_twin(update, &arrival, tensor->data);
    if (twin)
        return fill_slot(update, slot_of(arrival.place), &arrival, twin, err);
    struct destination destination = {update, &arrival};
    struct transfer transfer = {tensor->data, arrival.tensor.bytes, files, store_block, &destination};
    bool ok = arrival_make_room(update, &arrival, err) &&
              transfer_run(&transfer, &update->pool, update->threads, err) &&
              arrival_finish(update, &arrival, err);
    copy_release(arrival.copy);
    return ok;
}

bool update_add(struct update *update, const struct tensor *tensor, struct error *err) {
    return take_tensor(update, tensor, NULL, err);
}

// ---- Checkpoints

// Shapes do not show these. Trainers often save no processor, and then the config cannot be read whole.
static bool check_config(const struct model *model, const char *folder, struct error *err) {
    struct model_config config;
    struct error ignored;
    if (!config_load(folder, &config, &ignored))
        return true;
    const struct decoder_config *own = &model->config.decoder, *other = &config.decoder;
    bool is_same = own->head_dim == other->head_dim && own->norm_eps == other->norm_eps &&
                   own->experts_per_token == other->experts_per_token;
    for (int i = 0; is_same && i < own->head_dim / 2; i++)
        is_same =
            own->rope_frequency[i] == other->rope_frequency[i] && own->rope_axis[i] == other->rope_axis[i];
    return is_same ||
           fail(err, ERROR_INVALID,
                "%s/" FOLDER_CONFIG " gives other heads, RoPE, norms or routing than the model that is "
                "loaded, and an update changes only weights; start qvl on that folder instead",
                folder);
}

bool update_read(struct update *update, const char *folder, struct error *err) {
    const struct model *own = update->live->model;
    struct model *model = model_open(folder, &own->config, err);
    bool ok = model && check_config(own, folder, err);
    for (int64_t i = 0; ok && i < tensor_set_count(model->tensors); i++)
        ok = take_tensor(update, &tensor_set_list(model->tensors)[i], model->tensors, err);
    ok = ok && tensor_set_check(model->tensors, err); // a shard that was read early may have changed since
    model_destroy(model);
    return ok;
}
