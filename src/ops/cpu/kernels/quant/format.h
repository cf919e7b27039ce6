// Quantised blocks, and the inputs that they multiply. This folder is compiled only beside the int16 kernels.
//
// Both operands come in groups of 32 along the sum. A group is rotated by a Hadamard matrix, which keeps
// dot products and spreads an outlier over all 32, and is then rounded to bytes with a scale of its own. A
// word holds four of them, so a group is eight steps. A block is
//
//   float base[PANEL]
//   int8  shares[groups]           for each output, four to a word; a group's scale is share * base
//   codes[groups]                  8, 6 or 4 vectors for each side, and the sides alternate
//
// Where the tier's sums are short, the lower halves of a group's words sum to 16 bits, and so do the upper.
// They cannot overflow, as |a . b| <= |a| |b|, and each half is scaled to within a length.
#pragma once

#include "ops/cpu/kernels/backward.h"
#include "ops/cpu/kernels/packed.h"

enum {
    QUANT_STEPS = QUANT_GROUP / 4,
    SEGMENT_GROUPS = SEGMENT_INPUTS / QUANT_GROUP,
    BYTE_LIMIT = 127,
    // Rounding 16 values adds at most 2 to their length.
    INPUT_LENGTH = 168,
    WEIGHT_LENGTH = 190,
};
static_assert((INPUT_LENGTH + 2) * (WEIGHT_LENGTH + 2) <= INT16_MAX, "half a group sums to 16 bits");

// One row's inputs to a segment. Groups lie side by side, since that is how they are encoded.
struct quant_row {
    word steps[QUANT_STEPS][SEGMENT_GROUPS];
    word starts[SEGMENT_GROUPS]; // of the sums: they cancel what QUAD_OFFSET adds
    float scales[SEGMENT_GROUPS];
};
static_assert(sizeof(struct quant_row) == QUANT_ROW_WORDS * sizeof(word), "the layout knows its size");

// What the 16 codes of q4 stand for: Lloyd's levels for 32 normal values whose largest is put on the first.
// No 16 of them are longer than a rounded WEIGHT_LENGTH.
#define Q4_LEVELS -48, -39, -31, -25, -19, -14, -9, -4, 1, 6, 11, 16, 21, 27, 34, 43

INLINE vub q4_levels(void) {
    static const int8_t levels[] = {Q4_LEVELS, Q4_LEVELS, Q4_LEVELS, Q4_LEVELS};
    vub table;
    memcpy(&table, levels, sizeof table);
    return table;
}

// A code is a level's number in q4, the value plus 32 in q6, and the value plus QUAD_OFFSET in q8.
INLINE int code_offset(enum quant quant) {
    return quant == QUANT_Q4 ? 0 : quant == QUANT_Q6 ? 32 : QUAD_OFFSET;
}

// Writes one side of a group from its steps of codes. In q4 two steps share a vector. In q6 every fourth is
// kept in the top bits of the three before it.
INLINE void codes_pack(vi *to, enum quant quant, const vi steps[QUANT_STEPS]) {
    UNROLLED for (int i = 0; i < quant_bits(quant); i++) {
        if (quant == QUANT_Q4)
            to[2 * i] = steps[2 * i] | (vi)((vu)steps[2 * i + 1] << 4);
        else if (quant == QUANT_Q6)
            to[2 * i] = steps[i + i / 3] | (vi)((vu)steps[i / 3 * 4 + 3] << (6 - i % 3 * 2) & 0xC0C0C0C0);
        else
            to[2 * i] = steps[i];
    }
}

// A step of one side of a group, as values plus QUAD_OFFSET.
INLINE vi codes_step(const vi *from, enum quant quant, int step) {
    if (quant == QUANT_Q4) {
        vu codes = (vu)from[step / 2 * 2] >> step % 2 * 4 & 0x0F0F0F0F;
        return vi_look_up((vi)(q4_levels() + QUAD_OFFSET), (vi)codes);
    }
    if (quant != QUANT_Q6)
        return from[2 * step];
    const vu *three = (const vu *)from + step / 4 * 6;
    vu codes = step % 4 < 3 ? three[step % 4 * 2] & 0x3F3F3F3F
                            : (three[0] >> 6 & 0x03030303) | (three[2] >> 4 & 0x0C0C0C0C) |
                                  (three[4] >> 2 & 0x30303030);
    return (vi)((vub)codes + (uint8_t)(QUAD_OFFSET - code_offset(quant)));
}

// q4's weights are so much coarser than its inputs that a segment of those can do with one scale. Its groups
// are then added as integers, which is quicker.
INLINE bool inputs_share_scale(enum quant quant) {
    return quant == QUANT_Q4;
}

// A small integer, in the form that quad_sum_times takes.
INLINE vi quad_factor(vi factor) {
    return QUAD_SUMS_ARE_SHORT ? pair_up(factor, factor) : factor;
}

#if !QUAD_SUMS_ARE_SHORT
INLINE vi quad_sum_times(vi sum, vi factor) {
    return (vi)((vu)sum * (vu)factor);
}
#endif

INLINE vi group_share(const vi *block, int64_t group, int side) {
    return (vi)((vu)block[2 + group / 4 * 2 + side] << (int)(24 - group % 4 * 8)) >> 24;
}

// Calls an INLINE function with the format as a constant.
#define WITH_QUANT(function, quant, ...)                                                                     \
    ((quant) == QUANT_Q4   ? function(QUANT_Q4, __VA_ARGS__)                                                 \
     : (quant) == QUANT_Q6 ? function(QUANT_Q6, __VA_ARGS__)                                                 \
                           : function(QUANT_Q8, __VA_ARGS__))
