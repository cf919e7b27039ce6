// NEON, on 64-bit Arm.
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
