// A block of codes is laid out so that a lane of `mma` finds its weights in whole words.
//
// Of a row's inputs, lane c of four holds the pairs at 8 * j + 2 * c, for j from 0 to 3. A word has the
// first values of some pairs in its low half, and their second values in its high half. The block holds
// every row's first words, then any second words, and then the scales, with rows r and r + 8 side by side.
#pragma once

#include "ops/cuda/kernels/codes.h"
#include "ops/cuda/kernels/common.cuh"

template <int BITS> struct codes {
    static constexpr int BLOCK_BYTES = CODE_BLOCK_BYTES(BITS), WORD_PAIRS = 16 / BITS;
    static constexpr int LEAST = -(1 << (BITS - 1));

    static __device__ __forceinline__ int64_t block_at(int64_t row, int input, int inputs) {
        return (row / CODE_ROWS * (inputs / CODE_INPUTS) + input / CODE_INPUTS) * BLOCK_BYTES;
    }

    // These two are in bytes, within a block. The four lanes' words follow each other.
    static __device__ __forceinline__ int words_at(int row, int pair) {
        return (pair / WORD_PAIRS * CODE_ROWS + row) * 16;
    }

    static __device__ __forceinline__ int scale_at(int row) {
        return BLOCK_BYTES - 2 * CODE_ROWS + row % 8 * 4 + row / 8 * 2;
    }

    // A code's bits, in the place of its pair's first value.
    static __device__ __forceinline__ uint32_t encode(int code, int pair) {
        return (uint32_t)(BITS == 4 ? code - LEAST : code & 0xFF) << pair % WORD_PAIRS * BITS;
    }

    // Two weights. Up to 7 bits, put under the exponent of 128, are a bfloat16 that is 128 more than they.
    // An eighth bit is a sign, and makes what is taken off 256.
    static __device__ __forceinline__ uint32_t decode(uint32_t word, int pair, uint32_t scale_twice) {
        constexpr uint32_t TWICE = 0x10001, ONE = 0x3F80, MINUS_ZERO = 0x8000, PLUS_128 = 0x4300;
        word >>= pair % WORD_PAIRS * BITS;
        uint32_t raised = (word & (BITS == 4 ? 0x0F : 0x7F) * TWICE) | PLUS_128 * TWICE;
        uint32_t lowering =
            (BITS == 4 ? -LEAST * TWICE : word & 0x80 * TWICE) | (MINUS_ZERO | PLUS_128) * TWICE;
        return fma_pairs(fma_pairs(raised, ONE * TWICE, lowering), scale_twice, MINUS_ZERO * TWICE);
    }
};
