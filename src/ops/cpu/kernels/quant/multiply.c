// The product of a quantised block. Each group's integer sum is exact, and joins the output's in order.

#include "ops/cpu/kernels/quant/format.h"
#include "ops/cpu/kernels/quant/quant.h"

enum {
    FEW_ROWS = 4, // up to here, codes go straight from memory to registers
    MOST_ROWS = QUAD_SUMS_ARE_SHORT ? FEW_ROWS : TILE_ROWS, // in a tile; AVX2 has half the registers
};

// A block against some rows.
struct operands {
    vf (*sums)[2];
    const struct quant_row *in;
    const vi *block, *codes;
    int64_t groups;
    const char *fetch; // each group of a tile draws the next `fetch_bytes` into the cache
    int64_t fetch_bytes;
    vi (*factors)[2]; // of each group: its scale, or its share where a row has one scale
};

INLINE void sum_group(vi (*tile)[2], int rows, const struct quant_row *in, int64_t group, const vi *codes,
                      enum quant stored) {
    UNROLLED for (int row = 0; row < rows; row++) {
        tile[row][0] = tile[row][1] = (QUAD_OFFSET ? in[row].starts[group] : 0) + (vi){};
    }
    UNROLLED for (int step = 0; step < QUANT_STEPS; step++) {
        vi weights[2] = {codes_step(codes, stored, step), codes_step(codes + 1, stored, step)};
        UNROLLED for (int row = 0; row < rows; row++) {
            vi inputs = in[row].steps[step][group] + (vi){};
            tile[row][0] = quad_sum_add(tile[row][0], weights[0], inputs);
            tile[row][1] = quad_sum_add(tile[row][1], weights[1], inputs);
        }
    }
}

// `stored` is the format of the codes, which may have been unpacked.
INLINE void multiply_tile(int rows, enum quant stored, bool has_one_scale, struct operands *job) {
    struct operands own = *job;
    vi integers[TILE_ROWS][2];
    vf floats[TILE_ROWS][2];
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        integers[i / 2][i % 2] = (vi){};
        floats[i / 2][i % 2] = own.sums[i / 2][i % 2];
    }
    for (int64_t group = 0; group < own.groups; group++, own.fetch += own.fetch_bytes) {
        for (int64_t line = 0; line < own.fetch_bytes; line += 64)
            __builtin_prefetch(own.fetch + line, 0, 2);
        vi tile[TILE_ROWS][2];
        sum_group(tile, rows, own.in, group, own.codes + group * 2 * quant_bits(stored), stored);
        UNROLLED for (int i = 0; i < 2 * rows; i++) {
            int row = i / 2, side = i % 2;
            vi factor = own.factors[group][side];
            if (has_one_scale) {
                integers[row][side] += quad_sum_times(tile[row][side], factor);
            } else {
                vi sum = quad_sum_times(tile[row][side], quad_factor(1 + (vi){}));
                floats[row][side] = vf_fma(__builtin_convertvector(sum, vf) * (vf)factor,
                                           vf_splat(own.in[row].scales[group]), floats[row][side]);
            }
        }
    }
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        int row = i / 2, side = i % 2;
        vf sum = __builtin_convertvector(integers[row][side], vf) * (vf)own.block[side];
        own.sums[row][side] = has_one_scale
                                  ? vf_fma(sum, vf_splat(own.in[row].scales[0]), own.sums[row][side])
                                  : floats[row][side];
    }
    job->sums += rows;
    job->in += rows;
    job->fetch = own.fetch;
}

// Both q8 and unpacked q6 use it.
static void multiply_bytes(int64_t rows, struct operands *job) {
    WITH_TILE_ROWS(multiply_tile, MIN(rows, MOST_ROWS), QUANT_Q8, false, job);
}

INLINE void unpack(enum quant quant, vi *restrict to, const vi *restrict codes, int64_t groups) {
    for (int64_t group = 0; group < groups; group++, codes += 2 * quant_bits(quant)) {
        UNROLLED for (int i = 0; i < 2 * QUANT_STEPS; i++) {
            *to++ = codes_step(codes + i % 2, quant, i / 2);
        }
    }
}

INLINE void multiply_as(enum quant quant, const struct pass *pass, int64_t rows, vi *room,
                        const vi *next_block) {
    int64_t inputs = pass->steps * WORD_VALUES, groups = inputs / QUANT_GROUP;
    int64_t tiles = ceil_div(rows, MOST_ROWS), bytes = block_vectors(quant, inputs) * (int64_t)sizeof(vi);
    vi factors[SEGMENT_GROUPS][2];
    for (int64_t first = 0; first < groups; first += 4) {
        UNROLLED for (int i = 0; i < 8; i++) {
            vi share = group_share(pass->block + first / 2, i / 2, i % 2);
            factors[first + i / 2][i % 2] =
                inputs_share_scale(quant) ? quad_factor(share)
                                          : (vi)(__builtin_convertvector(share, vf) * (vf)pass->block[i % 2]);
        }
    }
    int64_t ahead_bytes = quant == QUANT_Q8 ? 1024 : 2048; // the quickest on Zen 3, where further is slower
    struct operands job = {
        pass->sums,
        (const struct quant_row *)pass->inputs,
        pass->block,
        pass->block + quant_head_vectors(groups),
        groups,
        rows <= FEW_ROWS ? (const char *)pass->block + ahead_bytes : (const char *)next_block,
        ((uint32_t)bytes - 1) / (uint32_t)(tiles * groups) + 1,
        factors,
    };
    if (quant != QUANT_Q8 && rows <= FEW_ROWS) {
        WITH_TILE_ROWS(multiply_tile, rows, quant, inputs_share_scale(quant), &job);
        return;
    }
    if (quant != QUANT_Q8) {
        unpack(quant, room, job.codes, groups);
        job.codes = room;
    }
    // The last two tiles share what is left, so that neither is very short.
    for (int64_t height; rows > 0; rows -= height) {
        height = rows >= 2 * MOST_ROWS ? MOST_ROWS : rows > MOST_ROWS ? (rows + 1) / 2 : rows;
        if (inputs_share_scale(quant))
            WITH_TILE_ROWS(multiply_tile, MIN(height, MOST_ROWS), QUANT_Q8, true, &job);
        else
            multiply_bytes(height, &job);
    }
}

void cpu_quant_multiply(const struct pass *pass, int64_t rows, enum quant quant, vi *room,
                        const vi *next_block) {
    WITH_QUANT(multiply_as, quant, pass, rows, room, next_block);
}

INLINE void widen_as(enum quant quant, vi *to, const vi *block, int64_t inputs, int64_t first) {
    int64_t group = first / QUANT_GROUP;
    const vi *codes = block + quant_head_vectors(inputs / QUANT_GROUP) + group * 2 * quant_bits(quant);
    vs shares = (vs)pair_up(group_share(block, group, 0), group_share(block, group, 1));
    int shift = quant_widened_shift(quant);
    for (int step = (int)(first % QUANT_GROUP / 4), end = step + PANEL / 4; step < end; step++) {
        vi a = (vi)((vub)codes_step(codes, quant, step) - QUAD_OFFSET);
        vi b = (vi)((vub)codes_step(codes + 1, quant, step) - QUAD_OFFSET);
        vus halves[2] = {(vus)pair_up(a, b), (vus)pair_up(a >> 16, b >> 16)};
        UNROLLED for (int i = 0; i < 4; i++) {
            vs values = (vs)(halves[i / 2] << (i % 2 ? 0 : 8)) >> 8;
            *to++ = (vi)((values * shares + (int16_t)(1 << shift >> 1)) >> shift);
        }
    }
}

void cpu_quant_widen(vi to[PANEL], const vi *block, enum quant quant, int64_t inputs, int64_t first) {
    WITH_QUANT(widen_as, quant, to, block, inputs, first);
}
