#include "model/experts.h"

#include <math.h>
#include <stdlib.h>

#define NOT_CHOSEN (-1.0f)

void experts_place_buffers(struct experts_state *state, struct buffers *buffers,
                           const struct decoder_config *config, int64_t max_rows) {
    int64_t rows = config->experts ? max_rows : 0;
    state->scores = buffers_take_floats(buffers, rows, config->experts);
    state->inputs = buffers_take_floats(buffers, rows, config->hidden);
    state->inner = buffers_take_floats(buffers, rows, config->expert_hidden);
    state->outputs = buffers_take_floats(buffers, rows, config->hidden);
}

bool experts_init(struct experts_state *state, const struct decoder_config *config, int64_t max_rows) {
    if (!config->experts)
        return true;
    state->shares = calloc(max_rows * config->experts, sizeof *state->shares);
    state->rows = calloc(max_rows, sizeof *state->rows);
    state->row_shares = calloc(max_rows, sizeof *state->row_shares);
    return state->shares && state->rows && state->row_shares;
}

void experts_free(struct experts_state *state) {
    free(state->shares);
    free(state->rows);
    free(state->row_shares);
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

void experts_forward(struct experts_state *state, const struct model *model, const struct layer *layer,
                     float *stream, const float *in, int64_t rows) {
    const struct decoder_config *config = &model->config.decoder;
    int64_t hidden = config->hidden;
    model_linear(model, state->scores, in, rows, &layer->router, ACTIVATION_NONE);
    model->backend->ops->copy(model->backend, state->shares, state->scores,
                              rows * config->experts * (int64_t)sizeof(float));
    for (int64_t row = 0; row < rows; row++)
        route(state->shares + row * config->experts, config->experts, config->experts_per_token);

    for (int expert = 0; expert < config->experts; expert++) {
        int64_t count = 0;
        for (int32_t row = 0; row < rows; row++) {
            state->rows[count] = row;
            state->row_shares[count] = state->shares[(int64_t)row * config->experts + expert];
            count += state->row_shares[count] != NOT_CHOSEN;
        }
        if (count == 0)
            continue;
        const struct mlp *mlp = &layer->experts[expert];
        model_move(model, (struct move_args){state->inputs, in, hidden, hidden, .from_index = state->rows,
                                             .rows = count, .width = hidden});
        model_linear(model, state->inner, state->inputs, count, &mlp->up, ACTIVATION_SILU);
        model_linear(model, state->outputs, state->inner, count, &mlp->down, ACTIVATION_NONE);
        model_move(model, (struct move_args){stream, state->outputs, hidden, hidden, .to_index = state->rows,
                                             .scales = state->row_shares, .rows = count, .width = hidden,
                                             .add = true});
    }
}
