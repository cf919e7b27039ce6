#include "model/experts.h"

#include <math.h>

#define NOT_CHOSEN (-1.0f)

void experts_place_buffers(struct experts_state *state, struct buffers *buffers,
                           const struct decoder_config *config, int64_t max_rows) {
    int64_t rows = config->experts ? max_rows : 0;
    state->scores = buffers_take_floats(buffers, rows, config->experts);
    state->inputs = buffers_take_floats(buffers, rows, config->hidden);
    state->inner = buffers_take_floats(buffers, rows, config->expert_hidden);
    state->outputs = buffers_take_floats(buffers, rows, config->hidden);
}

bool experts_init(struct experts_state *state, struct arena *arena, const struct decoder_config *config,
                  int64_t max_rows) {
    state->shares = arena_alloc(arena, max_rows * config->experts, sizeof *state->shares);
    state->rows = arena_alloc(arena, max_rows, sizeof *state->rows);
    state->row_shares = arena_alloc(arena, max_rows, sizeof *state->row_shares);
    state->adapters = arena_alloc(arena, max_rows, sizeof(struct adapter *));
    return state->shares && state->rows && state->row_shares && state->adapters;
}

// Turns one row's scores into shares. A softmax over all experts, renormalised over the chosen ones,
// is a softmax over the chosen ones. Ties go to the lower number, and NaN spreads to the shares.
static void route(float *scores, int experts, int wanted) {
    int chosen[CONFIG_MAX_EXPERTS_PER_TOKEN] = {0}, count = 0; // best first
    for (int expert = 0; expert < experts; expert++) {
        int place = count;
        while (place > 0 && (scores[expert] > scores[chosen[place - 1]] || isnan(scores[expert])))
            place--;
        if (place == wanted)
            continue;
        count = MIN(count + 1, wanted);
        for (int i = count - 1; i > place; i--)
            chosen[i] = chosen[i - 1];
        chosen[place] = expert;
    }
    float weights[CONFIG_MAX_EXPERTS_PER_TOKEN], total = 0;
    for (int i = 0; i < count; i++)
        total += weights[i] = expf(scores[chosen[i]] - scores[chosen[0]]);
    for (int expert = 0; expert < experts; expert++)
        scores[expert] = NOT_CHOSEN;
    for (int i = 0; i < count; i++)
        scores[chosen[i]] = weights[i] / total;
}

void experts_forward(struct experts_state *state, struct rows rows, float *stream, const float *in,
                     const struct layer *layer) {
    const struct model *model = rows.model;
    const struct decoder_config *config = &model->config.decoder;
    int64_t hidden = config->hidden;
    rows_linear(rows, state->scores, in, &layer->router, ACTIVATION_NONE);
    model->backend->ops->copy(model->backend, state->shares, state->scores,
                              rows.count * config->experts * (int64_t)sizeof(float));
    for (int64_t row = 0; row < rows.count; row++)
        route(state->shares + row * config->experts, config->experts, config->experts_per_token);

    for (int expert = 0; expert < config->experts; expert++) {
        struct rows own = {model, rows.lora, state->adapters, 0};
        for (int32_t row = 0; row < rows.count; row++) {
            state->rows[own.count] = row;
            state->adapters[own.count] = rows.adapters[row];
            state->row_shares[own.count] = state->shares[(int64_t)row * config->experts + expert];
            own.count += state->row_shares[own.count] != NOT_CHOSEN;
        }
        if (own.count == 0)
            continue;
        const struct mlp *mlp = &layer->experts[expert];
        model_move(model, (struct move_args){state->inputs, in, hidden, hidden, .from_index = state->rows,
                                             .rows = own.count, .width = hidden});
        rows_linear(own, state->inner, state->inputs, &mlp->up, ACTIVATION_SILU);
        rows_linear(own, state->outputs, state->inner, &mlp->down, ACTIVATION_NONE);
        model_move(model, (struct move_args){stream, state->outputs, hidden, hidden, .to_index = state->rows,
                                             .scales = state->row_shares, .rows = own.count, .width = hidden,
                                             .add = true});
    }
}
