// The packed form of a matrix, and the copies that products need.
//
// A packed matrix is its rows in the narrow type, each padded with zeros to a multiple of 64 inputs, and
// then a float32 bias for each. A gated one alternates GATE_RUN rows of gate and of up, so that the
// thread that sums one also sums the other. Rows that only pad it to a multiple of 16 are undefined.
// A quantised matrix has codes in place of the rows (kernels/codes.h).
#pragma once

#include "ops/cuda/kernels/transfer.h"
#include "ops/cuda/state.h"

struct packing {
    int64_t rows, inputs; // both padded
    int64_t row_bytes, bias_offset, bytes;
};

struct packing packing_of(const struct matrix_shape *shape, enum dtype type);

void transfer_copy(struct cuda *cuda, struct copy_params params, int64_t pieces);
void transfer_convert(struct cuda *cuda, const struct kernel *kernel, struct convert_params params);
