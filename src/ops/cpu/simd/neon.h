// NEON, on 64-bit Arm. The dotprod tier is this header too, compiled with that extension.
#pragma once

#include <arm_neon.h>

#define LANES 4
#include "ops/cpu/simd/types.h"

INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vf vf_max(vf a, vf b) {
    return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE vf vf_min(vf a, vf b) {
    return (vf)vminq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE vf vf_sqrt(vf a) {
    return (vf)vsqrtq_f32((float32x4_t)a);
}

INLINE vi vf_round(vf a) {
    return (vi)vcvtnq_s32_f32((float32x4_t)a);
}

INLINE vs vi_narrow(vi a, vi b) {
    return (vs)vuzp1q_s16((int16x8_t)a, (int16x8_t)b);
}

INLINE float vf_largest(vf a) {
    return vmaxvq_f32((float32x4_t)a);
}

INLINE float vf_sum(vf a) {
    return vaddvq_f32((float32x4_t)a);
}

INLINE void vi_transpose(vi rows[LANES]) {
    int32x4x4_t columns = vld4q_s32((const int32_t *)rows);
    UNROLLED for (int i = 0; i < LANES; i++) {
        rows[i] = (vi)columns.val[i];
    }
}

// There is no multiply that adds neighbours, so the two products of a lane stay apart until the end.
typedef struct {
    int32x4_t low, high;
} pair_sum;

INLINE pair_sum pair_sum_add(pair_sum sum, vi a, vi b) {
    return (pair_sum){vmlal_s16(sum.low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                      vmlal_high_s16(sum.high, (int16x8_t)a, (int16x8_t)b)};
}

INLINE vi pair_sum_total(pair_sum sum) {
    return (vi)vpaddq_s32(sum.low, sum.high);
}

INLINE vi vi_look_up(vi table, vi codes) {
    return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}

#define QUAD_SUMS_ARE_SHORT false
#define QUAD_OFFSET 0

#ifdef __ARM_FEATURE_DOTPROD
INLINE vi quad_sum_add(vi sum, vi weights, vi inputs) {
    return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}
#else
INLINE vi quad_sum_add(vi sum, vi weights, vi inputs) {
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)weights), vget_low_s8((int8x16_t)inputs));
    int16x8_t high = vmull_high_s8((int8x16_t)weights, (int8x16_t)inputs);
    return (vi)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, high));
}
#endif
