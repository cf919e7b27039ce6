// Steps the master weights, and packs them again. Arrays in the host's memory are read and written in place.
#include "ops/cuda/kernels/optimizer.h"

#include <math.h>
#include <stddef.h>

#include "ops/cuda/training.h"
#include "ops/cuda/transfer.h"

enum {
    MAX_SQUARE_SUMS = 1024
};

static struct grid grid_of_stretches(int64_t count) {
    return (struct grid){.x = ceil_div(count, STRETCH_VALUES)};
}

void cuda_zero(struct backend *backend, float *values, int64_t count) {
    queue_launch(cuda_of(backend)->queue, &zero_kernel, grid_of_stretches(count),
                 &(struct zero_params){values, count});
}

void cuda_add_squares(struct backend *backend, double *total, const float *values, int64_t count) {
    struct cuda *cuda = cuda_of(backend);
    struct squares_params params = {total, (double *)(void *)cuda->scratch, values, count,
                                    MIN(grid_of_stretches(count).x, MAX_SQUARE_SUMS)};
    queue_launch(cuda->queue, &squares_kernel, (struct grid){.x = params.sum_count}, &params);
    queue_launch(cuda->queue, &total_kernel, (struct grid){.x = 1}, &params);
}

void cuda_adamw(struct backend *backend, const struct adamw_args *args) {
    struct adamw_params params = {
        .values = args->values,
        .gradient = args->gradient,
        .mean = args->mean,
        .square = args->square,
        .count = args->count,
        .gradient_scale = (float)args->gradient_scale,
        .kept = (float)(1 - args->rate * args->decay),
        .mean_rate = (float)(1 - args->beta1),
        .beta2 = (float)args->beta2,
        .square_rate = (float)(1 - args->beta2),
        .step_size = (float)(args->rate / (1 - pow(args->beta1, (double)args->step))),
        .square_correction = (float)sqrt(1 - pow(args->beta2, (double)args->step)),
        .eps = (float)args->eps,
    };
    queue_launch(cuda_of(backend)->queue, &adamw_kernel, grid_of_stretches(args->count), &params);
}

// `params` says where the rows go.
static void recast(struct cuda *cuda, const struct kernel *kernel, const struct view *from,
                   struct recast_params params) {
    params.from = from->data;
    params.from_type = (int16_t)from->dtype;
    params.row_stride = from->row_stride;
    params.column_stride = from->column_stride;
    int64_t fours = params.rows * ceil_div(params.padded_width, 4);
    queue_launch(cuda->queue, kernel, (struct grid){.x = ceil_div(fours, OPTIMIZER_THREADS)}, &params);
}

void cuda_narrow_rows(struct cuda *cuda, void *to, int64_t to_stride, const struct view *from, int64_t rows,
                      int64_t width) {
    enum dtype type = cuda->backend.ops->narrow_type;
    recast(cuda, &recast_kernel, from,
           (struct recast_params){to, .to_stride = to_stride / dtype_bytes(type), .rows = rows,
                                  .width = width, .padded_width = width, .to_type = (int16_t)type,
                                  .rounding = DTYPE_F32});
}

void cuda_round_values(struct backend *backend, void *to, enum dtype to_type, const float *from,
                       int64_t count, enum dtype dtype) {
    recast(cuda_of(backend), &recast_kernel, &(struct view){from, DTYPE_F32, count, 1},
           (struct recast_params){to, .rows = 1, .width = count, .padded_width = count,
                                  .to_type = (int16_t)to_type, .rounding = (int16_t)dtype});
}

void cuda_repack(struct backend *backend, struct matrix *matrix, const struct view *weights,
                 const struct view *biases, enum dtype dtype) {
    const struct matrix_shape *shape = &matrix->shape;
    enum dtype type = backend->ops->narrow_type;
    struct packing packing = packing_of(shape, type);
    struct recast_params lines = {.to_stride = packing.inputs,
                                  .width = shape->inputs,
                                  .padded_width = packing.inputs,
                                  .to_type = (int16_t)type,
                                  .rounding = (int16_t)dtype,
                                  .is_gated = shape->gated};
    struct recast_params column = {.to_stride = 1,
                                   .width = 1,
                                   .padded_width = 1,
                                   .to_type = DTYPE_F32,
                                   .rounding = (int16_t)dtype,
                                   .is_gated = shape->gated};
    matrix->has_bias = false;
    for (int part = 0; part < shape->parts; part++)
        matrix->has_bias |= biases[part].data != NULL;
    for (int64_t part = 0, first = 0; part < shape->parts; part++) {
        const struct view *bias = &biases[part];
        lines.rows = column.rows = shape->part_rows[part];
        lines.to = (char *)matrix->packed + first * packing.row_bytes;
        column.to = (char *)matrix->packed + packing.bias_offset + first * (int64_t)sizeof(float);
        recast(cuda_of(backend), &repack_kernel, &weights[part], lines);
        if (matrix->has_bias)
            recast(cuda_of(backend), &repack_kernel,
                   &(struct view){bias->data, bias->dtype, bias->column_stride, 1}, column);
        first += shape->gated ? GATE_RUN : lines.rows;
    }
}
