#include <math.h>
#include <string.h>

#include "ops/harness.h"

struct linear_case {
    struct matrix_shape shape;
    int64_t rows;
    enum activation activation;
    bool has_bias, add, is_transposed, has_outliers, has_changes;
};

static const struct linear_case cases[] = {
    {{1, 1, {40}, false}, .rows = 2},
    {{37, 1, {5}, false}, 13, .has_bias = true},
    {{96, 3, {72, 23, 24}, false}, 8, .has_bias = true, .add = true},
    {{600, 1, {150}, false}, 7, ACTIVATION_GELU_TANH, .has_bias = true},
    {{64, 1, {70}, false}, 20, ACTIVATION_GELU_ERF, .is_transposed = true},
    {{40, 1, {170}, false}, 800, ACTIVATION_QUICK_GELU, .add = true},
    {{1176, 2, {43, 43}, true}, 15, ACTIVATION_SILU, .has_bias = true, .is_transposed = true},
    {{50, 2, {21, 21}, true}, 9, ACTIVATION_SILU, .has_bias = true, .has_changes = true},
    {{3420, 1, {48}, false}, 14, .has_outliers = true},
};

static double activate(double x, enum activation activation) {
    switch (activation) {
    case ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case ACTIVATION_QUICK_GELU:
        return x / (1 + exp(-1.702 * x));
    case ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU_ERF:
        return x / 2 * (1 + erf(x / sqrt(2)));
    default:
        return x;
    }
}

static struct matrix pack(struct backend *backend, struct matrix_shape shape, struct view all,
                          const float *bias) {
    struct matrix matrix = {shape, guarded(backend->ops->matrix_bytes(&shape))};
    struct view weights[MATRIX_MAX_PARTS], biases[MATRIX_MAX_PARTS];
    for (int64_t part = 0, first = 0; part < shape.parts; first += shape.part_rows[part++]) {
        weights[part] = all;
        weights[part].data = (const float *)all.data + first * all.row_stride;
        biases[part] = (struct view){bias ? bias + first : NULL, DTYPE_F32, 0, 1};
    }
    backend->ops->pack(backend, &matrix, weights, biases);
    return matrix;
}

static double exact_output(struct view weights, const float *bias, const float *in, int64_t inputs,
                           struct row_change change, int64_t row) {
    double sum = change.addend ? change.addend[row] : 0;
    for (int64_t k = 0; k < inputs; k++)
        sum += (double)in[k] *
               ((const float *)weights.data)[row * weights.row_stride + k * weights.column_stride];
    return sum * (change.gains ? change.gains[row] : 1) + (bias ? bias[row] : 0);
}

// `slice` rows at a time.
static float *multiply(struct backend *backend, const struct linear_case *test, const struct matrix *matrix,
                       const float *in, const float *before, const struct row_change *changes,
                       int64_t slice) {
    int64_t outputs = matrix_outputs(&test->shape);
    float *out = guarded_floats(test->rows * outputs);
    if (test->add)
        memcpy(out, before, test->rows * outputs * sizeof *out);
    for (int64_t row = 0; row < test->rows; row += slice)
        backend->ops->linear(backend,
                             &(struct linear_args){out + row * outputs, in + row * test->shape.inputs,
                                                   MIN(slice, test->rows - row), matrix, test->activation,
                                                   test->add, changes ? changes + row : NULL});
    return out;
}

static void check_case(const struct subject *subject, const struct linear_case *test) {
    int64_t inputs = test->shape.inputs, outputs = matrix_outputs(&test->shape), count = test->rows * outputs;
    int64_t weight_rows = test->shape.gated ? 2 * outputs : outputs;
    float *values = random_floats(weight_rows * inputs, 1 / sqrtf((float)inputs));
    float *in = random_floats(test->rows * inputs, 1), *before = random_floats(count, 1);
    float *bias = test->has_bias ? random_floats(weight_rows, 1) : NULL;
    // Inputs far past float16's range, which the weights undo.
    for (int64_t k = 3; test->has_outliers && k < inputs; k += 200) {
        for (int64_t row = 0; row < weight_rows; row++)
            values[row * inputs + k] /= 1e5f;
        for (int64_t row = 0; row < test->rows; row++)
            in[row * inputs + k] *= 1e5f;
    }
    struct view weights = {values, DTYPE_F32, test->is_transposed ? 1 : inputs,
                           test->is_transposed ? weight_rows : 1};

    struct row_change *changes = guarded(test->rows * (int64_t)sizeof *changes);
    for (int64_t row = 0; row < test->rows; row++)
        changes[row] =
            (struct row_change){test->has_changes && row & 1 ? random_floats(weight_rows, 1) : NULL,
                                test->has_changes && row & 2 ? random_floats(weight_rows, 1) : NULL};

    double *exact = guarded(count * (int64_t)sizeof *exact);
    for (int64_t i = 0; i < count; i++) {
        const float *row = in + i / outputs * inputs;
        exact[i] = activate(exact_output(weights, bias, row, inputs, changes[i / outputs], i % outputs),
                            test->activation);
        if (test->shape.gated)
            exact[i] *= exact_output(weights, bias, row, inputs, changes[i / outputs], outputs + i % outputs);
        exact[i] += test->add ? before[i] : 0;
    }

    // Rounding the input alone to bfloat16 would give 1.7e-3.
    struct matrix matrix = pack(subject->backend, test->shape, weights, bias);
    float *out = multiply(subject->backend, test, &matrix, in, before, changes, test->rows);
    double error = relative_error(out, exact, count);
    expect(subject, error < (subject->is_float32 ? 6e-7 : 8e-4), "linear of %lld inputs is off by %g",
           (long long)inputs, error);

    matrix = pack(subject->other, test->shape, weights, bias);
    for (int64_t slice = 1; slice <= 7; slice++)
        expect(subject,
               same_bits(out, multiply(subject->other, test, &matrix, in, before, changes, slice), count),
               "linear of %lld inputs gives other bits %lld rows at a time", (long long)inputs,
               (long long)slice);
    release_all(subject);
}

// Equal weights and equal inputs give the largest integer sum that there can be.
static void check_extremes(const struct subject *subject) {
    enum {
        INPUTS = 2048
    };
    struct linear_case test = {{INPUTS, 1, {1}, false}, .rows = 5};
    float *values = guarded_floats(INPUTS), *in = guarded_floats(test.rows * INPUTS);
    for (int k = 0; k < INPUTS; k++) {
        values[k] = -1;
        in[k] = 1e9f;
        in[INPUTS + k] = 0;
        in[2 * INPUTS + k] = k == 700 ? -3 : 0;
        in[3 * INPUTS + k] = k == 700 ? NAN : 1;
        in[4 * INPUTS + k] = k == 700 ? INFINITY : 1;
    }
    struct view weights = {values, DTYPE_F32, INPUTS, 1};
    struct matrix matrix = pack(subject->backend, test.shape, weights, NULL);
    float *out = multiply(subject->backend, &test, &matrix, in, NULL, NULL, test.rows);
    expect(subject, fabsf(out[0] / (-1e9f * INPUTS) - 1) < 1e-3f, "the largest sum is %g", out[0]);
    expect(subject, out[1] == 0, "a row of zeros gives %g", out[1]);
    expect(subject, fabsf(out[2] - 3) < 1e-5f, "a lone input gives %g", out[2]);
    expect(subject, isnan(out[3]) && !isfinite(out[4]), "NaN and infinity give %g and %g", out[3], out[4]);

    values[9] = NAN;
    matrix = pack(subject->backend, test.shape, weights, NULL);
    expect(subject, isnan(multiply(subject->backend, &test, &matrix, in, NULL, NULL, 1)[0]),
           "a NaN weight is lost");
    release_all(subject);
}

// More rows of this width than the back end encodes at once.
static void check_widest(const struct subject *subject) {
    struct linear_case test = {{OPS_MAX_INPUTS, 1, {1}, false}, .rows = subject->is_float32 ? 33 : 65};
    float *values = random_floats(OPS_MAX_INPUTS, 1), *in = guarded_floats(test.rows * OPS_MAX_INPUTS);
    for (int64_t row = 0; row < test.rows; row++)
        memcpy(in + row * OPS_MAX_INPUTS, values, OPS_MAX_INPUTS * sizeof *in);
    struct view weights = {values, DTYPE_F32, OPS_MAX_INPUTS, 1};
    struct matrix matrix = pack(subject->backend, test.shape, weights, NULL);
    float *out = multiply(subject->backend, &test, &matrix, in, NULL, NULL, test.rows);
    double exact = exact_output(weights, NULL, in, OPS_MAX_INPUTS, (struct row_change){0}, 0);
    expect(subject, relative_error(out, &exact, 1) < 1e-4 && same_bits(out, out + 1, test.rows - 1),
           "the widest product gives %g for %g", out[test.rows - 1], exact);
    release_all(subject);
}

void check_linear(const struct subject *subject) {
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_case(subject, &cases[i]);
    check_extremes(subject);
    check_widest(subject);
}
