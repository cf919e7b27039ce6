#include "ops/cuda/tiles.h"

#include <math.h>
#include <stddef.h>

int cuda_product_tiles(void) {
    return WARP_TILES + GROUP_TILES;
}

int cuda_code_tiles(void) {
    return CODE_TILES;
}

int cuda_product_tile_rows(int tile) {
    return (tile <= WARP_TILES ? warp_tiles[tile - 1] : group_tiles[tile - 1 - WARP_TILES]).rows;
}

int64_t tiles_count(const struct product_tile *tile, const struct product *product) {
    int64_t partial = product->starts ? MIN(product->experts, product->rows) : 1;
    return (partial + (product->rows - partial) / tile->rows) * ceil_div(product->packed_rows, tile->columns);
}

// Hopper's tiles write whole aligned runs of 8 outputs.
static bool can_use_groups(const struct cuda *cuda, const struct product *product) {
    return cuda_uses_hopper(cuda) && product->outputs % 8 == 0 &&
           ((uintptr_t)product->out | product->out_stride) % 8 == 0;
}

// A rough count of the busiest processor's cycles. A step is bound by its tensor cores, or by what it can
// take in from the L2 cache.
static double group_cycles(const struct cuda *cuda, const struct product_tile *tile,
                           const struct product *product) {
    const double cycle_operations = 4096, cycle_bytes = 52;
    double area = tile->rows * tile->columns;
    double step =
        2.0 * BOX_INPUTS * fmax(area / cycle_operations, (tile->rows + tile->columns) / cycle_bytes);
    double sums = step * (double)ceil_div(product->inputs, BOX_INPUTS);
    double outputs = area / (product->activation == ACTIVATION_NONE ? 8 : 5);
    double rounds = (double)ceil_div(tiles_count(tile, product), cuda->device.processors);
    return rounds * sums + (tile->hides_outputs ? 1.5 : rounds) * outputs;
}

// Wider tiles read the input less often, but there must be enough of them to fill the GPU.
static enum warp_tile choose_warp_tile(const struct product *product, int64_t rows) {
    bool is_wide = product->starts || product->packed_rows > 8192;
    if (rows <= 8)
        return product->starts || product->packed_rows > 2048 ? TILE_8X32 : TILE_8X16;
    if (rows <= 16)
        return is_wide ? TILE_16X64 : TILE_16X32;
    if (rows <= 32)
        return is_wide ? TILE_32X64 : TILE_32X32;
    return rows <= 64 && !is_wide ? TILE_64X32 : rows <= 512 ? TILE_64X64 : TILE_128X128;
}

static const struct product_tile *choose_code_tile(const struct product *product, int64_t rows, int forced) {
    const struct product_tile *tiles = code_tiles[product->quant == QUANT_Q4];
    if (forced >= 0 && forced < CODE_TILES)
        return &tiles[forced];
    int index = 0;
    while (index < CODE_TILE_64X64 && tiles[index].rows < rows)
        index++;
    return &tiles[rows > 512 ? CODE_TILE_128X128 : index];
}

bool tiles_want_expansion(const struct cuda *cuda, const struct product *product) {
    int forced = cuda->tuning.product_tile;
    return product->quant &&
           (forced ? forced > CODE_TILES : product->rows > 128 && can_use_groups(cuda, product));
}

const struct product_tile *tiles_choose(const struct cuda *cuda, const struct product *product) {
    int forced = cuda->tuning.product_tile - 1;
    // Most experts have fewer rows than twice their mean.
    int64_t rows = product->starts ? ceil_div(2 * product->rows, product->experts) : product->rows;
    if (cuda_is_float32(cuda))
        return &float_tile;
    if (product->quant)
        return choose_code_tile(product, rows, forced);
    if (forced >= 0 && forced < WARP_TILES)
        return &warp_tiles[forced];
    if (forced >= 0 && can_use_groups(cuda, product))
        return &group_tiles[forced - WARP_TILES];

    if (rows <= 32 || !can_use_groups(cuda, product))
        return &warp_tiles[choose_warp_tile(product, rows)];
    const struct product_tile *best = NULL;
    double least = INFINITY;
    for (const struct product_tile *tile = group_tiles; tile < group_tiles + GROUP_TILES; tile++) {
        double cost = group_cycles(cuda, tile, product);
        if (cost <= least) {
            best = tile;
            least = cost;
        }
    }
    return best;
}
