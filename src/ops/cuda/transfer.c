// Everything that reaches the device in bulk goes through the queue's pinned memory, a piece at a time.
// Threads fill one piece while the device takes in those before it.
#include "ops/cuda/transfer.h"

#include <string.h>

#include "ops/cuda/codes.h"
#include "ops/cuda/entries.h"

enum {
    TASK_BYTES = 128 << 10
};

// Makes lines of values contiguous. Strides count bytes.
struct gathering {
    char *to;
    const char *from;
    int64_t lines, length, value_bytes, line_stride, value_stride;
};

static void gather_part(const void *context, int64_t task, int thread) {
    (void)thread;
    const struct gathering *job = context;
    int64_t size = job->value_bytes, at = task * (TASK_BYTES / size);
    for (int64_t end = MIN(at + TASK_BYTES / size, job->lines * job->length), run; at < end; at += run) {
        int64_t line = at / job->length, column = at % job->length;
        run = job->value_stride == size ? MIN(job->length - column, end - at) : 1;
        memcpy(job->to + at * size, job->from + line * job->line_stride + column * job->value_stride,
               run * size);
    }
}

// Returns the values' place on the device, or NULL after a failure.
static const void *gather(struct cuda *cuda, struct gathering job) {
    int64_t bytes = job.lines * job.length * job.value_bytes;
    if (!queue_reserve(cuda->queue, queue_room(bytes)))
        return NULL;
    struct staged staged = queue_stage(cuda->queue, bytes);
    job.to = staged.host;
    pool_run(cuda->pool, ceil_div(bytes, TASK_BYTES), gather_part, &job);
    return staged.device;
}

void transfer_copy(struct cuda *cuda, struct copy_params params, int64_t pieces) {
    queue_launch(cuda->queue, &copy_kernel,
                 (struct grid){ceil_div(params.bytes, COPY_BLOCK_BYTES), pieces, 1}, &params);
}

void transfer_convert(struct cuda *cuda, const struct kernel *kernel, struct convert_params params) {
    int64_t runs = params.rows * ceil_div(params.padded_width, CONVERT_RUN);
    queue_launch(cuda->queue, kernel, (struct grid){.x = ceil_div(runs, TRANSFER_THREADS)}, &params);
}

void cuda_copy(struct backend *backend, void *to, const void *from, int64_t bytes) {
    transfer_copy(cuda_of(backend), (struct copy_params){to, from, .bytes = bytes}, 1);
}

void cuda_upload(struct backend *backend, void *to, const void *from, int64_t bytes) {
    for (int64_t done = 0, piece; done < bytes; done += piece) {
        piece = MIN(bytes - done, QUEUE_STAGING_BYTES);
        const void *staged =
            gather(cuda_of(backend), (struct gathering){NULL, (const char *)from + done, 1, piece, 1, 0, 1});
        if (!staged)
            return;
        cuda_copy(backend, (char *)to + done, staged, piece);
    }
}

// Uploads a source's first `params.rows` rows. `params` says where they go, and how wide they are.
static void upload_view(struct cuda *cuda, const struct view *view, enum quant quant,
                        struct convert_params params) {
    int64_t size = dtype_bytes(view->dtype), width = params.width, rows = params.rows;
    int64_t piece = MAX(QUEUE_STAGING_BYTES / (MAX(width, 1) * size), 1);
    bool is_transposed = view->row_stride == 1 && view->column_stride != 1;
    params.from_type = (int16_t)view->dtype;
    for (int64_t row = 0; row < rows; row += piece, params.first_row += piece) {
        params.rows = MIN(piece, rows - row);
        params.row_stride = is_transposed ? 1 : width;
        params.column_stride = is_transposed ? params.rows : 1;
        if (view->data) {
            const char *from = (const char *)view->data + row * view->row_stride * size;
            params.from =
                gather(cuda, is_transposed
                                 ? (struct gathering){NULL, from, width, params.rows, size,
                                                      view->column_stride * size, size}
                                 : (struct gathering){NULL, from, params.rows, width, size,
                                                      view->row_stride * size, view->column_stride * size});
        }
        if (quant)
            codes_encode(cuda, quant, params);
        else
            transfer_convert(cuda, &pack_kernel, params);
    }
}

void cuda_load_rows(struct backend *backend, float *to, const struct view *from, int64_t rows,
                    int64_t width) {
    upload_view(cuda_of(backend), from, QUANT_NONE,
                (struct convert_params){to, .to_stride = width, .rows = rows, .width = (int32_t)width,
                                        .padded_width = (int32_t)width, .to_type = DTYPE_F32});
}

struct packing packing_of(const struct matrix_shape *shape, enum dtype type) {
    struct packing packing = {
        .rows =
            shape->gated ? 2 * round_up(matrix_outputs(shape), GATE_RUN) : round_up(matrix_rows(shape), 16),
        .inputs = round_up(shape->inputs, 64),
    };
    packing.row_bytes = shape->quant ? packing.inputs / CODE_INPUTS *
                                           CODE_BLOCK_BYTES(shape->quant == QUANT_Q4 ? 4 : 8) / CODE_ROWS
                                     : packing.inputs * dtype_bytes(type);
    packing.bias_offset = packing.rows * packing.row_bytes;
    packing.bytes = packing.bias_offset + packing.rows * (int64_t)sizeof(float);
    return packing;
}

int64_t cuda_matrix_bytes_bfloat16(const struct matrix_shape *shape) {
    return packing_of(shape, DTYPE_BF16).bytes;
}

int64_t cuda_matrix_bytes_float32(const struct matrix_shape *shape) {
    return packing_of(shape, DTYPE_F32).bytes;
}

void cuda_pack(struct backend *backend, struct matrix *matrix, const struct view *weights,
               const struct view *biases) {
    const struct matrix_shape *shape = &matrix->shape;
    enum dtype type = backend->ops->narrow_type;
    struct packing packing = packing_of(shape, type);
    matrix->has_bias = false;
    for (int part = 0; part < shape->parts; part++)
        matrix->has_bias |= biases[part].data != NULL;
    if (shape->quant)
        codes_prepare(cuda_of(backend));

    for (int64_t part = 0, first = 0; part < shape->parts; part++) {
        struct convert_params params = {
            matrix->packed,
            .to_stride = packing.inputs,
            .rows = shape->part_rows[part],
            .part_row = first,
            .width = (int32_t)shape->inputs,
            .padded_width = (int32_t)packing.inputs,
            .to_type = (int16_t)type,
            .is_gated = shape->gated,
        };
        upload_view(cuda_of(backend), &weights[part], shape->quant, params);
        if (matrix->has_bias) {
            params.to = (char *)matrix->packed + packing.bias_offset;
            params.to_stride = params.width = params.padded_width = 1;
            params.to_type = DTYPE_F32;
            struct view column = {biases[part].data, biases[part].dtype, biases[part].column_stride, 1};
            upload_view(cuda_of(backend), &column, QUANT_NONE, params);
        }
        first += shape->gated ? GATE_RUN : shape->part_rows[part];
    }
}
