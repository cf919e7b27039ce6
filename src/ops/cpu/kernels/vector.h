// Loads, stores and per-element maths, written once above the tier's vocabulary.
#pragma once

#include <math.h>
#include <string.h>

#include "ops/cpu/kernels/kernels.h"

#define LOG2_E 1.44269504f
#define QUICK_GELU_FACTOR 1.702f
// (1 + tanh(u)) / 2 is sigmoid(2u), and these are the terms of GELU's 2u.
#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC (GELU_LINEAR * 0.044715f)

enum {
    SUM_RUN = 64 * LANES // so many of a vocabulary's values are summed in float32, and the runs in double
};

INLINE vf vf_splat(float value) {
    return value - (vf){0}; // subtracting keeps the sign of -0, so it folds to a broadcast
}

INLINE vf vf_load(const float *from) {
    vf value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void vf_store(float *to, vf value) {
    memcpy(to, &value, sizeof value);
}

// The "first" functions touch only the first `count` lanes, or all when there are that many.
INLINE vf vf_load_first(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        return vf_load(from);
    float lanes[LANES] = {};
    for (int64_t i = 0; i < count; i++)
        lanes[i] = from[i];
    return vf_load(lanes);
}

INLINE void vf_store_first(float *to, vf value, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        vf_store(to, value);
        return;
    }
    float lanes[LANES];
    vf_store(lanes, value);
    for (int64_t i = 0; i < count; i++)
        to[i] = lanes[i];
}

INLINE vf vf_select(vi mask, vf yes, vf no) {
    return (vf)(((vi)yes & mask) | ((vi)no & ~mask));
}

INLINE vf vf_keep_first(vf value, int64_t count, float others) {
    static const float indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if (__builtin_expect(count >= LANES, 1))
        return value;
    return vf_select(vf_load(indices) < vf_splat((float)count), value, vf_splat(others));
}

INLINE vf vf_abs(vf x) {
    return (vf)((vi)x & INT32_MAX);
}

// 2^x is `power` times 2^rest, where |rest| <= 1/2. It stops at 2^-48, which is far below what a float32
// sum that holds a 1 can notice, and keeps slow denormals out of the products that follow.
struct exponent {
    vf power, rest;
};

INLINE struct exponent split_exponent(vf x) {
    // Adding this rounds x, and leaves round(x) + 127 in the low bits, ready to become an exponent.
    const float magic = 12582912.0f + 127;
    x = vf_max(vf_splat(-48), x);
    vf shifted = x + magic;
    return (struct exponent){(vf)((vu)shifted << 23), x - (shifted - magic)};
}

// 2^x for x <= 0, within 2e-7; NaN stays NaN.
INLINE vf vf_exp2(vf x) {
    struct exponent split = split_exponent(x);
    vf series = vf_fma(vf_splat(1.32647272e-3f), split.rest, vf_splat(9.67151281e-3f));
    series = vf_fma(series, split.rest, vf_splat(5.55073374e-2f));
    series = vf_fma(series, split.rest, vf_splat(2.40222421e-1f));
    series = vf_fma(series, split.rest, vf_splat(6.93146978e-1f));
    return vf_fma(series, split.rest, vf_splat(1)) * split.power;
}

// The same for attention's weights. In int16 it is within 8e-5, which is finer than the values they weigh.
INLINE vf vf_exp2_weight(vf x) {
    if (!KERNEL_INT16)
        return vf_exp2(x);
    struct exponent split = split_exponent(x);
    vf series = vf_fma(vf_splat(5.51716695e-2f), split.rest, vf_splat(2.42611125e-1f));
    series = vf_fma(series, split.rest, vf_splat(6.93260986e-1f));
    return vf_fma(series, split.rest, vf_splat(9.99928073e-1f)) * split.power;
}

INLINE vf vf_sigmoid(vf x) {
    vf small = vf_exp2(vf_abs(x) * -LOG2_E);
    return vf_select(x < 0, small, vf_splat(1)) / (1 + small);
}

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
INLINE vf vf_normal_cdf(vf x) {
    vf z = vf_abs(x) * 0.707106781f;
    vf t = 1 / vf_fma(z, vf_splat(0.3275911f), vf_splat(1));
    vf series = vf_fma(vf_splat(1.061405429f), t, vf_splat(-1.453152027f));
    series = vf_fma(series, t, vf_splat(1.421413741f));
    series = vf_fma(series, t, vf_splat(-0.284496736f));
    series = vf_fma(series, t, vf_splat(0.254829592f));
    vf tail = 0.5f * t * series * vf_exp2(z * z * -LOG2_E);
    return vf_select(x < 0, tail, 1 - tail);
}

INLINE vf vf_activate(vf x, enum activation activation) {
    switch (activation) {
    case ACTIVATION_SILU:
        return x * vf_sigmoid(x);
    case ACTIVATION_QUICK_GELU:
        return x * vf_sigmoid(QUICK_GELU_FACTOR * x);
    case ACTIVATION_GELU_TANH:
        return x * vf_sigmoid(x * vf_fma(x * x, vf_splat(GELU_CUBIC), vf_splat(GELU_LINEAR)));
    case ACTIVATION_GELU_ERF:
        return x * vf_normal_cdf(x);
    case ACTIVATION_NONE:
        break;
    }
    return x;
}

INLINE void move_values(float *to, const float *from, int64_t width, float scale, bool add) {
    for (int64_t i = 0; i < width; i += LANES) {
        vf value = vf_load_first(from + i, width - i) * scale;
        if (add)
            value += vf_load_first(to + i, width - i);
        vf_store_first(to + i, value, width - i);
    }
}

// A norm turns x into (x - mean) * factor, before its weight.
struct moments {
    float mean, factor;
};

INLINE struct moments measure_moments(const float *in, const struct norm *norm) {
    int64_t width = norm->width;
    vf sum = {}, squares = {};
    for (int64_t i = 0; norm->bias && i < width; i += LANES)
        sum += vf_load_first(in + i, width - i);
    float mean = vf_sum(sum) / (float)width;
    for (int64_t i = 0; i < width; i += LANES) {
        vf value = vf_keep_first(vf_load_first(in + i, width - i) - mean, width - i, 0);
        squares = vf_fma(value, value, squares);
    }
    float variance = vf_sum(squares) / (float)width;
    // A variance that has overflowed would otherwise turn the row into plausible zeros.
    return (struct moments){mean, isfinite(variance) ? 1 / sqrtf(variance + norm->eps) : NAN};
}
