// The CUDA back end's quantised matrices. Each must be near its source, and give the bits of a plain matrix
// that holds its weights.
#include <math.h>
#include <string.h>

#include "ops/cuda/controls.h"
#include "ops/product.h"
#include "ops/training.h"

// Every product with the identity is exact.
static float *read_back(const struct subject *subject, const struct matrix *matrix) {
    int64_t rows = matrix_rows(&matrix->shape), inputs = matrix->shape.inputs;
    float *identity = HOST_ARRAY(float, rows *rows), *weights = device_floats(subject, rows * inputs);
    for (int64_t i = 0; i < rows * rows; i++)
        identity[i] = i / rows == i % rows;
    subject->backend->ops->training->linear_backward(
        subject->backend, weights, floats_to_device(subject, identity, rows * rows), rows, matrix, false);
    return rows_to_host(subject, weights, rows, inputs, false);
}

// The squared error of the usual rounding: the largest of each 32 values takes the outermost code.
static double usual_error(const float *line, int64_t count, enum quant quant) {
    double error = 0;
    for (int64_t first = 0; first < count; first += 32) {
        int64_t end = MIN(first + 32, count);
        double largest = 0;
        for (int64_t i = first; i < end; i++)
            largest = fabsf(line[i]) > fabs(largest) ? line[i] : largest;
        double step = largest / (quant == QUANT_Q4 ? -8 : 127);
        for (int64_t i = first; i < end; i++)
            error += pow(fmin(round(line[i] / step), quant == QUANT_Q4 ? 7 : 127) * step - line[i], 2);
    }
    return error;
}

static void check_error(const struct subject *subject, const struct matrix_shape *shape, const float *source,
                        const float *weights) {
    double error = 0, usual = 0;
    for (int64_t i = 0; i < matrix_rows(shape) * shape->inputs; i++) {
        error += pow((double)weights[i] - source[i], 2);
        usual += i % shape->inputs ? 0 : usual_error(source + i, shape->inputs, shape->quant);
    }
    expect(subject, error < usual, "the squared error is %.3g of the usual rounding's", error / usual);
}

// With the same input, bias and changes every time.
static struct product make_product(const struct subject *subject, const struct linear_case *test,
                                   const float *values) {
    size_t bytes = matrix_rows(&test->shape) * test->shape.inputs * sizeof *values;
    seed_random("codes");
    return product_make(subject, test, memcpy(host_bytes((int64_t)bytes), values, bytes), NULL);
}

static void check_case(struct subject *subject, struct linear_case test, enum quant quant) {
    struct linear_case plain_test = test;
    plain_test.layout = SOURCE_PLAIN;
    test.shape.quant = quant;
    begin_product_case(quant_name(quant), &test);
    int64_t rows = matrix_rows(&test.shape), inputs = test.shape.inputs;
    float *source = round_all_narrow(subject, random_floats(rows * inputs, 0.1f), rows * inputs);
    struct product product = make_product(subject, &test, source);
    const float *weights = read_back(subject, &product.weights.matrix);
    if (test.layout == SOURCE_PLAIN)
        check_error(subject, &test.shape, source, weights);

    struct product plain = make_product(subject, &plain_test, weights);
    const float *wanted = product_run(subject, &plain, 0, test.rows, test.rows);
    product_expect_same(subject, &product, wanted, 0, test.rows, test.rows);
    product_expect_same(subject, &product, wanted, 1, 2, 1);
    product_expect_same_shards(subject, &product, MIN(test.rows, 20), 3);
    for (int tile = 1; tile <= cuda_code_tiles() + 1; tile++) { // the last one expands
        cuda_tune(subject->backend, (struct cuda_tuning){.product_tile = tile, .expanded_rows = 48});
        product_expect_same(subject, &product, wanted, 0, MIN(test.rows, 40), test.rows);
    }
    expect_same(subject, read_back(subject, &product.weights.matrix), weights, rows, inputs,
                "the backward pass in pieces");
    cuda_tune(subject->backend, (struct cuda_tuning){});
    release_all(subject);
}

// Rows of zeros, of values too small and very large, and with a value that is not finite.
static void check_extremes(const struct subject *subject, enum quant quant) {
    enum {
        INPUTS = 32
    };
    const float fills[] = {0, 0x1p-140f, -0x1p100f, INFINITY, NAN};
    struct linear_case test = {{INPUTS, 1, {COUNT_OF(fills)}, .quant = quant}, .rows = 1};
    begin_product_case("extreme codes", &test);
    float *values = HOST_ARRAY(float, COUNT_OF(fills) * INPUTS), *in = HOST_ARRAY(float, INPUTS);
    for (size_t i = 0; i < COUNT_OF(fills) * INPUTS; i++) {
        values[i] = isfinite(fills[i / INPUTS]) || i % INPUTS == 9 ? fills[i / INPUTS] : 0;
        in[i % INPUTS] = 1;
    }
    struct product product = product_make(subject, &test, values, in);
    const float *out = product_run(subject, &product, 0, 1, 1);
    expect(subject, out[0] == 0 && out[1] == 0, "zeros and denormals give %g and %g", out[0], out[1]);
    expect(subject, fabsf(out[2] / (fills[2] * INPUTS) - 1) < 0x1p-7f, "large values give %g", out[2]);
    expect(subject, isnan(out[3]) && isnan(out[4]), "infinity and NaN give %g and %g", out[3], out[4]);
    release_all(subject);
}

void check_cuda_codes(struct subject *subject) {
    static const struct linear_case cases[] = {
        {{1100, 3, {40, 13, 24}, .gated = false}, 9, .has_bias = true, .add = true, .has_changes = true},
        {{150, 2, {75, 75}, .gated = true}, 20, ACTIVATION_SILU, .has_bias = true, .has_changes = true},
        {{64, 2, {72, 72}, .gated = true},
         130,
         ACTIVATION_SILU,
         .narrow_in = true,
         .narrow_out = true,
         .dtype = DTYPE_BF16,
         .layout = SOURCE_TRANSPOSED},
        {{200, 1, {72}, .gated = false}, 3, .has_bias = true, .narrow_in = true, .is_streamed = true},
    };
    for (enum quant quant = QUANT_Q8; is_bfloat16(subject) && quant <= QUANT_Q4; quant++) {
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            check_case(subject, cases[i], quant);
        check_extremes(subject, quant);
    }
}
