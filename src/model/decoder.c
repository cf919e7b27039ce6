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
    struct lora_buffers lora;

    // On the host, one for each row.
    struct arena arena;
    const struct adapter **adapters;
    struct head_norms *head_norms;
    int32_t *output_rows;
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
    int64_t widest = MAX(MAX(3 * queries, config->hidden),
                         MAX(config->experts, 2 * MAX(config->mlp_hidden, config->expert_hidden)));
    lora_place_buffers(&state->lora, &buffers, rows,
                       MAX(rows * widest, (int64_t)LOGIT_ROWS * config->vocab_size));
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
        state->adapters = arena_alloc(&state->arena, max_rows, sizeof(struct adapter *));
        state->head_norms = arena_alloc(&state->arena, max_rows, sizeof *state->head_norms);
        state->output_rows = arena_alloc(&state->arena, max_rows, sizeof *state->output_rows);
        state->lora.changes = arena_alloc(&state->arena, max_rows, sizeof *state->lora.changes);
    }
    if (!state || !state->memory || !state->adapters || !state->head_norms || !state->output_rows ||
        !state->lora.changes || !experts_init(&state->experts, &state->arena, config, max_rows)) {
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
    arena_free(&state->arena);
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
        state->adapters[i] = row->adapter;
        if (!row->features)
            adapted_embedding(model, row->adapter, state->stream + i * config->hidden, row->token);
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
static int64_t keep_output_rows(struct decoder_state *state, struct batch *batch) {
    const struct decoder_config *config = &state->model->config.decoder;
    int64_t kept = 0, end = 0;
    for (int64_t i = 0; i < batch->span_count; i++) {
        struct span *span = &batch->spans[i];
        end += span->rows;
        span->first_key += span->rows - batch->output_counts[i];
        span->rows = batch->output_counts[i];
        for (int64_t row = end - span->rows; row < end; row++, kept++) {
            state->output_rows[kept] = (int32_t)row;
            state->adapters[kept] = state->adapters[row];
            batch->rows[kept] = batch->rows[row];
        }
    }
    batch->row_count = kept;
    gather_outputs(state, &state->stream, &state->normed, kept, config->hidden);
    gather_outputs(state, &state->queries, &state->attended, kept, (int64_t)config->heads * config->head_dim);
    return kept;
}

static const struct head_norms *find_head_norms(struct decoder_state *state, const struct batch *batch,
                                                const struct layer *layer) {
    if (!state->model->config.decoder.qk_norm)
        return NULL;
    for (int64_t i = 0, row = 0; i < batch->span_count; row += batch->spans[i++].rows)
        state->head_norms[i] = (struct head_norms){adapted_norm(state->adapters[row], &layer->query_norm),
                                                   adapted_norm(state->adapters[row], &layer->key_norm)};
    return state->head_norms;
}

void decoder_forward(struct decoder_state *state, struct batch *batch) {
    const struct model *model = state->model;
    const struct decoder_config *config = &model->config.decoder;
    struct backend *backend = model->backend;
    struct rows rows = {model, &state->lora, state->adapters, batch->row_count};
    struct attention_layout attention = {decoder_head_shape(config), batch->cache, batch->spans,
                                         batch->span_count};

    embed(state, batch);
    for (int index = 0; index < config->layers; index++) {
        const struct layer *layer = &model->decoder.layers[index];

        rows_norm(rows, state->normed, state->stream, &layer->attention_norm);
        rows_linear(rows, state->qkv, state->normed, &layer->qkv, ACTIVATION_NONE);
        backend->ops->store(backend, &attention,
                            &(struct store_args){state->queries, state->qkv, state->rotation,
                                                 find_head_norms(state, batch, layer)});
        if (index == config->layers - 1)
            rows.count = keep_output_rows(state, batch);
        backend->ops->attend(backend, &attention, state->attended, state->queries);
        rows_linear_add(rows, state->stream, state->attended, &layer->output);

        rows_norm(rows, state->normed, state->stream, &layer->mlp_norm);
        if (layer->experts) {
            experts_forward(&state->experts, rows, state->stream, state->normed, layer);
        } else {
            rows_linear(rows, state->inner, state->normed, &layer->mlp.up, ACTIVATION_SILU);
            rows_linear_add(rows, state->stream, state->inner, &layer->mlp.down);
        }

        if (index < model->config.tower.taps)
            apply_features(state, batch, 1 + index);
        attention.cache.base = (char *)attention.cache.base + backend->ops->page_bytes(&attention.shape);
    }
    rows_norm(rows, state->normed, state->stream, &model->decoder.norm);
}

const float *decoder_logits(struct decoder_state *state, int64_t first, int64_t count) {
    const struct model *model = state->model;
    rows_linear((struct rows){model, &state->lora, state->adapters + first, count}, state->logits,
                state->normed + first * model->config.decoder.hidden, &model->decoder.head, ACTIVATION_NONE);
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
