// AVX2 with FMA.
#pragma once

#include <immintrin.h>

#define LANES 8
#include "ops/cpu/simd/types.h"

INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

INLINE vf vf_min(vf a, vf b) {
    return _mm256_min_ps(a, b);
}

INLINE vf vf_sqrt(vf a) {
    return _mm256_sqrt_ps(a);
}

INLINE vi vf_round(vf a) {
    return (vi)_mm256_cvtps_epi32(a);
}

INLINE vs vi_narrow(vi a, vi b) {
    return (vs)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)a, (__m256i)b), 0xD8);
}

INLINE float vf_largest(vf a) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

INLINE float vf_sum(vf a) {
    __m128 four = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE void vi_transpose(vi rows[LANES]) {
    vi twos[LANES], fours[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        twos[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        twos[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        int from = i / 4 * 4 + i / 2 % 2;
        fours[i] = __builtin_shufflevector(twos[from], twos[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        fours[i + 1] = __builtin_shufflevector(twos[from], twos[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = __builtin_shufflevector(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        rows[i + 4] = __builtin_shufflevector(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

typedef vi pair_sum;

// The add is written out so that it stays beside its multiply. Left alone, compilers gather the
// multiplies first and run out of registers.
INLINE pair_sum pair_sum_add(pair_sum sum, vi a, vi b) {
    __m256i products = _mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
}

INLINE vi pair_sum_total(pair_sum sum) {
    return sum;
}

INLINE vi vi_look_up(vi table, vi codes) {
    return (vi)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

// Widening each product would take a second multiply, and halve the speed.
#define QUAD_SUMS_ARE_SHORT true
#define QUAD_OFFSET 128

INLINE vi quad_sum_add(vi sum, vi weights, vi inputs) {
    __m256i products = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
    __asm__("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
}

INLINE vi quad_sum_times(vi sum, vi factor) {
    return (vi)_mm256_madd_epi16((__m256i)sum, (__m256i)factor);
}
