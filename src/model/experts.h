// A mixture of experts, in place of a layer's MLP.
#pragma once

#include "model/rows.h"

struct experts_state {
    float *scores;  // [rows][experts]
    float *inputs;  // [rows][hidden]: one expert's rows
    float *inner;   // [rows][expert_hidden]
    float *outputs; // [rows][hidden]

    // On the host.
    float *shares; // [rows][experts]: of each row's output; negative where the expert is not chosen
    int32_t *rows; // one expert's
    float *row_shares;
    const struct adapter **adapters;
};

void experts_place_buffers(struct experts_state *state, struct buffers *buffers,
                           const struct decoder_config *config, int64_t max_rows);
// Allocates the host arrays, in `arena`.
bool experts_init(struct experts_state *state, struct arena *arena, const struct decoder_config *config,
                  int64_t max_rows);

// Adds each row's experts to `stream`, in the order of their numbers.
void experts_forward(struct experts_state *state, struct rows rows, float *stream, const float *in,
                     const struct layer *layer);
