// A mixture of experts, in place of a layer's MLP.
#pragma once

#include "model/buffers.h"
#include "model/model.h"

struct experts_state {
    float *scores;  // [rows][experts]
    float *inputs;  // [rows][hidden]: one expert's rows
    float *inner;   // [rows][expert_hidden]
    float *outputs; // [rows][hidden]

    // On the host.
    float *shares; // [rows][experts]: of each row's output; negative where the expert is not chosen
    int32_t *rows; // one expert's
    float *row_shares;
};

void experts_place_buffers(struct experts_state *state, struct buffers *buffers,
                           const struct decoder_config *config, int64_t max_rows);
// Allocates the host arrays. Call experts_free even when it fails.
bool experts_init(struct experts_state *state, const struct decoder_config *config, int64_t max_rows);
void experts_free(struct experts_state *state);

// Adds each row's experts to `stream`, in the order of their numbers.
void experts_forward(struct experts_state *state, const struct model *model, const struct layer *layer,
                     float *stream, const float *in, int64_t rows);
