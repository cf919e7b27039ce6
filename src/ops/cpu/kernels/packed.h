// The packed form of a matrix:
//
//   float balance[inputs]          what each input is multiplied by before it is encoded
//   float bias[panels][PANEL]
//   blocks[panels][segments]       float scale[PANEL], then the segment's steps of the panel
//
// The sum runs a segment at a time. In int16, a weight has 12 bits and a scale for its row and
// segment. Columns are first divided by their size, and the inputs multiplied by it, so that an input
// is encoded as finely as it matters to the output, whatever outliers the model has learned.
// quant/format.h has the blocks of a quantised matrix.
//
// A gated matrix has gate rows in a panel's first vector, and the matching up rows in its second.
#pragma once

#include "ops/cpu/kernels/tile.h"

enum {
    SEGMENT_STEPS = 256,
    SEGMENT_INPUTS = SEGMENT_STEPS * WORD_VALUES,
    WEIGHT_LIMIT = 2047, // times sqrt(SEGMENT_INPUTS) times 2^15 is below 2^31
    GROUP_STEPS = 4,     // in int16, four steps are stored in the room of three
    GROUP_VECTORS = 2 * (KERNEL_INT16 ? 3 : 4),
    GROUP_BYTES = GROUP_VECTORS * sizeof(vi),
    QUANT_GROUP = 32,
    QUANT_ROW_WORDS = SEGMENT_INPUTS / 4 + 2 * SEGMENT_INPUTS / QUANT_GROUP,
};

// The float32 kernels are built without the quantised formats.
#define IS_QUANTISED(packed) (KERNEL_INT16 && (packed)->quant != QUANT_NONE)

INLINE int quant_bits(enum quant quant) {
    return quant == QUANT_Q4 ? 4 : quant == QUANT_Q6 ? 6 : 8;
}

// Of a block's scales.
INLINE int64_t quant_head_vectors(int64_t groups) {
    return 2 + 2 * ceil_div(groups, 4);
}

INLINE int64_t block_vectors(enum quant quant, int64_t inputs) {
    int64_t groups = inputs / QUANT_GROUP;
    return quant ? quant_head_vectors(groups) + groups * 2 * quant_bits(quant)
                 : 2 + inputs / WORD_VALUES / GROUP_STEPS * GROUP_VECTORS;
}

struct packed {
    int64_t inputs; // padded with zeros
    int64_t panels, segments;
    int64_t panel_outputs;                // PANEL, or LANES when gated
    int64_t block_vectors, panel_vectors; // the size of a full block, and of all a panel's
    int64_t row_words;                    // of a row's encoded inputs to a segment
    enum quant quant;
};

INLINE int64_t segment_inputs(const struct packed *packed, int64_t segment) {
    return MIN(packed->inputs - segment * SEGMENT_INPUTS, SEGMENT_INPUTS);
}

INLINE struct packed packed_layout(const struct matrix_shape *shape) {
    struct packed packed = {.quant = KERNEL_INT16 ? shape->quant : QUANT_NONE};
    packed.inputs = round_up(shape->inputs, packed.quant ? QUANT_GROUP : PANEL);
    packed.panel_outputs = shape->gated ? LANES : PANEL;
    packed.panels = ceil_div(matrix_outputs(shape), packed.panel_outputs);
    packed.segments = ceil_div(packed.inputs, SEGMENT_INPUTS);
    packed.block_vectors = block_vectors(packed.quant, SEGMENT_INPUTS);
    packed.panel_vectors = (packed.segments - 1) * packed.block_vectors +
                           block_vectors(packed.quant, segment_inputs(&packed, packed.segments - 1));
    packed.row_words = packed.quant ? QUANT_ROW_WORDS : SEGMENT_STEPS;
    return packed;
}

// Offsets count vectors; the balance is at 0.
INLINE int64_t bias_offset(const struct packed *packed, int64_t panel) {
    return packed->inputs / LANES + 2 * panel;
}

INLINE int64_t block_offset(const struct packed *packed, int64_t panel, int64_t segment) {
    return bias_offset(packed, packed->panels) + panel * packed->panel_vectors +
           segment * packed->block_vectors;
}

// Three steps take the top 12 bits of three vectors. Their low four bits are chosen so that the
// fourth step is the low 12 bits of a << 8 ^ b << 4 ^ c, which needs no masks to read.
// In both functions the packed vectors are two apart, as the panel's sides alternate.
INLINE void group_pack(vi *to, const vi steps[GROUP_STEPS]) {
    if (!KERNEL_INT16) {
        UNROLLED for (int i = 0; i < GROUP_STEPS; i++) {
            to[2 * i] = steps[i];
        }
        return;
    }
    vus last = (vus)steps[3];
    vus c = (vus)steps[2] << 4 | (last & 15);
    vus b = (vus)steps[1] << 4 | ((last ^ c) >> 4 & 15);
    vus a = (vus)steps[0] << 4 | ((last ^ c ^ b << 4) >> 8 & 15);
    to[0] = (vi)a;
    to[2] = (vi)b;
    to[4] = (vi)c;
}

INLINE vi group_step(const vi *from, int step) {
    if (!KERNEL_INT16)
        return from[2 * step];
    if (step < 3)
        return (vi)((vs)from[2 * step] >> 4);
    return (vi)((vs)((vus)from[0] << 12 ^ (vus)from[2] << 8 ^ (vus)from[4] << 4) >> 4);
}

// One block against a run of rows: their sums gain the products, times the row's scale and the output's.
struct pass {
    vf (*sums)[2];
    const word *inputs; // [rows][row_words]
    const float *scales;
    const vi *block;
    int64_t steps;
};

#define cpu_multiply_steps KERNEL(cpu_multiply_steps)
// Runs a pass whose block's steps are unpacked at `right`, and meanwhile draws another block into the cache.
void cpu_multiply_steps(const struct pass *pass, int64_t rows, const vi *right, const vi *next_block);
