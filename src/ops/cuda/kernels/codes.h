// Quantised matrices. A weight is a code of 8 or 4 bits times a bfloat16 scale, rounded to bfloat16. From
// there on the arithmetic is a plain matrix's, so decoding in registers and expanding first give equal bits.
//
// CODE_INPUTS weights of a row share a scale. Those of a strip of CODE_ROWS packed rows make a block, and a
// strip's blocks follow each other. codes.cuh has the order within a block.
#pragma once

#include "ops/cuda/kernels/transfer.h"

enum {
    CODE_INPUTS = 32,
    CODE_ROWS = 16,
};

#define CODE_BLOCK_BYTES(bits) (CODE_ROWS * (CODE_INPUTS * (bits) / 8 + 2))

// Writes `rows` rows of bfloat16, from `first_row` on, with a thread for each CONVERT_RUN values.
struct expand_params {
    void *to;
    const char *matrix;
    int32_t first_row, rows;
    int32_t inputs;    // with their padding
    int32_t gate_rows; // if not 0, rows count as in the source: this many of the gate, and then those of up
};

// By [is q4]. The first take a struct convert_params, and a thread for each CODE_INPUTS values.
KERNEL_EXTERN const struct kernel encode_kernels[2], expand_kernels[2];
