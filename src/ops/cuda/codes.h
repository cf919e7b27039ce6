// The host's side of quantised matrices (kernels/codes.h). A few rows multiply by the codes themselves. For
// many rows, and for the backward pass, a matrix is expanded to bfloat16, a piece at a time.
#pragma once

#include "ops/cuda/kernels/codes.h"
#include "ops/cuda/state.h"

enum {
    EXPANSION_BYTES = 128 << 20
};

// Allocates `cuda->expansion`, once. It comes before a quantised matrix is packed.
void codes_prepare(struct cuda *cuda);
// `params.to` is the matrix.
void codes_encode(struct cuda *cuda, enum quant quant, struct convert_params params);

// How many of a matrix's rows to expand at a time. The expansion has room for their biases too.
int64_t codes_piece_rows(const struct cuda *cuda, int64_t rows, int64_t padded_inputs);
void codes_expand(struct cuda *cuda, enum quant quant, const struct expand_params *params);
