// Matrix products. On tensor cores, every kernel here sums each output along its inputs in order, 16 at a
// time, into one float32. None splits a sum, so the tile that runs a product changes no bit.
#pragma once

#include "ops/cuda/kernels/kernel.h"
#include "ops/ops.h"

struct product {
    void *out;
    const void *in; // in the narrow type, with rows aligned to 16 bytes
    const char *matrix;
    const struct row_change *changes; // staged, or NULL
    const int32_t *starts;            // of each expert's rows, or NULL for one matrix
    int64_t in_stride, out_stride, weight_stride, matrix_stride; // in bytes
    int64_t bias_offset;                                         // 0 for no bias
    int32_t rows, inputs, outputs, packed_rows, experts, activation;
    int16_t is_gated, adds, narrow_out;
    int16_t quant;                     // enum quant
    int32_t first_output, all_outputs; // for the changes; `out` already starts at the first
};

// The driver's description of a tensor, for the copy engine.
struct tensor_map {
    __attribute__((aligned(64))) uint64_t opaque[16];
};

enum {
    BOX_INPUTS = 64
};

struct mapped_product {
    struct tensor_map in, matrix; // in boxes of BOX_INPUTS by a tile's rows, and by its columns
    struct product product;
    int64_t padding;
};

// A kernel whose blocks each work out tiles of `rows` rows by `columns` packed rows of the matrix.
struct product_tile {
    struct kernel kernel;
    int rows, columns;
    bool hides_outputs; // a block writes one tile's outputs while it sums the next
};

// By rows and columns.
enum warp_tile {
    TILE_8X16,
    TILE_8X32,
    TILE_16X32,
    TILE_16X64,
    TILE_32X32,
    TILE_32X64,
    TILE_64X32,
    TILE_64X64,
    TILE_128X128,
    WARP_TILES
};

// Likewise, for quantised matrices.
enum code_tile {
    CODE_TILE_8X32,
    CODE_TILE_16X32,
    CODE_TILE_32X32,
    CODE_TILE_64X64,
    CODE_TILE_128X128,
    CODE_TILES
};

enum {
    GROUP_TILES = 10
};

// These take a struct product, and a block for each tile.
KERNEL_EXTERN const struct product_tile float_tile, warp_tiles[WARP_TILES];
KERNEL_EXTERN const struct product_tile code_tiles[2][CODE_TILES]; // by [is q4]
// These are Hopper's. They take a struct mapped_product, and a block for each processor.
KERNEL_EXTERN const struct product_tile group_tiles[GROUP_TILES];
