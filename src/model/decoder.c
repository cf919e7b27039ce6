#include "model/decoder.h"

#include <stdlib.h>
#include <string.h>

#include "model/decoder_state.h"
#include "model/tower.h"

static int64_t place_buffers(struct decoder_state *state, const struct decoder_config *config,
                             const struct ops *ops) {
    struct buffers buffers = {state->memory, 0};
    int64_t rows = state->max_rows, logit_rows = MIN(rows, decoder_logit_rows(ops));
    int64_t queries = (int64_t)config->heads * config->head_dim;
    state->buffers.stream = buffers_take_floats(&buffers, rows, config->hidden);
    state->buffers.normed = buffers_take_floats(&buffers, rows, config->hidden);
    state->buffers.rotation = buffers_take_floats(&buffers, rows, config->head_dim);
    state->buffers.qkv =
        buffers_take_floats(&buffers, rows, queries + (int64_t)2 * config->kv_heads * config->head_dim);
    state->buffers.queries = buffers_take_floats(&buffers, rows, queries);
    state->buffers.attended = buffers_take_floats(&buffers, rows, queries);
    state->buffers.inner = buffers_take_floats(&buffers, rows, config->mlp_hidden);
    state->logits = buffers_take_floats(&buffers, logit_rows, config->vocab_size);
    state->hidden = buffers_take_floats(&buffers, 1, config->hidden);
    experts_place_buffers(&state->experts, &buffers, config, rows);
    int64_t widest = MAX(MAX(3 * queries, config->hidden),
                         MAX(config->experts, 2 * MAX(config->mlp_hidden, config->expert_hidden)));
    lora_place_buffers(&state->lora, &buffers, rows, MAX(rows * widest, logit_rows * config->vocab_size));
    return buffers.bytes;
}

int64_t decoder_state_bytes(const struct decoder_config *config, const struct ops *ops, int64_t max_rows) {
    return place_buffers(&(struct decoder_state){.max_rows = max_rows}, config, ops);
}

struct decoder_state *decoder_state_create(const struct model *model, int64_t max_rows, struct error *err) {
    const struct decoder_config *config = &model->config.decoder;
    const struct ops *ops = model->backend->ops;
    int64_t bytes = decoder_state_bytes(config, ops, max_rows);
    struct decoder_state *state = calloc(1, sizeof *state);
    if (state) {
        state->model = model;
        state->max_rows = max_rows;
        state->memory = ops->alloc(model->backend, bytes);
        state->tokens = arena_alloc(&state->arena, max_rows, sizeof *state->tokens);
        state->positions = arena_alloc(&state->arena, max_rows, sizeof *state->positions);
        state->adapters = arena_alloc(&state->arena, max_rows, sizeof(struct adapter *));
        state->head_norms = arena_alloc(&state->arena, max_rows, sizeof *state->head_norms);
        state->output_rows = arena_alloc(&state->arena, max_rows, sizeof *state->output_rows);
        state->lora.changes = arena_alloc(&state->arena, max_rows, sizeof *state->lora.changes);
    }
    if (!state || !state->memory || !state->tokens || !state->positions || !state->adapters ||
        !state->head_norms || !state->output_rows || !state->lora.changes ||
        !experts_init(&state->experts, &state->arena, config, max_rows)) {
        decoder_state_destroy(state);
        error_set(err, ERROR_MEMORY, "out of memory: a step needs %.1f GB; lower --max-num-batched-tokens",
                  (double)bytes / 1e9);
        return NULL;
    }
    return state;
}

void decoder_state_destroy(struct decoder_state *state) {
    if (!state)
        return;
    state->model->backend->ops->free(state->model->backend, state->memory);
    arena_free(&state->arena);
    free(state);
}

int64_t decoder_feature_run(const struct decoder_state *state, const struct batch *batch, int64_t first) {
    const float *features = batch->rows[first].features;
    int64_t width = tower_feature_width(&state->model->config), run = 1;
    while (features && first + run < batch->row_count &&
           batch->rows[first + run].features == features + run * width)
        run++;
    return run;
}

// Feature 0 replaces the media rows of the stream; a later one is added to them.
static void apply_features(struct decoder_state *state, const struct batch *batch, int64_t feature) {
    int64_t hidden = state->model->config.decoder.hidden, width = tower_feature_width(&state->model->config);
    for (int64_t row = 0, run; row < batch->row_count; row += run) {
        const float *features = batch->rows[row].features;
        run = decoder_feature_run(state, batch, row);
        if (features)
            model_move(state->model,
                       (struct move_args){state->buffers.stream + row * hidden, features + feature * hidden,
                                          hidden, width, .rows = run, .width = hidden, .add = feature > 0});
    }
}

void decoder_begin(struct decoder_state *state, const struct batch *batch) {
    struct backend *backend = state->model->backend;
    const struct decoder_config *config = &state->model->config.decoder;
    // The last pass may have swapped some, and like batches must issue the very same operations.
    place_buffers(state, config, backend->ops);
    state->has_adapters = false;
    for (int64_t i = 0; i < batch->row_count; i++) {
        const struct batch_row *row = &batch->rows[i];
        state->tokens[i] = row->token;
        memcpy(state->positions[i], row->position, sizeof row->position);
        state->adapters[i] = row->adapter;
        state->has_adapters |= row->adapter != NULL;
    }
    backend->ops->rotations(
        backend, state->buffers.rotation, (const int32_t *)state->positions, batch->row_count,
        &(struct rope){config->head_dim / 2, config->rope_frequency, config->rope_axis, config->rope_gain});
}

struct attention_layout decoder_attention(const struct decoder_state *state, const struct batch *batch,
                                          int layer) {
    struct attention_layout attention = {decoder_head_shape(&state->model->config.decoder), batch->cache,
                                         batch->spans, batch->span_count, .is_repeated = false};
    attention.cache.base =
        (char *)batch->cache.base + layer * ops_page_bytes(state->model->backend->ops, &attention.shape);
    return attention;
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

bool decoder_drop_other_rows(struct decoder_state *state, struct batch *batch) {
    const struct decoder_config *config = &state->model->config.decoder;
    int64_t kept = 0, kept_spans = 0, end = 0;
    for (int64_t i = 0; i < batch->span_count; i++) {
        struct span span = batch->spans[i];
        end += span.rows;
        span.first_key += span.rows - batch->output_counts[i];
        span.rows = batch->output_counts[i];
        if (span.rows > 0)
            batch->spans[kept_spans++] = span;
        for (int64_t row = end - span.rows; row < end; row++, kept++) {
            state->output_rows[kept] = (int32_t)row;
            state->adapters[kept] = state->adapters[row];
            batch->rows[kept] = batch->rows[row];
        }
    }
    batch->row_count = kept;
    batch->span_count = kept_spans;
    if (kept > 0 && kept < end) {
        gather_outputs(state, &state->buffers.stream, &state->buffers.normed, kept, config->hidden);
        gather_outputs(state, &state->buffers.queries, &state->buffers.attended, kept,
                       (int64_t)config->heads * config->head_dim);
    }
    return kept < end;
}

const struct head_norms *decoder_head_norms(struct decoder_state *state, const struct batch *batch,
                                            const struct layer *layer) {
    if (!state->model->config.decoder.qk_norm)
        return NULL;
    for (int64_t i = 0, row = 0; i < batch->span_count; row += batch->spans[i++].rows) {
        const struct adapter *adapter = state->adapters[row];
        state->head_norms[i] = i > 0 && adapter == state->adapters[row - 1]
                                   ? state->head_norms[i - 1]
                                   : (struct head_norms){adapted_norm(adapter, &layer->query_norm),
                                                         adapted_norm(adapter, &layer->key_norm)};
    }
    return state->head_norms;
}

static void save_stream(const struct decoder_state *state, const struct batch *batch, int layer) {
    const struct decoder_config *config = &state->model->config.decoder;
    int64_t hidden = config->hidden;
    if (batch->saved)
        model_move(state->model,
                   (struct move_args){batch->saved + layer * hidden, state->buffers.stream,
                                      (config->layers + 1) * hidden, hidden,
                                      .to_index = layer == config->layers ? state->output_rows : NULL,
                                      .rows = batch->row_count, .width = hidden});
}

void decoder_forward(struct decoder_state *state, struct batch *batch) {
    const struct model *model = state->model;
    const struct layer_buffers *buffers = &state->buffers;
    int layers = model->config.decoder.layers;

    decoder_begin(state, batch);
    struct rows rows = decoder_rows(state, 0, batch->row_count);
    rows_embed(rows, buffers->stream, state->tokens, batch->drawn);
    apply_features(state, batch, 0);
    for (int index = 0; index < layers; index++) {
        const struct layer *layer = &model->decoder.layers[index];
        struct attention_layout attention = decoder_attention(state, batch, index);
        attention.is_repeated = index > 0;

        save_stream(state, batch, index);
        layer_store(rows, buffers, layer, &attention, decoder_head_norms(state, batch, layer));
        // Once the last layer has cached its keys and values, nothing reads the other rows again.
        attention.is_repeated = index < layers - 1 || !decoder_drop_other_rows(state, batch);
        attention.span_count = batch->span_count;
        rows.count = batch->row_count;
        if (rows.count == 0)
            return;
        layer_attend(rows, buffers, layer, &attention);
        if (layer->experts)
            experts_forward(&state->experts, rows, buffers->stream, buffers->normed, layer);
        else
            layer_mlp(rows, buffers, layer, ACTIVATION_SILU);

        if (index < model->config.tower.taps)
            apply_features(state, batch, 1 + index);
    }
    save_stream(state, batch, layers);
    rows_norm(rows, buffers->normed, buffers->stream, &model->decoder.norm, true);
}

const float *decoder_logits(struct decoder_state *state, int64_t first, int64_t count) {
    const struct model *model = state->model;
    rows_linear_floats(decoder_rows(state, first, count), state->logits,
                       state->buffers.normed + first * model->config.decoder.hidden, &model->decoder.head);
    return state->logits;
}

const float *decoder_hidden(struct decoder_state *state, int64_t row) {
    const struct norm *norm = &state->model->decoder.norm;
    rows_norm(decoder_rows(state, row, 1), state->hidden, state->buffers.stream + row * norm->width, norm,
              false);
    return state->hidden;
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
