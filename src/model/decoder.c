#include "model/decoder.h"

#include <stdlib.h>

#include "model/buffers.h"
#include "model/experts.h"
#include "model/rope.h"

struct decoder_state {
    const struct model *model;
    void *memory;
    float *stream;   // [rows][hidden]: the residual stream
    float *normed;   // [rows][hidden]
    float *rotation; // [rows][head_dim]
    float *qkv;      // [rows][(heads + 2 * kv_heads) * head_dim]
    float *queries;  // [rows][heads * head_dim]
    float *attended; // [rows][heads * head_dim]
    float *inner;    // [rows][mlp_hidden]
    float *logits;   // [LOGIT_ROWS][vocab_size]
    struct experts_state experts;
    int32_t *output_rows; // host
};

static int64_t place_buffers(struct decoder_state *state, const struct decoder_config *config, int64_t rows) {
    struct buffers buffers = {state->memory, 0};
    int64_t queries = (int64_t)config->heads * config->head_dim;
    state->stream = buffers_take_floats(&buffers, rows, config->hidden);
    state->normed = buffers_take_floats(&buffers, rows, config->hidden);
    state->rotation = buffers_take_floats(&buffers, rows, config->head_dim);
    state->qkv =
        buffers_take_floats(&buffers, rows, queries + (int64_t)2 * config->kv_heads * config->head_dim);
    state->queries = buffers_take_floats(&buffers, rows, queries);
    state->attended = buffers_take_floats(&buffers, rows, queries);
    state->inner = buffers_take_floats(&buffers, rows, config->mlp_hidden);
    state->logits = buffers_take_floats(&buffers, LOGIT_ROWS, config->vocab_size);
    experts_place_buffers(&state->experts, &buffers, config, rows);
    return buffers.bytes;
}

int64_t decoder_state_bytes(const struct decoder_config *config, int64_t max_rows) {
    return place_buffers(&(struct decoder_state){0}, config, max_rows);
}

struct decoder_state *decoder_state_create(const struct model *model, int64_t max_rows, struct error *err) {
    const struct decoder_config *config = &model->config.decoder;
    struct decoder_state *state = calloc(1, sizeof *state);
    if (state) {
        state->model = model;
        state->memory = model->backend->ops->alloc(model->backend, decoder_state_bytes(config, max_rows));
        state->output_rows = calloc(max_rows, sizeof *state->output_rows);
    }
    if (!state || !state->memory || !state->output_rows || !experts_init(&state->experts, config, max_rows)) {
        decoder_state_destroy(state);
        (void)fail_memory(err);
        return NULL;
    }
    place_buffers(state, config, max_rows);
    return state;
}

void decoder_state_destroy(struct decoder_state *state) {
    if (!state)
        return;
    state->model->backend->ops->free(state->model->backend, state->memory);
    experts_free(&state->experts);
    free(state->output_rows);
    free(state);
}

// Feature 0 replaces the media rows of the stream; a later one is added to them.
static void apply_features(struct decoder_state *state, const struct batch *batch, int64_t feature) {
    int64_t hidden = state->model->config.decoder.hidden,
            stride = (1 + state->model->config.tower.taps) * hidden;
    for (int64_t row = 0, run; row < batch->row_count; row += run) {
        const float *features = batch->rows[row].features;
        run = 1;
        if (!features)
            continue;
        while (row + run < batch->row_count && batch->rows[row + run].features == features + run * stride)
            run++;
        model_move(state->model,
                   (struct move_args){state->stream + row * hidden, features + feature * hidden, hidden,
                                      stride, .rows = run, .width = hidden, .add = feature > 0});
    }
}

static void embed(struct decoder_state *state, const struct batch *batch) {
    const struct model *model = state->model;
    const struct decoder_config *config = &model->config.decoder;
    struct rope rope = {config->head_dim / 2, config->rope_frequency, config->rope_axis};
    for (int64_t i = 0; i < batch->row_count; i++) {
        const struct batch_row *row = &batch->rows[i];
        rope_fill_row(model->backend, state->rotation + i * config->head_dim, &rope, row->position);
        if (!row->features)
            model->backend->ops->load_row(model->backend, state->stream + i * config->hidden,
                                          &model->decoder.embedding, row->token, config->hidden);
    }
    apply_features(state, batch, 0);
}

// Gathers the output rows of *buffer into *spare, which then takes its place.
static void gather_outputs(struct decoder_state *state, float **buffer, float **spare, int64_t rows,
                           int64_t width) {
    float *gathered = *spare;
    model_move(state->model,
               (struct move_args){gathered, *buffer, width, width, .from_index = state->output_rows,
                                  .rows = rows, .width = width});
    *spare = *buffer;
    *buffer = gathered;
}

// Once the last layer has cached its keys and values, nothing reads the other rows again.
static void keep_output_rows(struct decoder_state *state, struct batch *batch) {
    const struct decoder_config *config = &state->model->config.decoder;
    int64_t kept = 0, end = 0;
    for (int64_t i = 0; i < batch->span_count; i++) {
        struct span *span = &batch->spans[i];
        end += span->rows;
        span->first_key += span->rows - batch->output_counts[i];
        span->rows = batch->output_counts[i];
        for (int64_t row = end - span->rows; row < end; row++, kept++) {
            state->output_rows[kept] = (int32_t)row;
            batch->rows[kept] = batch->rows[row];
        }
    }
    batch->row_count = kept;
    gather_outputs(state, &state->stream, &state->normed, kept, config->hidden);
    gather_outputs(state, &state->queries, &state->attended, kept, (int64_t)config->heads * config->head_dim);
}

void decoder_forward(struct decoder_state *state, struct batch *batch) {
    const struct model *model = state->model;
    const struct decoder_config *config = &model->config.decoder;
    struct backend *backend = model->backend;
    struct attention_layout attention = {decoder_head_shape(config), batch->cache, batch->spans,
                                         batch->span_count};

    embed(state, batch);
    for (int index = 0; index < config->layers; index++) {
        const struct layer *layer = &model->decoder.layers[index];

        model_norm(model, state->normed, state->stream, batch->row_count, &layer->attention_norm);
        model_linear(model, state->qkv, state->normed, batch->row_count, &layer->qkv, ACTIVATION_NONE);
        backend->ops->store(backend, &attention,
                            &(struct store_args){state->queries, state->qkv, state->rotation,
                                                 config->qk_norm ? &layer->query_norm : NULL,
                                                 config->qk_norm ? &layer->key_norm : NULL});
        if (index == config->layers - 1)
            keep_output_rows(state, batch);
        int64_t rows = batch->row_count;
        backend->ops->attend(backend, &attention, state->attended, state->queries);
        model_linear_add(model, state->stream, state->attended, rows, &layer->output);

        model_norm(model, state->normed, state->stream, rows, &layer->mlp_norm);
        if (layer->experts) {
            experts_forward(&state->experts, model, layer, state->stream, state->normed, rows);
        } else {
            model_linear(model, state->inner, state->normed, rows, &layer->mlp.up, ACTIVATION_SILU);
            model_linear_add(model, state->stream, state->inner, rows, &layer->mlp.down);
        }

        if (index < model->config.tower.taps)
            apply_features(state, batch, 1 + index);
        attention.cache.base = (char *)attention.cache.base + backend->ops->page_bytes(&attention.shape);
    }
    model_norm(model, state->normed, state->stream, batch->row_count, &model->decoder.norm);
}

const float *decoder_logits(struct decoder_state *state, int64_t first, int64_t count) {
    const struct model *model = state->model;
    model_linear(model, state->logits, state->normed + first * model->config.decoder.hidden, count,
                 &model->decoder.head, ACTIVATION_NONE);
    return state->logits;
}

double decoder_cost(const struct decoder_config *config, int64_t rows) {
    double queries = (double)config->heads * config->head_dim,
           keys = (double)config->kv_heads * config->head_dim;
    double per_row = 0;
    for (int i = 0; i < config->layers; i++) {
        double inner = config->is_sparse[i] ? (double)config->experts_per_token * config->expert_hidden
                                            : config->mlp_hidden;
        per_row += config->hidden * (2 * queries + 2 * keys + 3 * inner) + queries * (double)rows;
    }
    return 2 * per_row * (double)rows;
}
