// The decoder's buffers, and the steps of its forward pass that the backward pass runs again.
#pragma once

#include "model/decoder.h"
#include "model/experts.h"
#include "model/layer.h"

struct decoder_state {
    const struct model *model;
    int64_t max_rows;
    void *memory;
    struct layer_buffers buffers;
    float *logits; // [decoder_logit_rows][vocab_size]
    float *hidden; // one row, for decoder_hidden
    struct experts_state experts;
    struct lora_buffers lora;

    // On the host, one for each row.
    struct arena arena;
    bool has_adapters;
    const struct adapter **adapters;
    int32_t *tokens, (*positions)[3];
    struct head_norms *head_norms;
    int32_t *output_rows;
};

static inline struct rows decoder_rows(const struct decoder_state *state, int64_t first, int64_t count) {
    return (struct rows){state->model, &state->lora, state->has_adapters ? state->adapters + first : NULL,
                         count};
}

// Notes the rows' tokens and adapters, and writes their rotations.
void decoder_begin(struct decoder_state *state, const struct batch *batch);
struct attention_layout decoder_attention(const struct decoder_state *state, const struct batch *batch,
                                          int layer);
// One for each span, or NULL.
const struct head_norms *decoder_head_norms(struct decoder_state *state, const struct batch *batch,
                                            const struct layer *layer);
// Cuts the batch, the stream and the queries down to the output rows, and lists those in `output_rows`.
// Returns whether there were others.
bool decoder_drop_other_rows(struct decoder_state *state, struct batch *batch);
// How many rows from `first` on have consecutive rows of the tower's output; 1 for text.
int64_t decoder_feature_run(const struct decoder_state *state, const struct batch *batch, int64_t first);
