// A KV page holds PAGE_TOKENS keys and values for each KV head, as panels that a tile reads:
//
//   float key_scale[PAGE_TOKENS], value_scale[PAGE_TOKENS]
//   word  keys[PAGE_TOKENS / PANEL][key_steps][PANEL]       a step is a dimension, an output a token
//   word  values[padded_dim / PANEL][PAGE_STEPS][PANEL]     a step is a token, an output a dimension
#pragma once

#include "ops/cpu/kernels/tile.h"

enum {
    PAGE_STEPS = PAGE_TOKENS / WORD_VALUES,
    BLOCK_KEYS = 128,   // attention reduces this many keys at a time, from key 0
    VALUE_LIMIT = 5790, // times sqrt(BLOCK_KEYS) times 2^15 is below 2^31
    HEAD_VECTORS = OPS_MAX_HEAD_DIM / LANES,
    KEY_SCALES = 0, // offsets count words
    VALUE_SCALES = PAGE_TOKENS,
    KEYS = 2 * PAGE_TOKENS,
};

struct page_layout {
    int64_t padded_dim, key_steps;
    int64_t values; // their offset
    int64_t head_words;
};

INLINE struct page_layout page_layout_of(const struct head_shape *shape) {
    struct page_layout layout = {round_up(shape->head_dim, PANEL), shape->head_dim / WORD_VALUES, 0, 0};
    layout.values = KEYS + PAGE_TOKENS * layout.key_steps;
    layout.head_words = layout.values + layout.padded_dim * PAGE_STEPS;
    return layout;
}

INLINE word *page_head(const struct kv_layer *cache, const struct page_layout *layout, int32_t page,
                       int64_t head) {
    return (word *)((char *)cache->base + page * cache->page_stride) + head * layout->head_words;
}

// Reads one head into whole panels, padded with zeros.
INLINE void load_head(vf *to, const float *from, int64_t head_dim) {
    for (int64_t i = 0; i < round_up(head_dim, PANEL); i += LANES)
        to[i / LANES] = vf_load_first(from + i, head_dim - i);
}

// A run of rows from one span: what one task of `store` or `attend` covers.
struct row_run {
    const struct span *span;
    int64_t row;     // in the whole call
    int64_t in_span; // the same row, counted from the span's first
    int64_t rows;
};

INLINE int64_t count_runs(const struct attention_layout *layout, int64_t run_rows) {
    int64_t runs = 0;
    for (int64_t i = 0; i < layout->span_count; i++)
        runs += ceil_div(layout->spans[i].rows, run_rows);
    return runs;
}

INLINE struct row_run find_run(const struct attention_layout *layout, int64_t run_rows, int64_t index) {
    const struct span *span = layout->spans;
    int64_t row = 0;
    for (; index >= ceil_div(span->rows, run_rows); span++) {
        index -= ceil_div(span->rows, run_rows);
        row += span->rows;
    }
    int64_t in_span = index * run_rows;
    return (struct row_run){span, row + in_span, in_span, MIN(run_rows, span->rows - in_span)};
}
