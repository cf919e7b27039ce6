// Checks and times every operation of a back end, against plain double-precision loops.
// It needs no test library, so that it also builds for other processors.
#pragma once

#include "ops/ops.h"

struct subject {
    const char *tier;
    bool is_float32;
    struct backend *backend;
    struct backend *other; // the same kernels on another number of threads
};

// Counts a check, and prints the message when it does not hold.
void expect(const struct subject *subject, bool holds, const char *format, ...) PRINTF_LIKE(3, 4);

// Test memory, full of NaN, between guards. release_all frees it, and expects the guards untouched.
void *guarded(int64_t bytes);
float *guarded_floats(int64_t count);
float *random_floats(int64_t count, float deviation);
void release_all(const struct subject *subject);

// The root of the summed squared error, over that of the summed squares.
double relative_error(const float *values, const double *exact, int64_t count);
bool same_bits(const float *a, const float *b, int64_t count);

void check_linear(const struct subject *subject);
void check_attention(const struct subject *subject);
void check_rows(const struct subject *subject);
void time_operations(const struct subject *subject);
