// Operations that take one row at a time.
#include <string.h>

#include "ops/cuda/entries.h"
#include "ops/cuda/kernels/rows.h"

enum {
    GATHER_TASK_ROWS = 64
};

struct gather {
    const struct patch_args *args;
    uint8_t *to;
    int64_t first, rows;
    int frames; // that are copied
};

static void gather_squares(const void *context, int64_t task, int thread) {
    (void)thread;
    const struct gather job = *(const struct gather *)context;
    const struct patch_args args = *job.args;
    int64_t line = 3 * (int64_t)args.side, start = task * GATHER_TASK_ROWS;
    uint8_t *to = job.to + start * job.frames * args.side * line;
    for (int64_t row = start; row < MIN(start + GATHER_TASK_ROWS, job.rows); row++) {
        for (int frame = 0; frame < job.frames; frame++) {
            const uint8_t *corner = args.corners[(job.first + row) * args.frames + frame];
            for (int y = 0; y < args.side; y++, to += line)
                memcpy(to, corner + y * args.line_bytes, line);
        }
    }
}

static bool is_still(const struct patch_args *args) {
    for (int64_t row = 0; row < args->rows; row++)
        for (int frame = 1; frame < args->frames; frame++)
            if (args->corners[row * args->frames + frame] != args->corners[row * args->frames])
                return false;
    return true;
}

void cuda_load_patches(struct backend *backend, const struct patch_args *args) {
    struct cuda *cuda = cuda_of(backend);
    struct patch_params params = {
        .frames = args->frames, .pixels = args->side * args->side, .is_still = is_still(args)};
    memcpy(params.scale, args->scale, sizeof params.scale);
    memcpy(params.offset, args->offset, sizeof params.offset);
    int frames = params.is_still ? 1 : args->frames;
    int64_t row_bytes = (int64_t)3 * frames * params.pixels, most = MAX(QUEUE_STAGING_BYTES / row_bytes, 1);
    for (int64_t first = 0; first < args->rows; first += most) {
        int64_t rows = MIN(args->rows - first, most);
        if (!queue_reserve(cuda->queue, queue_room(rows * row_bytes)))
            return;
        struct staged squares = queue_stage(cuda->queue, rows * row_bytes);
        pool_run(cuda->pool, ceil_div(rows, GATHER_TASK_ROWS), gather_squares,
                 &(struct gather){args, squares.host, first, rows, frames});
        params.out = args->out + first * 3 * args->frames * params.pixels;
        params.squares = squares.device;
        queue_launch(cuda->queue, &patch_kernels[cuda_is_float32(cuda)], (struct grid){.x = rows}, &params);
    }
}

static struct grid grid_of_pieces(int64_t rows, int64_t width) {
    return (struct grid){.x = ceil_div(rows * ceil_div(width, PIECE_VALUES), PIECE_WARPS)};
}

void cuda_embed(struct backend *backend, const struct embed_args *args) {
    struct queue *queue = cuda_of(backend)->queue;
    int64_t bytes = args->rows * (int64_t)sizeof *args->tokens;
    if (!queue_reserve(queue, queue_room(bytes)))
        return;
    struct embed_params params = {
        .out = args->out,
        .table = args->table.data,
        .tokens = queue_stage_copy(queue, args->tokens, bytes),
        .drawn = args->drawn,
        .row_stride = args->table.row_stride,
        .rows = args->rows,
        .width = args->width,
    };
    queue_launch(queue, &embed_kernels[args->table.dtype], grid_of_pieces(args->rows, args->width), &params);
}

void cuda_norm(struct backend *backend, float *out, const float *in, int64_t rows, const struct norm *norm,
               bool narrow_out) {
    struct cuda *cuda = cuda_of(backend);
    if (!queue_reserve(cuda->queue, 0))
        return;
    // The width alone chooses the threads, and with them the order of the sums.
    int size = 0;
    while (size < NORM_SIZES - 1 && (int64_t)norm_kernels[size][0].threads * NORM_THREAD_VALUES < norm->width)
        size++;
    queue_launch(cuda->queue, &norm_kernels[size][!narrow_out || cuda_is_float32(cuda)],
                 (struct grid){.x = rows},
                 &(struct norm_params){out, in, norm->weight, norm->bias, (int32_t)norm->width, norm->eps});
}

void cuda_move(struct backend *backend, const struct move_args *args) {
    struct queue *queue = cuda_of(backend)->queue;
    int64_t bytes = args->rows * (int64_t)sizeof(int32_t); // scales are as long as indices
    if (!queue_reserve(queue, (!!args->to_index + !!args->from_index + !!args->scales) * queue_room(bytes)))
        return;
    struct move_params params = {
        .to = args->to,
        .from = args->from,
        .to_stride = args->to_stride,
        .from_stride = args->from_stride,
        .to_index = queue_stage_copy(queue, args->to_index, bytes),
        .from_index = queue_stage_copy(queue, args->from_index, bytes),
        .scales = queue_stage_copy(queue, args->scales, bytes),
        .rows = args->rows,
        .width = args->width,
        .add = args->add,
    };
    queue_launch(queue, &move_kernel, grid_of_pieces(args->rows, args->width), &params);
}

void cuda_rotations(struct backend *backend, float *out, const int32_t *positions, int64_t rows,
                    const struct rope *rope) {
    struct queue *queue = cuda_of(backend)->queue;
    int64_t position_bytes = 3 * rows * (int64_t)sizeof *positions;
    int64_t frequency_bytes = rope->pairs * (int64_t)sizeof *rope->frequency;
    if (!queue_reserve(queue,
                       queue_room(position_bytes) + queue_room(frequency_bytes) + queue_room(rope->pairs)))
        return;
    struct rotation_params params = {
        .out = out,
        .positions = queue_stage_copy(queue, positions, position_bytes),
        .frequency = queue_stage_copy(queue, rope->frequency, frequency_bytes),
        .axis = queue_stage_copy(queue, rope->axis, rope->pairs),
        .rows = rows,
        .pairs = rope->pairs,
        .gain = rope->gain,
    };
    queue_launch(queue, &rotation_kernel,
                 (struct grid){.x = ceil_div(rows * rope->pairs, rotation_kernel.threads)}, &params);
}
