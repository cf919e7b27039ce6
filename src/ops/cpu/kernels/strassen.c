// A is two rows by two halves, and B two halves by two panels.
#include "ops/cpu/kernels/strassen.h"

enum {
    TURN_STEPS = 2, // between prefetches
    TILE_TURNS = STRASSEN_PRODUCTS * HALF_STEPS / TURN_STEPS,
    BLOCK_BYTES = 2 * sizeof(vi) + SEGMENT_STEPS / GROUP_STEPS * GROUP_BYTES,
};

void cpu_pair_rows(struct row_pair *pair, const vi *first, const vi *second, int64_t steps) {
    int64_t vectors = steps / LANES, half = half_steps(steps) / LANES;
    for (int64_t i = 0; i < half; i++) {
        vus a11 = (vus)first[i], a12 = half + i < vectors ? (vus)first[half + i] : (vus){0};
        vus a21 = (vus)second[i], a22 = half + i < vectors ? (vus)second[half + i] : (vus){0};
        const vus operands[] = {a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22};
        UNROLLED for (int j = 0; j < STRASSEN_PRODUCTS; j++) {
            pair->operands[j][i] = (vi)operands[j];
        }
    }
}

void cpu_pair_blocks(struct panel_pair *pair, const vi *first, const vi *second, int64_t steps) {
    static const vi zeros[GROUP_VECTORS];
    memcpy(pair->scales[0], first, sizeof pair->scales[0]);
    memcpy(pair->scales[1], second, sizeof pair->scales[1]);
    for (int64_t step = 0, half = half_steps(steps); step < half; step += GROUP_STEPS) {
        int64_t early = 2 + step / GROUP_STEPS * GROUP_VECTORS,
                late = early + half / GROUP_STEPS * GROUP_VECTORS;
        const vi *late_first = half + step < steps ? first + late : zeros;
        const vi *late_second = half + step < steps ? second + late : zeros;
        UNROLLED for (int i = 0; i < 2 * GROUP_STEPS; i++) {
            int at = i / 2, side = i % 2;
            vus b11 = (vus)group_step(first + early + side, at),
                b12 = (vus)group_step(second + early + side, at);
            vus b21 = (vus)group_step(late_first + side, at), b22 = (vus)group_step(late_second + side, at);
            const vus operands[] = {b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22};
            UNROLLED for (int j = 0; j < STRASSEN_PRODUCTS; j++) {
                pair->operands[j][step + at][side] = (vi)operands[j];
            }
        }
    }
}

// Memory that a tile draws into the cache, `stride` bytes a turn.
struct fetch {
    const char *next;
    int64_t stride;
};

// One tile of row pairs against one pair of panels.
struct paired_tile {
    vu products[TILE_ROWS][2][STRASSEN_PRODUCTS];
    const struct row_pair *rows;
    const struct panel_pair *panels;
    int64_t half;
    struct fetch inputs, weights;
};

INLINE void multiply_operands(int height, struct paired_tile *job) {
    struct fetch inputs = job->inputs, weights = job->weights;
    for (int product = 0; product < STRASSEN_PRODUCTS; product++) {
        struct tile tile;
        tile_clear(&tile, height);
        const word *left = (const word *)job->rows->operands[product], *end = left + job->half;
        const vi *right = job->panels->operands[product][0];
        for (; left < end; left += TURN_STEPS, right += 2 * TURN_STEPS) {
            __builtin_prefetch(inputs.next += inputs.stride, 0, 2);
            tile_step(&tile, height, left, sizeof *job->rows / sizeof(word), right);
            __builtin_prefetch(weights.next += weights.stride, 0, 2);
            tile_step(&tile, height, left + 1, sizeof *job->rows / sizeof(word), right + 2);
        }
        UNROLLED for (int i = 0; i < 2 * height; i++) {
            job->products[i / 2][i % 2][product] = (vu)pair_sum_total(tile.integers[i / 2][i % 2]);
        }
    }
}

static void add_products(vf (*sums)[SUM_ROWS][2], const struct paired_tile *job, int64_t first,
                         int64_t height) {
    for (int64_t pair = 0; pair < height; pair++) {
        UNROLLED for (int side = 0; side < 2; side++) {
            const vu *m = job->products[pair][side];
            const vu exact[2][2] = {{m[0] + m[3] - m[4] + m[6], m[2] + m[4]},
                                    {m[1] + m[3], m[0] - m[1] + m[2] + m[5]}};
            UNROLLED for (int i = 0; i < 4; i++) {
                int row = i / 2, panel = i % 2;
                vf *sum = &sums[panel][2 * (first + pair) + row][side];
                vf product =
                    __builtin_convertvector((vi)exact[row][panel], vf) * job->panels->scales[panel][side];
                *sum = vf_fma(product, vf_splat(job->rows[pair].scales[row]), *sum);
            }
        }
    }
}

// Each tile of rows fetches the next one's inputs, and the last two fetch the next blocks.
void cpu_multiply_pairs(const struct paired_pass *pass) {
    struct paired_tile job;
    job.half = half_steps(pass->steps);
    int64_t tiles = ceil_div(pass->row_pairs, TILE_ROWS);
    int64_t stride = ceil_div(TILE_ROWS * sizeof *pass->rows, TILE_TURNS * pass->panel_pairs);
    for (int64_t tile = 0, first = 0; tile < tiles; tile++) {
        int64_t height = ceil_div(pass->row_pairs - first, tiles - tile), late = tile - (tiles - 2);
        job.rows = pass->rows + first;
        for (int64_t pair = 0; pair < pass->panel_pairs; pair++) {
            job.panels = pass->panels + pair;
            job.inputs =
                (struct fetch){(const char *)(job.rows + height) + pair * TILE_TURNS * stride, stride};
            job.weights = late < 0 ? (struct fetch){(const char *)job.panels, 0}
                                   : (struct fetch){(const char *)(pass->next_blocks +
                                                                   (2 * pair + late) * pass->next_stride),
                                                    ceil_div(BLOCK_BYTES, TILE_TURNS)};
            WITH_TILE_ROWS(multiply_operands, height, &job);
            add_products(pass->sums + 2 * pair, &job, first, height);
        }
        first += height;
    }
}
