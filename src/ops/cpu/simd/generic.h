// Plain C, for any processor.
#pragma once

#include <math.h>

#define LANES 4
#include "ops/cpu/simd/types.h"

INLINE vf vf_fma(vf a, vf b, vf c) {
    return a * b + c;
}

INLINE vf vf_max(vf a, vf b) {
    vi is_larger = a > b;
    return (vf)(((vi)a & is_larger) | ((vi)b & ~is_larger));
}

INLINE vf vf_min(vf a, vf b) {
    return -vf_max(-a, -b);
}

INLINE vf vf_sqrt(vf a) {
    return (vf){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
}

// Adding 1.5 * 2^23 leaves the rounded value in the low bits.
INLINE vi vf_round(vf a) {
    return (vi)((vu)(a + 12582912.0f) - 0x4B400000);
}

INLINE vs vi_narrow(vi a, vi b) {
    return __builtin_shufflevector((vs)a, (vs)b, 0, 2, 4, 6, 8, 10, 12, 14);
}

INLINE float vf_largest(vf a) {
    return fmaxf(fmaxf(a[0], a[1]), fmaxf(a[2], a[3]));
}

INLINE float vf_sum(vf a) {
    return (a[0] + a[1]) + (a[2] + a[3]);
}

INLINE void vi_transpose(vi rows[LANES]) {
    vi a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    UNROLLED for (int i = 0; i < LANES; i++) {
        rows[i] = (vi){a[i], b[i], c[i], d[i]};
    }
}

typedef vu pair_sum;

INLINE pair_sum pair_sum_add(pair_sum sum, vi a, vi b) {
    vi low = ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16);
    return sum + (vu)low + (vu)((a >> 16) * (b >> 16));
}

INLINE vi pair_sum_total(pair_sum sum) {
    return (vi)sum;
}

INLINE vi vi_look_up(vi table, vi codes) {
    vub found;
    for (int i = 0; i < 4 * LANES; i++)
        found[i] = ((vub)table)[((vub)codes)[i] & 15];
    return (vi)found;
}

#define QUAD_SUMS_ARE_SHORT false
#define QUAD_OFFSET 0

// Two products of bytes within 127 fit an int16. Those of NaN's bytes may wrap.
INLINE vi quad_sum_add(vi sum, vi weights, vi inputs) {
    vus even = (vus)((vs)((vus)weights << 8) >> 8) * (vus)((vs)((vus)inputs << 8) >> 8);
    vu pairs = (vu)(even + (vus)((vs)weights >> 8) * (vus)((vs)inputs >> 8));
    return sum + ((vi)(pairs << 16) >> 16) + ((vi)pairs >> 16);
}
