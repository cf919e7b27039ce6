// Picks the kernel for a product. Only speed is at stake: every tile gives the same bits.
#pragma once

#include "ops/cuda/kernels/product.h"
#include "ops/cuda/state.h"

const struct product_tile *tiles_choose(const struct cuda *cuda, const struct product *product);
// Whether a quantised matrix is better expanded, and then multiplied as a plain one.
bool tiles_want_expansion(const struct cuda *cuda, const struct product *product);
// At least as many as the product has, however its rows fall to experts.
int64_t tiles_count(const struct product_tile *tile, const struct product *product);

static inline bool tiles_is_mapped(const struct product_tile *tile) {
    return tile->kernel.params_bytes == sizeof(struct mapped_product);
}
