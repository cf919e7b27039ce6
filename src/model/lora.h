// The arithmetic on whole weights that serving and merging share.
#pragma once

#include "model/edits.h"

// Gets one row of W + scale * B * A, on the host, and what DoRA multiplies it by: 1 without DoRA.
typedef void lora_row_visitor(void *user, int64_t row, const float *values, float gain);

// Visits the rows of `weight`, which is [rows][inputs], in order. The product runs on `backend`.
bool lora_visit_rows(struct backend *backend, const struct view *weight, int64_t rows, int64_t inputs,
                     const struct lora *lora, lora_row_visitor *visit, void *user, struct error *err);
// Writes only DoRA's gains, to host memory.
bool lora_compute_gains(struct backend *backend, float *gains, const struct view *weight, int64_t rows,
                        int64_t inputs, const struct lora *lora, struct error *err);

static inline struct view view_transposed(struct view view) {
    return (struct view){view.data, view.dtype, view.column_stride, view.row_stride};
}
