// What the kernels that write packed matrices share.
#pragma once

#include "ops/cuda/kernels/common.cuh"
#include "ops/cuda/kernels/transfer.h"

// Where a row of a gate lies in a gated matrix.
template <class Index> DEVICE Index gated_row(Index row) {
    return row + row / GATE_RUN * GATE_RUN;
}

DEVICE float read_value(const void *from, int type, int64_t index) {
    return type == DTYPE_F32    ? ((const float *)from)[index]
           : type == DTYPE_BF16 ? widen(((const bfloat16 *)from)[index])
                                : widen_float16(((const uint16_t *)from)[index]);
}

// The thread's RUN values of a conversion, and where they go.
template <int RUN> struct converted {
    float values[RUN];
    int64_t row;
    int column;
    bool exists;

    __device__ __forceinline__ explicit converted(const convert_params &p) {
        int runs = (p.padded_width + RUN - 1) / RUN;
        int64_t run = (int64_t)blockIdx.x * TRANSFER_THREADS + threadIdx.x;
        row = run / runs;
        column = (int)(run % runs) * RUN;
        exists = row < p.rows;
#pragma unroll
        for (int i = 0; i < RUN; i++)
            values[i] =
                exists && p.from && column + i < p.width
                    ? read_value(p.from, p.from_type, row * p.row_stride + (column + i) * p.column_stride)
                    : 0;
        row += p.first_row;
        row = p.part_row + (p.is_gated ? gated_row(row) : row);
    }
};
