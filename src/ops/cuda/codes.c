#include "ops/cuda/codes.h"

enum {
    ROUND_ROWS = 256 // whole tiles of every product
};

void codes_prepare(struct cuda *cuda) {
    if (!cuda->expansion && !(cuda->expansion = queue_alloc(cuda->queue, EXPANSION_BYTES)))
        queue_fail(cuda->queue, "packing", "it is out of memory");
}

void codes_encode(struct cuda *cuda, enum quant quant, struct convert_params params) {
    int64_t runs = params.rows * (params.padded_width / CODE_INPUTS);
    queue_launch(cuda->queue, &encode_kernels[quant == QUANT_Q4],
                 (struct grid){.x = ceil_div(runs, TRANSFER_THREADS)}, &params);
}

int64_t codes_piece_rows(const struct cuda *cuda, int64_t rows, int64_t padded_inputs) {
    if (cuda->tuning.expanded_rows)
        return cuda->tuning.expanded_rows;
    int64_t row_bytes = padded_inputs * dtype_bytes(DTYPE_BF16) + (int64_t)sizeof(float);
    int64_t most = EXPANSION_BYTES / row_bytes / ROUND_ROWS * ROUND_ROWS;
    return round_up(ceil_div(rows, MAX(ceil_div(rows, most), 1)), ROUND_ROWS);
}

void codes_expand(struct cuda *cuda, enum quant quant, const struct expand_params *params) {
    int64_t runs = (int64_t)params->rows * (params->inputs / CONVERT_RUN);
    queue_launch(cuda->queue, &expand_kernels[quant == QUANT_Q4],
                 (struct grid){.x = ceil_div(runs, TRANSFER_THREADS)}, params);
}
