// What tests and benchmarks may set and observe. A build without CUDA has none of these.
#pragma once

#include "ops/cuda/cuda.h"

// Zero is the default, and no setting changes a bit.
struct cuda_tuning {
    bool is_portable; // run what a GPU other than Hopper would
    bool no_graphs;
    bool no_library;    // keep cuBLASLt out
    int product_tile;   // from 1 to cuda_product_tiles(): every product that can use this one does
    int attention_tile; // likewise, to cuda_attention_tiles()
    bool no_overlap;    // no kernel starts before the last has ended
    int gather_bytes;   // a gather goes through only this much of the scratch memory, for each peer
    int expanded_rows;  // of a quantised matrix at a time, a multiple of 16; it changes the bits of gradients
};

int cuda_product_tiles(void);
int cuda_code_tiles(
    void); // a quantised matrix takes these in place of the first ones, and is expanded for the rest
int cuda_product_tile_rows(int tile);
int cuda_attention_tiles(void);

void cuda_tune(struct backend *backend, struct cuda_tuning tuning);

struct cuda_counts {
    int64_t launches; // of kernels, one by one
    int64_t captures, replays;
    int64_t library_products, library_refusals; // run by cuBLASLt; shapes on which it gave other bits
};

struct cuda_counts cuda_counts(const struct backend *backend);

// While `report` is not NULL, kernels run one at a time, and `submit` waits and reports each one's time.
typedef void cuda_report(void *user, const char *kernel, double seconds);
void cuda_profile(struct backend *backend, cuda_report *report, void *user);
