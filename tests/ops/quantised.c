// The CPU's quantised matrices. Each is read back through the product itself, and must be near its source.
// Both passes must then be far nearer to what was read back.
#include <math.h>
#include <string.h>

#include "ops/product.h"
#include "ops/training.h"

// On normal values. Rounding each 32 by their largest, as is usual, costs 0.0054, 0.022 and 0.086; short
// sums cost q8 some of its range.
static const struct format {
    const char *name;
    enum quant quant;
    double weight_error, input_error;
} formats[] = {{"q8", QUANT_Q8, 0.008, 0.01}, {"q6", QUANT_Q6, 0.025, 0.01}, {"q4", QUANT_Q4, 0.083, 0.014}};

// Returns [matrix_rows][inputs]. An input that is alone is rotated into equal values, which round alike.
static float *read_back(const struct subject *subject, const struct matrix *matrix) {
    int64_t rows = matrix_rows(&matrix->shape), inputs = matrix->shape.inputs;
    float *identity = memset(HOST_ARRAY(float, inputs *inputs), 0, inputs * inputs * sizeof(float));
    float *sums = device_floats(subject, (inputs + 1) * rows), *weights = HOST_ARRAY(float, rows *inputs);
    for (int pass = 0; pass < 2; pass++) { // the first gives the bias
        subject->backend->ops->training->linear_sums(
            subject->backend,
            &(struct linear_args){sums + pass * rows, identity, pass ? inputs : 1, .matrix = matrix});
        for (int64_t k = 0; k < inputs; k++)
            identity[k * inputs + k] = 1024;
    }
    for (int64_t i = 0; i < rows * inputs; i++)
        weights[i] = (sums[(1 + i % inputs) * rows + i / inputs] - sums[i / inputs]) / 1024;
    return weights;
}

static void check_backward(struct subject *subject, const struct product *product, double tolerance) {
    const struct matrix *matrix = &product->weights.matrix;
    int64_t rows = product->test->rows, inputs = matrix->shape.inputs, width = matrix_rows(&matrix->shape);
    const float *dsums = random_floats(rows * width, 1e-6f);
    double *exact = memset(HOST_ARRAY(double, rows *inputs), 0, rows * inputs * sizeof(double));
    for (int64_t i = 0; i < rows * width; i++)
        for (int64_t k = 0; k < inputs; k++)
            exact[i / width * inputs + k] +=
                (double)dsums[i] * product->weights.values[i % width * inputs + k];
    float *din[2] = {device_floats(subject, rows * inputs), device_floats(subject, rows * inputs)};
    for (int setting = 0; subject->use_setting(subject, SWEEP_PRODUCTS, setting); setting++)
        subject->backend->ops->training->linear_backward(subject->backend, din[setting], dsums, rows, matrix,
                                                         false);
    expect_close(subject, "din", din[0], exact, (struct comparison){rows, inputs, tolerance, false});
    expect_same(subject, din[1], din[0], rows, inputs, "din on other threads");
}

static void check_case(struct subject *subject, struct linear_case test, const struct format *format) {
    test.shape.quant = format->quant;
    begin_product_case(format->name, &test);
    int64_t rows = matrix_rows(&test.shape), inputs = test.shape.inputs,
            outputs = matrix_outputs(&test.shape);
    float *values = random_floats(rows * inputs, 1 / sqrtf((float)inputs));
    for (int64_t i = 0; i < rows * inputs; i++) // so that a scale that is taken for another's shows
        values[i] *= (float)(4 + i / inputs % 3 + i % inputs / 32 % 2) / 5;
    struct product product = product_make(subject, &test, values, NULL);
    double *exact = HOST_ARRAY(double, MAX(rows * inputs, test.rows * outputs));
    const float *whole = product_run(subject, &product, 0, test.rows, test.rows);
    for (int64_t i = 0; i < test.rows * outputs; i++)
        exact[i] = product_exact(&product, i / outputs, i % outputs);
    expect_close(
        subject, "the output", whole, exact,
        (struct comparison){test.rows, outputs, 2 * format->weight_error + format->input_error, false});
    for (int64_t slice = 1; slice <= 7; slice++)
        product_expect_same(subject, &product, whole, 0, MIN(test.rows, 2 * slice + 1), slice);
    product_expect_same_shards(subject, &product, MIN(test.rows, 5), 3);
    subject->use_setting(subject, SWEEP_PRODUCTS, 1);
    struct product again = product;
    again.weights = weights_slice(subject, &product.weights, 0, 1);
    product_expect_same(subject, &again, whole, 0, test.rows, test.rows);
    subject->use_setting(subject, SWEEP_PRODUCTS, 0);

    if (!test.has_outliers) {
        const float *weights = read_back(subject, &product.weights.matrix);
        for (int64_t i = 0; i < rows * inputs; i++)
            exact[i] = values[i];
        expect_close(subject, "the weights", weights, exact,
                     (struct comparison){1, rows * inputs, format->weight_error, false});
        product.weights.values = weights;
        for (int64_t i = 0; i < test.rows * outputs; i++)
            exact[i] = product_exact(&product, i / outputs, i % outputs);
        expect_close(
            subject, "the output of those weights", whole, exact,
            (struct comparison){test.rows, outputs, (1 + test.shape.gated) * format->input_error, false});
        check_backward(subject, &product, 5e-3);
    }
    release_all(subject);
}

// An input that equals a row gives the largest sum that there can be. Rows of signs that seldom change are
// what a rotation gathers into the fewest values, and all columns weigh alike.
static void check_largest_sums(const struct subject *subject, const struct format *format) {
    enum {
        INPUTS = 64,
        ROWS = 96
    };
    struct linear_case test = {{INPUTS, 1, {ROWS}, .quant = format->quant}, .rows = ROWS};
    begin_case("%s on inputs that equal the weights", format->name);
    float *values = HOST_ARRAY(float, ROWS *INPUTS), *signs = HOST_ARRAY(float, INPUTS);
    for (int k = 0; k < INPUTS; k++)
        values[k] = 1;
    struct linear_case ones = {{INPUTS, 1, {1}, .quant = format->quant}, .rows = 1};
    // The packed form starts with what each input is multiplied by.
    memcpy(signs, weights_make(subject, &ones, values, 1).matrix.packed, INPUTS * sizeof *signs);
    for (int i = 0; i < ROWS * INPUTS; i++) {
        int row = i / INPUTS, flips = __builtin_parity(row & i % 32) + (random_below(64) < row / 32 * 12);
        values[i] = copysignf(1, signs[i % INPUTS]) * (flips % 2 ? -1.0f : 1.0f);
    }
    struct product product = product_make(subject, &test, values, values);
    const float *out = product_run(subject, &product, 0, ROWS, ROWS);
    double worst = 0;
    for (int i = 0; i < ROWS * ROWS; i++)
        worst = fmax(worst, fabs(out[i] - product_exact(&product, i / ROWS, i % ROWS)) / INPUTS);
    expect(subject, worst < 2 * format->weight_error, "a sum is off by %g of the largest", worst);
    release_all(subject);
}

static void check_extremes(const struct subject *subject, const struct format *format) {
    enum {
        INPUTS = 320
    };
    const float fills[] = {0, 0x1p-140f, 0x1p30f, INFINITY, NAN};
    struct linear_case test = {{INPUTS, 1, {3}, .quant = format->quant}, .rows = COUNT_OF(fills)};
    begin_case("%s on extreme values", format->name);
    float *values = HOST_ARRAY(float, 3 * INPUTS), *in = HOST_ARRAY(float, test.rows *INPUTS);
    for (int k = 0; k < INPUTS; k++) {
        values[k] = -1;
        values[INPUTS + k] = values[2 * INPUTS + k] = 0;
        for (int row = 0; row < test.rows; row++)
            in[row * INPUTS + k] = isfinite(fills[row]) || k == 70 ? fills[row] : 1;
    }
    for (int has_nan = 0; has_nan < 2; has_nan++) {
        values[2 * INPUTS + 9] = has_nan ? NAN : 0;
        struct product product = product_make(subject, &test, values, in);
        const float (*out)[3] = (const float (*)[3])product_run(subject, &product, 0, test.rows, test.rows);
        if (has_nan) {
            expect(subject, isnan(out[2][2]), "a NaN weight is lost");
            continue;
        }
        expect(subject, out[0][0] == 0 && fabsf(out[1][0]) < 1e-30f, "zeros and denormals give %g and %g",
               out[0][0], out[1][0]);
        expect(subject,
               fabsf(out[2][0] / (-fills[2] * INPUTS) - 1) < format->weight_error && fabsf(out[2][1]) < 1e-9f,
               "large inputs give %g, and %g with weights of zero", out[2][0], out[2][1]);
        expect(subject, !isfinite(out[3][0]) && isnan(out[4][0]), "infinity and NaN give %g and %g",
               out[3][0], out[4][0]);
    }
    release_all(subject);
}

void check_quantised(struct subject *subject) {
    static const struct linear_case cases[] = {
        {{580, 3, {9, 5, 7}, .gated = false}, 9, .has_bias = true, .add = true, .dtype = DTYPE_F16},
        {{160, 2, {43, 43}, .gated = true}, 15, ACTIVATION_SILU, .has_changes = true, .dtype = DTYPE_BF16},
        {{32, 1, {530}, .gated = false}, .rows = 3},
        {{64, 1, {20}, .gated = false}, 270, ACTIVATION_GELU_TANH, .has_bias = true},
        {{1176, 1, {48}, .gated = false}, 6, .has_outliers = true},
    };
    for (size_t i = 0; !is_device(subject) && !subject->is_float32 && i < COUNT_OF(formats); i++) {
        for (size_t j = 0; j < COUNT_OF(cases); j++)
            check_case(subject, cases[j], &formats[i]);
        check_largest_sums(subject, &formats[i]);
        check_extremes(subject, &formats[i]);
    }
}
