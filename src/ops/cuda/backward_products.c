// The host's side of training's products. Operands that are not narrow and aligned are rewritten in the
// scratch memory, as many rows at a time as fit.
#include <stddef.h>

#include "ops/cuda/codes.h"
#include "ops/cuda/entries.h"
#include "ops/cuda/kernels/backward_product.h"
#include "ops/cuda/training.h"
#include "ops/cuda/transfer.h"

// A product with few tiles splits its sums until it has about FULL_BLOCKS, which fill a large GPU. The count
// is not the device's own, because it decides the bits.
enum {
    FULL_BLOCKS = 264,
    LEAST_SPLIT_TERMS = 256,
};

// An offloaded matrix is first brought into its window.
static void *packed_on_device(struct backend *backend, const struct matrix *matrix) {
    if (!matrix->window)
        return matrix->packed;
    cuda_copy(backend, matrix->window, matrix->packed, backend->ops->matrix_bytes(&matrix->shape));
    return matrix->window;
}

// Multiplies by the packed rows as they lie, and then puts the sums in order.
static void sum_gated(struct cuda *cuda, const struct linear_args *args) {
    const struct matrix_shape *shape = &args->matrix->shape;
    enum dtype type = cuda->backend.ops->narrow_type;
    struct packing packing = packing_of(shape, type);
    struct matrix plain = {
        .shape = {.inputs = shape->inputs, .parts = 1, .part_rows = {packing.rows}, .quant = shape->quant},
        .packed = packed_on_device(&cuda->backend, args->matrix)};
    const float *bias = args->matrix->has_bias ? (void *)((char *)plain.packed + packing.bias_offset) : NULL;
    int64_t all_outputs = MAX(args->all_outputs, matrix_outputs(shape));
    // The product may rewrite its input at the front of the scratch memory.
    int64_t in_bytes = packing.inputs * dtype_bytes(type);
    int64_t piece = scratch_rows(in_bytes + packing.rows * (int64_t)sizeof(float));
    float *sums = (void *)(cuda->scratch + round_up(piece * in_bytes, OPS_ALIGNMENT));
    for (int64_t row = 0; row < args->rows; row += piece) {
        int64_t rows = MIN(piece, args->rows - row), bytes = rows * (int64_t)sizeof *args->changes;
        cuda_linear(&cuda->backend, &(struct linear_args){sums, args->in + row * shape->inputs, rows, &plain,
                                                          .narrow_in = args->narrow_in});
        if (!queue_reserve(cuda->queue, args->changes ? queue_room(bytes) : 0))
            return;
        struct ungate_params params = {
            args->out + row * 2 * all_outputs,
            sums,
            bias,
            args->changes ? queue_stage_copy(cuda->queue, args->changes + row, bytes) : NULL,
            (int32_t)matrix_outputs(shape),
            (int32_t)packing.rows,
            (int32_t)args->first_output,
            (int32_t)all_outputs};
        queue_launch(cuda->queue, &ungate_kernel, grid_of_parts(rows, params.outputs), &params);
    }
}

void cuda_linear_sums(struct backend *backend, const struct linear_args *args) {
    struct linear_args sums = {args->out,
                               args->in,
                               args->rows,
                               args->matrix,
                               .changes = args->changes,
                               .narrow_in = args->narrow_in,
                               .first_output = args->first_output,
                               .all_outputs = args->all_outputs};
    if (args->matrix->shape.gated && args->rows > 0)
        sum_gated(cuda_of(backend), &sums);
    else
        cuda_linear(backend, &sums);
}

// The bytes that each row takes when it is rewritten, or 0 if the kernels can read it in place.
static int64_t rewritten_stride(const struct cuda *cuda, const struct view *view, int64_t width) {
    enum dtype type = cuda->backend.ops->narrow_type;
    bool is_aligned = ((uintptr_t)view->data | (uintptr_t)(view->row_stride * dtype_bytes(type))) % 16 == 0;
    return view->dtype == type && (is_aligned || type == DTYPE_F32) ? 0
                                                                    : round_up(width * dtype_bytes(type), 16);
}

// Some of a view's rows. If they have to be rewritten, that is at `scratch`.
static struct operand take_rows(struct cuda *cuda, struct view view, int64_t first, int64_t rows,
                                int64_t width, char *scratch) {
    int64_t stride = view.row_stride * dtype_bytes(view.dtype),
            rewritten = rewritten_stride(cuda, &view, width);
    view.data = (const char *)view.data + first * stride;
    if (!rewritten)
        return (struct operand){view.data, stride};
    cuda_narrow_rows(cuda, scratch, rewritten, &view, rows, width);
    return (struct operand){scratch, rewritten};
}

static void multiply(struct cuda *cuda, struct backward_product product, bool is_transposed) {
    const struct backward_tile *tile = &backward_tiles[cuda_is_float32(cuda)][is_transposed];
    int64_t tiles = ceil_div(product.rows, tile->side) * ceil_div(product.columns, tile->side);
    int64_t values = (int64_t)product.rows * product.columns;
    if (values == 0)
        return;
    int64_t splits = MIN(FULL_BLOCKS / tiles, PARTIALS_BYTES / (int64_t)sizeof(float) / values);
    splits = MAX(MIN(splits, product.terms / LEAST_SPLIT_TERMS), 1);
    product.split_terms = (int32_t)round_up(ceil_div(product.terms, splits), BACKWARD_STEP);
    splits = ceil_div(product.terms, product.split_terms);
    struct sum_params sum = {product.out,     cuda_partials(cuda),  .rows = splits,
                             .width = values, .group_rows = splits, .adds = product.adds};
    if (splits > 1) {
        product.out = cuda_partials(cuda);
        product.adds = false;
    }
    queue_launch(cuda->queue, &tile->kernel, (struct grid){tiles, splits, 1}, &product);
    if (splits > 1)
        queue_launch(cuda->queue, &sum_kernel, (struct grid){.x = ceil_div(values, SUM_VALUES)}, &sum);
}

// Goes through the terms of `whole`, which are a quantised matrix's rows, a piece at a time.
static void multiply_expanded(struct cuda *cuda, struct backward_product whole, enum quant quant) {
    int32_t inputs = (int32_t)(whole.b.stride / dtype_bytes(DTYPE_BF16));
    int32_t piece = (int32_t)codes_piece_rows(cuda, whole.terms, inputs);
    struct backward_product product = whole;
    product.b.lines = cuda->expansion;
    product.gate_rows = 0;
    for (int32_t term = 0; term < whole.terms; term += piece, product.adds = true) {
        product.a.lines = whole.a.lines + term * dtype_bytes(DTYPE_BF16);
        product.terms = MIN(piece, whole.terms - term);
        codes_expand(cuda, quant,
                     &(struct expand_params){cuda->expansion, whole.b.lines, term, product.terms, inputs,
                                             whole.gate_rows});
        multiply(cuda, product, false);
    }
}

void cuda_linear_backward(struct backend *backend, float *din, const float *dsums, int64_t rows,
                          const struct matrix *matrix, bool add) {
    if (rows == 0)
        return;
    struct cuda *cuda = cuda_of(backend);
    const struct matrix_shape *shape = &matrix->shape;
    enum dtype type = backend->ops->narrow_type;
    struct view gradient = {dsums, DTYPE_F32, matrix_rows(shape), 1};
    struct backward_product product = {
        .b = {packed_on_device(backend, matrix), packing_of(shape, type).inputs * dtype_bytes(type)},
        .columns = (int32_t)shape->inputs,
        .terms = (int32_t)matrix_rows(shape),
        .gate_rows = shape->gated ? (int32_t)matrix_outputs(shape) : 0,
        .scale = 1,
        .adds = add,
    };
    int64_t piece = scratch_rows(rewritten_stride(cuda, &gradient, product.terms));
    for (int64_t row = 0; row < rows; row += piece) {
        product.out = din + row * shape->inputs;
        product.rows = (int32_t)MIN(piece, rows - row);
        product.a = take_rows(cuda, gradient, row, product.rows, product.terms, cuda->scratch);
        if (shape->quant)
            multiply_expanded(cuda, product, shape->quant);
        else
            multiply(cuda, product, false);
    }
}

void cuda_outer(struct backend *backend, const struct outer_args *args) {
    struct cuda *cuda = cuda_of(backend);
    struct backward_product product = {args->out, .rows = (int32_t)args->left_width,
                                       .columns = (int32_t)args->right_width, .scale = args->scale,
                                       .adds = true};
    int64_t left_stride = rewritten_stride(cuda, &args->left, args->left_width);
    int64_t piece = scratch_rows(left_stride + rewritten_stride(cuda, &args->right, args->right_width));
    for (int64_t row = 0; row < args->rows; row += piece) {
        product.terms = (int32_t)MIN(piece, args->rows - row);
        product.a = take_rows(cuda, args->left, row, product.terms, product.rows, cuda->scratch);
        product.b = take_rows(cuda, args->right, row, product.terms, product.columns,
                              cuda->scratch + product.terms * left_stride);
        multiply(cuda, product, true);
    }
}
