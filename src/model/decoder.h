// The decoder's one forward pass. Prefill, decode and scoring all extend sequences by some rows.
#pragma once

#include "model/adapter.h"

// The most rows that decoder_logits takes at once.
static inline int64_t decoder_logit_rows(const struct ops *ops) {
    return ops->is_device ? 256 : 64;
}

struct batch_row {
    int32_t token; // a negative one stands for the batch's drawn[~token]
    int32_t position[3];
    // NULL, or this row of the tower's output, on the device: the embedding that replaces the
    // token's, then one DeepStack feature for each tap.
    const float *features;
    const struct adapter *adapter; // or NULL; the same throughout a span
};

// Rows of several sequences, packed. The pass cuts the rows and spans down to the output rows.
struct batch {
    struct batch_row *rows;
    int64_t row_count;
    struct span *spans; // one for each sequence
    int64_t span_count;
    const int64_t *output_counts; // for each span, how many of its last rows need logits
    struct kv_layer cache;        // the first layer's; in each page, the other layers follow it
    const int32_t *drawn;         // on the device; may be NULL when no token is negative
    // NULL, or [rows][layers + 1][hidden]: receives each layer's input, and the last one's output rows.
    float *saved;
};

// Buffers for batches of up to `max_rows`. A pass allocates nothing.
struct decoder_state;

int64_t decoder_state_bytes(const struct decoder_config *config, const struct ops *ops, int64_t max_rows);
struct decoder_state *decoder_state_create(const struct model *model, int64_t max_rows, struct error *err);
void decoder_state_destroy(struct decoder_state *state);

// Writes the rows' keys and values to the cache, and keeps the output rows' hidden states, in order.
void decoder_forward(struct decoder_state *state, struct batch *batch);
// Returns `count` rows of logits on the device, from output row `first` on: one for each token, or for each
// label. They last until the next call.
const float *decoder_logits(struct decoder_state *state, int64_t first, int64_t count);
// Likewise an output row's last hidden state, in float32.
const float *decoder_hidden(struct decoder_state *state, int64_t row);

static inline struct head_shape decoder_head_shape(const struct decoder_config *config) {
    return (struct head_shape){config->heads, config->kv_heads, config->head_dim};
}

// The arithmetic, in operations, of a sequence's first `rows` rows.
double decoder_cost(const struct decoder_config *config, int64_t rows);
