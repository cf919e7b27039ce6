// Kernels that take one row at a time. Where a table has two, they write bfloat16 and float.
#pragma once

#include "base/dtype.h"
#include "ops/cuda/kernels/kernel.h"

enum {
    NORM_THREAD_VALUES = 20, // that a thread keeps in registers
    NORM_SIZES = 5,
    PIECE_VALUES = 512, // of one row, for one warp to move or embed
    PIECE_WARPS = 4,    // in a block
};

// One block for each row. The kernels have more and more threads.
struct norm_params {
    float *out;
    const float *in, *weight, *bias;
    int32_t width;
    float eps;
};

KERNEL_EXTERN const struct kernel norm_kernels[NORM_SIZES][2];

struct move_params {
    float *to;
    const float *from;
    int64_t to_stride, from_stride;
    const int32_t *to_index, *from_index;
    const float *scales;
    int64_t rows, width, add;
};

KERNEL_EXTERN const struct kernel move_kernel;

struct embed_params {
    float *out;
    const void *table;
    const int32_t *tokens, *drawn;
    int64_t row_stride, rows, width;
};

KERNEL_EXTERN const struct kernel embed_kernels[DTYPE_OTHER]; // by the table's type

// One thread for each row and pair.
struct rotation_params {
    float *out;
    const int32_t *positions;
    const float *frequency;
    const uint8_t *axis;
    int64_t rows;
    int32_t pairs;
    float gain;
};

KERNEL_EXTERN const struct kernel rotation_kernel;

// One block for each row.
struct patch_params {
    float *out;
    const uint8_t *squares; // [rows][frames, or 1 for a still][pixels][3]
    int32_t frames, pixels;
    int64_t is_still;
    float scale[3], offset[3];
};

KERNEL_EXTERN const struct kernel patch_kernels[2];
