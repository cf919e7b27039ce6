// Vectors of LANES 32-bit elements, with C's operators. A tier's header defines LANES, includes
// this, and adds the few operations that the operators lack:
//
//   vf_fma(a, b, c)          a * b + c
//   vf_max(a, b)             the larger; NaN when b is
//   vf_min(a, b)             the smaller
//   vf_sqrt(a)
//   vf_round(a)              the nearest integers
//   vi_narrow(a, b)          a's lanes, then b's, as int16; every value fits
//   vf_largest(a), vf_sum(a) across lanes, in a fixed order
//   vi_transpose(rows)       LANES vectors, in place
//   pair_sum                 a running sum, with pair_sum_add(sum, a, b), which multiplies the two
//                            int16 of each lane and adds both products, and pair_sum_total(sum)
//   vi_look_up(table, codes) for each byte below 16, that byte of the table, which repeats every 16
//   quad_sum_add(sum, w, x)  adds the four products of each lane's bytes. Those of
//                            x are signed, and those of w are values plus QUAD_OFFSET. If
//                            QUAD_SUMS_ARE_SHORT, each half of a lane is a sum of its own, modulo 2^16,
//                            and the two bytes of x in it may add up to at most 128 in size.
//   quad_sum_times(sum, f)   only with short sums: each half times that half of f, added
#pragma once

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vf __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t vi __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t vu __attribute__((vector_size(4 * LANES), may_alias));
typedef int16_t vs __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t vus __attribute__((vector_size(4 * LANES), may_alias));
typedef uint8_t vub __attribute__((vector_size(4 * LANES), may_alias));
