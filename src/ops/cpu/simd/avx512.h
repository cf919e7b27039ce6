// AVX-512 with BW, DQ, VL and VNNI.
#pragma once

#ifndef SIMDE_ENABLE_NATIVE_ALIASES // the tests supply the intrinsics on processors without them
#include <immintrin.h>
#endif

#define LANES 16
#include "ops/cpu/simd/types.h"

INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vf vf_max(vf a, vf b) {
    return _mm512_max_ps(a, b);
}

INLINE vf vf_min(vf a, vf b) {
    return _mm512_min_ps(a, b);
}

INLINE vf vf_sqrt(vf a) {
    return _mm512_sqrt_ps(a);
}

INLINE vi vf_round(vf a) {
    return (vi)_mm512_cvtps_epi32(a);
}

INLINE vs vi_narrow(vi a, vi b) {
    __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
    return (vs)_mm512_permutexvar_epi64(order, _mm512_packs_epi32((__m512i)a, (__m512i)b));
}

// Lane i takes the value of lane i ^ n.
#define SWAP_LANES(a, n)                                                                                     \
    __builtin_shufflevector(a, a, 0 ^ (n), 1 ^ (n), 2 ^ (n), 3 ^ (n), 4 ^ (n), 5 ^ (n), 6 ^ (n), 7 ^ (n),    \
                            8 ^ (n), 9 ^ (n), 10 ^ (n), 11 ^ (n), 12 ^ (n), 13 ^ (n), 14 ^ (n), 15 ^ (n))

INLINE float vf_largest(vf a) {
    a = vf_max(a, SWAP_LANES(a, 8));
    a = vf_max(a, SWAP_LANES(a, 4));
    a = vf_max(a, SWAP_LANES(a, 2));
    return vf_max(a, SWAP_LANES(a, 1))[0];
}

INLINE float vf_sum(vf a) {
    a += SWAP_LANES(a, 8);
    a += SWAP_LANES(a, 4);
    a += SWAP_LANES(a, 2);
    return a[0] + a[1];
}

// Interleaving row i with row i + 8, four times over, is a transpose.
INLINE void vi_transpose(vi rows[LANES]) {
    UNROLLED for (int round = 0; round < 4; round++) {
        vi next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            vi a = rows[i], b = rows[i + LANES / 2];
            next[2 * i] =
                __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            next[2 * i + 1] =
                __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLLED for (int i = 0; i < LANES; i++) {
            rows[i] = next[i];
        }
    }
}

typedef __m512i pair_sum;

INLINE pair_sum pair_sum_add(pair_sum sum, vi a, vi b) {
    return _mm512_dpwssd_epi32(sum, (__m512i)a, (__m512i)b);
}

INLINE vi pair_sum_total(pair_sum sum) {
    return (vi)sum;
}

INLINE vi vi_look_up(vi table, vi codes) {
    return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

#define QUAD_SUMS_ARE_SHORT false
#define QUAD_OFFSET 128

INLINE vi quad_sum_add(vi sum, vi weights, vi inputs) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
}
