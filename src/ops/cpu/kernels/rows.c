// Operations that take one row at a time.
#include "ops/cpu/kernels/vector.h"

typedef void row_function(const void *args, int64_t row);

struct row_job {
    row_function *function;
    const void *args;
    int64_t rows, task_rows;
};

static void run_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const struct row_job *job = context;
    for (int64_t row = task * job->task_rows; row < MIN(job->rows, (task + 1) * job->task_rows); row++)
        job->function(job->args, row);
}

static void for_each_row(struct backend *backend, int64_t rows, int64_t width, row_function *function,
                         const void *args) {
    enum {
        TASK_VALUES = 16384
    };
    struct row_job job = {function, args, rows, ceil_div(TASK_VALUES, width)};
    pool_run(cpu_of(backend)->pool, ceil_div(rows, job.task_rows), run_task, &job);
}

void cpu_norm_row(float *out, const float *in, const struct norm *norm) {
    const float *weight = norm->weight, *bias = norm->bias;
    int64_t width = norm->width;
    vf sum = {0}, squares = {0};
    for (int64_t i = 0; bias && i < width; i += LANES)
        sum += vf_load_first(in + i, width - i);
    float mean = vf_sum(sum) / (float)width;
    for (int64_t i = 0; i < width; i += LANES) {
        vf value = vf_keep_first(vf_load_first(in + i, width - i) - mean, width - i, 0);
        squares = vf_fma(value, value, squares);
    }
    float variance = vf_sum(squares) / (float)width;
    // A variance that has overflowed would otherwise turn the row into plausible zeros.
    float factor = isfinite(variance) ? 1 / sqrtf(variance + norm->eps) : NAN;
    for (int64_t i = 0; i < width; i += LANES) {
        vf value = (vf_load_first(in + i, width - i) - mean) * factor * vf_load_first(weight + i, width - i);
        if (bias)
            value += vf_load_first(bias + i, width - i);
        vf_store_first(out + i, value, width - i);
    }
}

struct norm_args {
    float *out;
    const float *in;
    const struct norm *norm;
};

static void norm_row(const void *context, int64_t row) {
    const struct norm_args *args = context;
    cpu_norm_row(args->out + row * args->norm->width, args->in + row * args->norm->width, args->norm);
}

void cpu_norm(struct backend *backend, float *out, const float *in, int64_t rows, const struct norm *norm) {
    for_each_row(backend, rows, norm->width, norm_row, &(struct norm_args){out, in, norm});
}

static void move_row(const void *context, int64_t row) {
    const struct move_args args = *(const struct move_args *)context;
    float *to = args.to + (args.to_index ? args.to_index[row] : row) * args.to_stride;
    const float *from = args.from + (args.from_index ? args.from_index[row] : row) * args.from_stride;
    float scale = args.scales ? args.scales[row] : 1;
    for (int64_t i = 0; i < args.width; i += LANES) {
        vf value = vf_load_first(from + i, args.width - i) * scale;
        if (args.add)
            value += vf_load_first(to + i, args.width - i);
        vf_store_first(to + i, value, args.width - i);
    }
}

void cpu_move(struct backend *backend, const struct move_args *args) {
    for_each_row(backend, args->rows, args->width, move_row, args);
}

struct normalizer_args {
    struct normalizer *out;
    const float *logits;
    int64_t width;
};

static void normalizer_row(const void *context, int64_t row) {
    enum {
        RUN = 64 * LANES
    }; // summed in float32; the runs are summed in double
    const struct normalizer_args *args = context;
    int64_t width = args->width;
    const float *logits = args->logits + row * width;
    vf largest = vf_splat(-INFINITY);
    for (int64_t i = 0; i < width; i += LANES)
        largest = vf_max(largest, vf_keep_first(vf_load_first(logits + i, width - i), width - i, -INFINITY));
    float max = vf_largest(largest);
    double total = 0;
    for (int64_t start = 0; start < width; start += RUN) {
        vf sum = {0};
        for (int64_t i = start; i < MIN(start + RUN, width); i += LANES)
            sum +=
                vf_keep_first(vf_exp2((vf_load_first(logits + i, width - i) - max) * LOG2_E), width - i, 0);
        total += vf_sum(sum);
    }
    args->out[row] = (struct normalizer){max, (float)log(total)};
}

void cpu_normalizers(struct backend *backend, struct normalizer *out, const float *logits, int64_t rows,
                     int64_t width) {
    for_each_row(backend, rows, width, normalizer_row, &(struct normalizer_args){out, logits, width});
}
