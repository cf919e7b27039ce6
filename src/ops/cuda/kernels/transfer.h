// Kernels that copy and convert.
#pragma once

#include "base/dtype.h"
#include "ops/cuda/kernels/kernel.h"

enum {
    TRANSFER_THREADS = 256,
    COPY_BLOCK_BYTES = 16384,
    CONVERT_RUN = 8, // values that a thread converts
    GATE_RUN = 8,    // a gated matrix alternates this many rows of gate and of up
};

// Piece blockIdx.y, COPY_BLOCK_BYTES for each block.
struct copy_params {
    char *to;
    const char *from;
    int64_t bytes, to_stride, from_stride;
};

// Writes rows of `padded_width` values, with zeros from `width` on. Strides count values.
struct convert_params {
    void *to;
    const void *from; // NULL for zeros
    int64_t to_stride, row_stride, column_stride;
    int64_t rows, first_row; // row i is written as row first_row + i,
    int64_t part_row;        // counted from this one
    int32_t width, padded_width;
    int16_t to_type, from_type; // enum dtype
    int32_t is_gated;           // leaves GATE_RUN rows free after each GATE_RUN
};

// Random bfloat16 values of all signs and several sizes, in lines of `line` values. From `period` on a
// line starts again, with `flip` applied to its bits.
struct noise_params {
    uint16_t *to;
    int64_t bytes, line, period, flip;
};

// The last two differ only in that the first writes weights.
KERNEL_EXTERN const struct kernel copy_kernel, pack_kernel, convert_kernel;
KERNEL_EXTERN const struct kernel noise_kernel;
// Sets the int32 at `to` if the `bytes` at `from` differ from those `from_stride` after them.
KERNEL_EXTERN const struct kernel compare_kernel;
