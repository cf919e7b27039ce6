#include "ops/cpu/kernels/kernels.h"

const struct ops KERNEL(ops) = {
    .alloc = cpu_alloc,
    .free = cpu_free,
    .copy = cpu_copy,
    .load_row = cpu_load_row,
    .matrix_bytes = cpu_matrix_bytes,
    .pack = cpu_pack,
    .linear = cpu_linear,
    .norm = cpu_norm,
    .move = cpu_move,
    .normalizers = cpu_normalizers,
    .page_bytes = cpu_page_bytes,
    .store = cpu_store,
    .attend = cpu_attend,
};
