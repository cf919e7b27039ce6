// The register tile under every product: matrices, attention scores and attention outputs.
//
// Operands are made of 32-bit words. A word holds one float32, or two int16 that are neighbours
// along the summed dimension. The left operand is rows of words. The right one is a panel: for each
// step along the sum, a word for each of PANEL outputs. Every output adds its steps in order, so the
// height of the tile never shows in the result.
//
// Integer sums are exact, and cannot overflow: |a . b| <= |a| |b|, and each caller scales its two
// operands so that the product of their Euclidean lengths is below 2^31.
#pragma once

#include "ops/cpu/kernels/vector.h"

typedef int32_t word __attribute__((may_alias));
typedef int16_t half_word __attribute__((may_alias));

enum {
    TILE_ROWS = 6,
    PANEL = 2 * LANES,
    WORD_VALUES = KERNEL_INT16 ? 2 : 1,
    // What encode_by_length scales to. Rounding n values adds at most sqrt(n) / 2, which keeps the
    // length, and so each value, within an int16.
    ENCODED_LENGTH = 32750,
};

struct tile {
    pair_sum integers[TILE_ROWS][2];
    vf floats[TILE_ROWS][2];
};

// Calls an INLINE function with the row count as a constant, so that its tile lives in registers.
#define WITH_TILE_ROWS(function, rows, ...)                                                                  \
    ((rows) >= 6   ? function(6, __VA_ARGS__)                                                                \
     : (rows) == 5 ? function(5, __VA_ARGS__)                                                                \
     : (rows) == 4 ? function(4, __VA_ARGS__)                                                                \
     : (rows) == 3 ? function(3, __VA_ARGS__)                                                                \
     : (rows) == 2 ? function(2, __VA_ARGS__)                                                                \
                   : function(1, __VA_ARGS__))

// Draws a few lines into the level-2 cache.
INLINE void prefetch_lines(const void *from, int bytes) {
    UNROLLED for (int line = 0; line < bytes; line += 64) {
        __builtin_prefetch((const char *)from + line, 0, 2);
    }
}

INLINE void tile_clear(struct tile *tile, int rows) {
    UNROLLED for (int row = 0; row < rows; row++) {
        tile->integers[row][0] = tile->integers[row][1] = (pair_sum){0};
        tile->floats[row][0] = tile->floats[row][1] = (vf){0};
    }
}

// One step: the word at left[row * stride] times the panel's two vectors.
INLINE void tile_step(struct tile *tile, int rows, const word *left, int64_t stride, const vi right[2]) {
    UNROLLED for (int row = 0; row < rows; row++) {
        vi value = left[row * stride] + (vi){0};
        UNROLLED for (int side = 0; side < 2; side++) {
            if (KERNEL_INT16)
                tile->integers[row][side] = pair_sum_add(tile->integers[row][side], value, right[side]);
            else
                tile->floats[row][side] = vf_fma((vf)value, (vf)right[side], tile->floats[row][side]);
        }
    }
}

INLINE vf tile_sum(const struct tile *tile, int row, int side) {
    if (KERNEL_INT16)
        return __builtin_convertvector(pair_sum_total(tile->integers[row][side]), vf);
    return tile->floats[row][side];
}

// A vector of words from WORD_VALUES vectors of values, each value times `factor`.
INLINE vi encode_vector(const vf *values, float factor) {
    if (KERNEL_INT16)
        return (vi)vi_narrow(vf_round(values[0] * factor), vf_round(values[1] * factor));
    return (vi)values[0];
}

// Writes `count` vectors, an even number, as words.
INLINE void encode(word *to, const vf *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count / WORD_VALUES; i++)
        ((vi *)to)[i] = encode_vector(values + i * WORD_VALUES, factor);
}

// The encoders return the scale that turns their words back into the values. It is 1 for float32,
// and NaN or infinite when a value is.

// `squares` holds the values' squares, summed lane by lane. The tiny addend covers any that underflowed.
INLINE float length_scale(vf squares) {
    return KERNEL_INT16 ? sqrtf(vf_sum(squares) + 1e-34f) * (1.0f / ENCODED_LENGTH) : 1;
}

INLINE vf sum_squares(const vf *values, int64_t count) {
    vf even = {}, odd = {};
    for (int64_t i = 0; KERNEL_INT16 && i < count; i += 2) {
        even = vf_fma(values[i], values[i], even);
        odd = vf_fma(values[i + 1], values[i + 1], odd);
    }
    return even + odd;
}

INLINE float encode_by_length(word *to, const vf *values, int64_t count) {
    float scale = length_scale(sum_squares(values, count));
    encode(to, values, count, 1 / scale);
    return scale;
}

// The largest magnitude so far, lane by lane. It starts as zeros.
struct peak {
    vf largest, poison; // a maximum can drop a NaN
};

INLINE void peak_add(struct peak *peak, vf a, vf b) {
    peak->largest = vf_max(peak->largest, vf_max(vf_abs(a), vf_abs(b)));
    peak->poison = (vf)((vi)peak->poison | (vi)((a + b) * 0));
}

// The scale at which the largest magnitude becomes `limit`.
INLINE float peak_scale(struct peak peak, float limit) {
    if (!KERNEL_INT16)
        return 1;
    return vf_largest(vf_max(vf_splat(1e-30f), peak.largest)) / limit + vf_sum(peak.poison);
}

INLINE float encode_by_max(word *to, const vf *values, int64_t count, float limit) {
    struct peak peak = {};
    for (int64_t i = 0; i < count; i += 2)
        peak_add(&peak, values[i], values[i + 1]);
    float scale = peak_scale(peak, limit);
    encode(to, values, count, 1 / scale);
    return scale;
}
