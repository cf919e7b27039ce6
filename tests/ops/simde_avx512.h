// Stands in for <immintrin.h>, so that the AVX-512 tier's source runs on any processor.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE // unrolled kernels would take minutes to compile
#include <simde/x86/avx512.h>

#ifndef _mm512_cvtps_epi32 // older SIMDe lacks it
static inline simde__m512i round_halves(simde__m512 values) {
    union {
        simde__m512 whole;
        simde__m256 halves[2];
    } in = {values};
    union {
        simde__m256i halves[2];
        simde__m512i whole;
    } out = {{simde_mm256_cvtps_epi32(in.halves[0]), simde_mm256_cvtps_epi32(in.halves[1])}};
    return out.whole;
}
#define _mm512_cvtps_epi32 round_halves // NOLINT(bugprone-reserved-identifier)
#endif
