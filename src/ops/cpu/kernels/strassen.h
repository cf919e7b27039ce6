// One level of Strassen's algorithm, for int16 products of many rows. A segment of two rows and two panels is
// cut in halves, and takes 7 products of sums of those in place of 8. Integers are exact, even where a sum
// wraps on the way, so the bits are those of the plain product.
#pragma once

#include "ops/cpu/kernels/packed.h"

enum {
    STRASSEN_PRODUCTS = 7,
    HALF_STEPS = SEGMENT_STEPS / 2,
    PAIRED_LIMIT = INT16_MAX / 2, // of an operand's values, so that their sums fit
    PASS_PANELS = 128 / PANEL,    // paired, they stay in the level-2 cache
    SUM_ROWS = 517,               // odd, to spread panels over the cache's sets
};

struct row_pair {
    alignas(64) vi operands[STRASSEN_PRODUCTS][HALF_STEPS / LANES];
    float scales[2];
};

struct panel_pair {
    vi operands[STRASSEN_PRODUCTS][HALF_STEPS][2];
    vf scales[2][2];
};

// The steps of a segment's first half. The second is padded to as many with zeros.
INLINE int64_t half_steps(int64_t steps) {
    return round_up(steps / 2, LANES);
}

// Raises a scale until the values that it encodes are within PAIRED_LIMIT. NaN stays NaN.
INLINE float pairable_scale(float scale, const vf *values, int64_t count) {
    vf even = {}, odd = {};
    for (int64_t i = 0; KERNEL_INT16 && i < count; i += 2) {
        even = vf_max(even, vf_abs(values[i]));
        odd = vf_max(odd, vf_abs(values[i + 1]));
    }
    float least = vf_largest(vf_max(even, odd)) * (1.0f / PAIRED_LIMIT);
    return least > scale ? least : scale;
}

// Some pairs of rows against some pairs of panels, in one segment.
struct paired_pass {
    vf (*sums)[SUM_ROWS][2]; // for each panel; they gain what a plain pass gives
    const struct row_pair *rows;
    const struct panel_pair *panels;
    int64_t row_pairs, panel_pairs, steps;
    const vi *next_blocks; // one for each panel, which it draws into the cache
    int64_t next_stride;
};

#define cpu_pair_rows KERNEL(cpu_pair_rows)
#define cpu_pair_blocks KERNEL(cpu_pair_blocks)
#define cpu_multiply_pairs KERNEL(cpu_multiply_pairs)
// Leaves the scales to the caller.
void cpu_pair_rows(struct row_pair *pair, const vi *first, const vi *second, int64_t steps);
void cpu_pair_blocks(struct panel_pair *pair, const vi *first, const vi *second, int64_t steps);
void cpu_multiply_pairs(const struct paired_pass *pass);
