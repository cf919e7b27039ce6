// linear_sums, linear_backward, outer and repack.
#include <math.h>
#include <string.h>

#include "ops/product.h"
#include "ops/results.h"

// Rounding one operand to bfloat16 costs 1.7e-3, and both 2.4e-3.
static double backward_tolerance(const struct subject *subject) {
    return subject->is_float32 ? 2e-6 : is_device(subject) ? 3e-3 : 8e-4;
}

static void run_sums(struct backend *backend, const void *context, float *const results[MAX_RESULTS]) {
    const struct product *product = context;
    const struct linear_case *test = product->test;
    for (int64_t row = 0; test->adds_to_own && row < test->rows; row++)
        product->device_changes[row].addend = results[0] + row * matrix_rows(&test->shape);
    backend->ops->training->linear_sums(
        backend, &(struct linear_args){results[0], product->device_in, test->rows, &product->weights.matrix,
                                       test->activation, .changes = product->device_changes,
                                       .narrow_in = test->narrow_in, .narrow_out = test->narrow_out});
}

static void check_sums(struct subject *subject, const struct linear_case *test) {
    begin_product_case("linear_sums", test);
    struct product product = product_make(subject, test, NULL, NULL);
    int64_t width = matrix_rows(&test->shape);
    double *exact = HOST_ARRAY(double, test->rows *width);
    for (int64_t i = 0; i < test->rows * width; i++)
        exact[i] = product_exact_sum(&product, i / width, i % width);
    struct comparison comparison = {test->rows, width, product_tolerance(subject, test->shape.inputs), false};
    expect_results(subject, run_sums, &product,
                   (struct result[MAX_RESULTS]){{"the sums", exact, comparison, .before = product.before}});
    release_all(subject);
}

struct backward_call {
    const struct linear_case *test;
    const struct matrix *matrix;
    const float *dsums;
};

static void run_backward(struct backend *backend, const void *context, float *const results[MAX_RESULTS]) {
    const struct backward_call *call = context;
    backend->ops->training->linear_backward(backend, results[0], call->dsums, call->test->rows, call->matrix,
                                            call->test->add);
}

// Rows of the matrix differ in size, so a scale that is taken for another's shows.
static void check_backward(struct subject *subject, const struct linear_case *test, float deviation) {
    begin_product_case("linear_backward", test);
    int64_t rows = test->rows, inputs = test->shape.inputs, width = matrix_rows(&test->shape);
    float *values = random_floats(width * inputs, 1 / sqrtf((float)width));
    for (int64_t i = 0; i < width * inputs; i++)
        values[i] *= (float)(1 + i / inputs % 5) / 3;
    struct weights weights = weights_make(subject, test, values, 1);
    const float *dsums = random_floats(rows * width, deviation);
    const float *before = test->add ? random_floats(rows * inputs, deviation) : NULL;
    double *exact = doubles_from(before, rows * inputs);
    for (int64_t i = 0; i < rows * width; i++) {
        const float *weight = weights.values + i % width * inputs;
        for (double *sum = exact + i / width * inputs, *end = sum + inputs; sum < end; sum++)
            *sum += (double)dsums[i] * *weight++;
    }
    struct backward_call call = {test, &weights.matrix, floats_to_device(subject, dsums, rows * width)};
    expect_results(subject, run_backward, &call,
                   (struct result[MAX_RESULTS]){
                       {"din", exact, {rows, inputs, backward_tolerance(subject), false}, .before = before}});
    release_all(subject);
}

// Equal gradients on equal weights give the largest integer sum that there can be.
static void check_largest_sum(struct subject *subject) {
    enum {
        INPUTS = 8,
        WIDTH = 512
    };
    const struct linear_case test = {{INPUTS, 1, {WIDTH}, .gated = false}, .rows = 1};
    begin_product_case("the largest linear_backward", &test);
    float *ones = HOST_ARRAY(float, WIDTH *INPUTS);
    double exact[INPUTS];
    for (int i = 0; i < WIDTH * INPUTS; i++) {
        ones[i] = 1;
        exact[i % INPUTS] = WIDTH;
    }
    struct weights weights = weights_make(subject, &test, ones, 1);
    struct backward_call call = {&test, &weights.matrix, floats_to_device(subject, ones, WIDTH)};
    expect_results(subject, run_backward, &call,
                   (struct result[MAX_RESULTS]){{"din", exact, .comparison = {1, INPUTS, 1e-3, false}}});
    release_all(subject);
}

struct outer_case {
    int64_t rows, widths[2];
    bool is_narrow[2];
    int64_t skipped; // each side is the last columns of rows that are so much wider
    float deviation; // of the left side
    bool has_sink;   // a row that is huge on the right and tiny on the left, as a first token's can be
};

static void run_outer(struct backend *backend, const void *context, float *const results[MAX_RESULTS]) {
    struct outer_args args = *(const struct outer_args *)context;
    args.out = results[0];
    backend->ops->training->outer(backend, &args);
}

static void check_outer(struct subject *subject, struct outer_case test) {
    int64_t height = test.widths[0], width = test.widths[1];
    begin_case("outer of %lld rows, %lld x %lld", (long long)test.rows, (long long)height, (long long)width);
    const float *sides[2];
    struct view views[2];
    for (int side = 0; side < 2; side++) {
        int64_t stride = test.widths[side] + test.skipped;
        float *values = random_floats(test.rows * stride, side ? 1 : test.deviation);
        for (int64_t i = 0; test.has_sink && i < stride; i++)
            values[i] *= side ? 1e5f : 1e-5f;
        if (test.is_narrow[side])
            round_all_narrow(subject, values, test.rows * stride);
        views[side] = view_of_rows(subject->backend->ops,
                                   rows_to_device(subject, values, test.rows, stride, test.is_narrow[side]),
                                   stride, test.is_narrow[side]);
        views[side].data = (const char *)views[side].data + test.skipped * dtype_bytes(views[side].dtype);
        sides[side] = values + test.skipped;
    }
    struct outer_args args = {NULL, views[0], views[1], test.rows, height, width, -0.75f};
    const float *before = random_floats(height * width, test.deviation);
    double *exact = doubles_from(before, height * width);
    for (int64_t row = 0; row < test.rows; row++) {
        const float *left = sides[0] + row * (height + test.skipped),
                    *right = sides[1] + row * (width + test.skipped);
        for (int64_t i = 0; i < height; i++)
            for (int64_t j = 0; j < width; j++)
                exact[i * width + j] += (double)args.scale * left[i] * right[j];
    }
    expect_results(
        subject, run_outer, &args,
        (struct result[MAX_RESULTS]){
            {"out", exact, {height, width, backward_tolerance(subject), false}, .before = before}});
    release_all(subject);
}

// A step is skipped when its gradient is not finite, so no encoding may hide that.
static void check_nan(const struct subject *subject, float poison) {
    enum {
        ROWS = 3,
        WIDTH = 40,
        COUNT = ROWS * WIDTH,
    };
    begin_case("gradients of %g", poison);
    struct backend *backend = subject->backend;
    const struct training_ops *ops = backend->ops->training;
    struct weights weights =
        weights_make(subject, &(struct linear_case){.shape = {WIDTH, 1, {WIDTH}, .gated = false}}, NULL, 1);
    float *host = random_floats(COUNT, 1), *din = device_floats(subject, COUNT);
    struct view clean = view_of_rows(backend->ops, floats_to_device(subject, host, COUNT), WIDTH, false);
    host[0] = poison;
    const float *dsums = floats_to_device(subject, host, COUNT);
    ops->linear_backward(backend, din, dsums, ROWS, &weights.matrix, false);
    host = rows_to_host(subject, din, ROWS, WIDTH, false);
    expect(subject, !isfinite(host[1]) && isfinite(host[WIDTH]),
           "linear_backward gives %g, and %g a row later", host[1], host[WIDTH]);
    float *out = floats_to_device(subject, random_floats(WIDTH * WIDTH, 1), WIDTH * WIDTH);
    ops->outer(backend, &(struct outer_args){out, view_of_rows(backend->ops, dsums, WIDTH, false), clean,
                                             ROWS, WIDTH, WIDTH, 1});
    expect(subject, !isfinite(*rows_to_host(subject, out, 1, 1, false)), "outer loses it");
    release_all(subject);
}

// The parts of a matrix and of its bias, which may be NULL.
struct sources {
    struct view weights[MATRIX_MAX_PARTS], biases[MATRIX_MAX_PARTS];
};

static struct sources split(const struct matrix_shape *shape, const void *values, const void *bias,
                            enum dtype dtype) {
    struct sources sources;
    for (int64_t part = 0, at = 0; part < shape->parts; at += shape->part_rows[part++] * dtype_bytes(dtype)) {
        sources.weights[part] =
            (struct view){(const char *)values + at * shape->inputs, dtype, shape->inputs, 1};
        sources.biases[part] = (struct view){bias ? (const char *)bias + at : NULL, dtype, 0, 1};
    }
    return sources;
}

static void check_repack(struct subject *subject, const struct linear_case *test) {
    begin_product_case("repack", test);
    int64_t width = matrix_rows(&test->shape), count = width * test->shape.inputs;
    float *values = random_floats(count, 0.05f), *bias = test->has_bias ? random_floats(width, 1) : NULL;
    float *master = test->is_streamed ? memcpy(pinned_bytes(subject, count * 4), values, count * 4)
                                      : floats_to_device(subject, values, count);
    struct sources masters = split(&test->shape, master, floats_to_device(subject, bias, width), DTYPE_F32);
    struct sources rounded = split(&test->shape, encode_as(test->dtype, values, count, 0),
                                   bias ? encode_as(test->dtype, bias, width, 0) : NULL, test->dtype);
    struct product product = product_make(subject, test, NULL, NULL);
    subject->backend->ops->pack(subject->backend, &product.weights.matrix, rounded.weights, rounded.biases);
    const float *wanted = product_run(subject, &product, 0, test->rows, test->rows);
    for (int setting = 0; subject->use_setting(subject, SWEEP_ROWS, setting); setting++) {
        product.weights = weights_make(subject, test, NULL, 1);
        subject->backend->ops->training->repack(subject->backend, &product.weights.matrix, masters.weights,
                                                masters.biases, test->dtype);
        product_expect_same(subject, &product, wanted, 0, test->rows, test->rows);
    }
    release_all(subject);
}

void check_backward_products(struct subject *subject) {
    static const struct linear_case cases[] = {
        {{77, 3, {19, 7, 11}, .gated = false}, 9, .has_bias = true, .has_changes = true, .dtype = DTYPE_F16},
        {{64, 2, {43, 43}, .gated = true},
         21,
         ACTIVATION_SILU,
         true,
         true,
         true,
         true,
         true,
         .dtype = DTYPE_BF16},
        {{40, 2, {24, 24}, .gated = true}, 5, ACTIVATION_SILU, .is_streamed = true, .dtype = DTYPE_BF16},
        {{130, 1, {50}, .gated = false}, 3, ACTIVATION_GELU_TANH, .is_streamed = true, .has_outliers = true},
        // A rank's slices of queries, keys and values.
        {{40, 3, {16, 0, 0}, .gated = false}, 4, .has_bias = true, .dtype = DTYPE_BF16},
        {{40, 3, {0, 7, 25}, .gated = false}, 4, .has_bias = true, .dtype = DTYPE_BF16},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct linear_case test = cases[i];
        check_backward(subject, &test, 1);
        test.add = false;
        check_sums(subject, &test);
        check_repack(subject, &test);
    }
    check_sums(subject, &(struct linear_case){{33, 1, {20}, .gated = false}, 7, .adds_to_own = true});
    check_backward(subject, &(struct linear_case){{1100, 1, {16}, .gated = false}, 13, .add = true}, 1e-8f);
    check_backward(subject, &(struct linear_case){{16, 1, {1100}, .gated = false}, .rows = 13}, 1e-22f);
    check_backward(subject, &(struct linear_case){{530, 2, {270, 270}, .gated = true}, .rows = 2}, 1);
    check_backward(subject, &(struct linear_case){{24, 1, {35}, .gated = false}, .rows = 530}, 1e6f);
    check_largest_sum(subject);
    if (is_device(subject)) { // whole tiles of 128, with the gate's end inside a step
        check_backward(subject, &(struct linear_case){{136, 2, {140, 140}, .gated = true}, .rows = 130}, 1);
        check_outer(subject, (struct outer_case){200, {136, 136}, {false, true}, .deviation = 1});
    }

    static const struct outer_case outers[] = {
        {1, {1, 30}, .deviation = 1},
        {37, {19, 45}, {true, false}, 3, .deviation = 1},
        {70, {16, 300}, {false, true}, 16, .deviation = 1e-22f},
        {33, {300, 16}, {true, true}, .deviation = 1, .has_sink = true},
        {1100, {9, 21}, {false, true}, .deviation = 1e6f},
        {6, {136, 264}, {false, true}, .deviation = 1},
        {3, {6200, 2}, .deviation = 1},
        {3, {2, 6200}, .deviation = 1},
    };
    for (size_t i = 0; i < COUNT_OF(outers); i++)
        check_outer(subject, outers[i]);
    check_nan(subject, NAN);
    check_nan(subject, INFINITY);
}

void check_true_backward_products(struct subject *subject) {
    check_backward(subject, &(struct linear_case){{2048, 2, {384, 384}, .gated = true}, .rows = 300}, 1e-4f);
    check_backward(subject, &(struct linear_case){{64, 1, {151936}, .gated = false}, 9, .add = true}, 1e-4f);
    check_outer(subject, (struct outer_case){700, {6144, 16}, {false, true}, .deviation = 1e-4f});
    check_outer(subject, (struct outer_case){4096, {16, 1152}, {false, true}, .deviation = 1e-4f});
    check_outer(subject, (struct outer_case){600, {512, 2048}, {false, true}, .deviation = 1e-4f});
    check_outer(subject, (struct outer_case){2, {6200, 6152}, {false, true}, .deviation = 1e-4f});
}
