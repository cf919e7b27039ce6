// What packing and the products ask of the quantised formats. Each call is for one segment.
#pragma once

#include "ops/cpu/kernels/packed.h"

#define cpu_quant_pack KERNEL(cpu_quant_pack)
#define cpu_quant_encode KERNEL(cpu_quant_encode)
#define cpu_quant_rotate_back KERNEL(cpu_quant_rotate_back)
#define cpu_quant_multiply KERNEL(cpu_quant_multiply)
#define cpu_quant_widen KERNEL(cpu_quant_widen)

// Packs one side of a block from the balanced weights of its LANES outputs.
void cpu_quant_pack(vi *block, int side, enum quant quant, const vf (*values)[SEGMENT_INPUTS / LANES],
                    int64_t inputs);
// Writes QUANT_ROW_WORDS from a row's balanced inputs. `values` has room for a whole segment.
void cpu_quant_encode(word *to, enum quant quant, vf *values, int64_t inputs);
// Runs a pass on such rows, and meanwhile draws another block into the cache. `room` is SEGMENT_STEPS
// vectors.
void cpu_quant_multiply(const struct pass *pass, int64_t rows, enum quant quant, vi *room,
                        const vi *next_block);

// For the backward pass: the PANEL rotated weights from `first` on, each as a vector of words that pairs the
// block's sides. They are within WEIGHT_LIMIT, and count in units of base << quant_widened_shift.
void cpu_quant_widen(vi to[PANEL], const vi *block, enum quant quant, int64_t inputs, int64_t first);
// Turns the gradients of LANES rotated groups into those of the balanced inputs.
void cpu_quant_rotate_back(vf groups[LANES][QUANT_GROUP / LANES]);

INLINE int quant_widened_shift(enum quant quant) {
    return quant == QUANT_Q4 ? 2 : quant == QUANT_Q6 ? 1 : 3;
}
