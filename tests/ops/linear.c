#include <math.h>
#include <string.h>

#include "ops/product.h"

#define NARROW .narrow_in = true, .narrow_out = true

static const struct linear_case cases[] = {
    {{1, 1, {40}, .gated = false}, .rows = 2},
    {{37, 1, {5}, .gated = false}, 13, .has_bias = true, .is_unaligned = true},
    {{96, 3, {72, 23, 24}, .gated = false}, 8, .has_bias = true, .add = true},
    {{600, 1, {150}, .gated = false}, 7, ACTIVATION_GELU_TANH, .has_bias = true, .dtype = DTYPE_F16},
    {{64, 1, {70}, .gated = false}, 20, ACTIVATION_GELU_ERF, .layout = SOURCE_TRANSPOSED},
    {{40, 1, {170}, .gated = false}, 800, ACTIVATION_QUICK_GELU, .add = true},
    {{1176, 2, {43, 43}, .gated = true}, 15, ACTIVATION_SILU, .has_bias = true, .layout = SOURCE_TRANSPOSED},
    {{50, 2, {21, 21}, .gated = true}, 9, ACTIVATION_SILU, .has_bias = true, .has_changes = true},
    {{3420, 1, {48}, .gated = false}, 14, .has_outliers = true, .narrow_in = true},

    // As a model runs them, over more than one tile each way.
    {{128, 3, {192, 64, 64}, .gated = false}, 140, NARROW, .dtype = DTYPE_BF16},
    {{192, 2, {136, 136}, .gated = true},
     70,
     ACTIVATION_SILU,
     NARROW,
     .dtype = DTYPE_BF16,
     .layout = SOURCE_TRANSPOSED},
    {{4304, 1, {16}, .gated = false},
     10,
     .has_bias = true,
     .add = true,
     .narrow_in = true,
     .dtype = DTYPE_BF16},
    {{72, 1, {264}, .gated = false},
     35,
     ACTIVATION_GELU_TANH,
     .has_bias = true,
     NARROW,
     .layout = SOURCE_OVERLAPPING},
    {{88, 1, {136}, .gated = false}, 66, ACTIVATION_GELU_ERF, .has_bias = true, NARROW},
    {{136, 1, {72}, .gated = false}, 66, .has_bias = true, .narrow_in = true},

    // Large enough for Strassen's algorithm, with odd rows, odd panels and a short segment.
    {{540, 1, {140}, .gated = false}, 49, ACTIVATION_GELU_TANH, .has_bias = true, .add = true},
    {{700, 2, {75, 75}, .gated = true}, 50, ACTIVATION_SILU, .has_outliers = true},

    // Plain and round enough for cuBLASLt to be tried.
    {{256, 1, {512}, .gated = false}, 64, NARROW}, // and on two ranks too
    {{256, 1, {256}, .gated = false}, 80, .add = true, .narrow_in = true},

    // On ranks: rows of an odd length around slices that Hopper's tiles could write, and gated changes there.
    {{64, 1, {67}, .gated = false}, 40, .has_bias = true, NARROW},
    {{64, 2, {48, 48}, .gated = true}, 40, ACTIVATION_SILU, NARROW, .has_changes = true},

    // Narrow rows that start at odd places.
    {{33, 2, {19, 19}, .gated = true},
     18,
     ACTIVATION_SILU,
     .has_bias = true,
     NARROW,
     .dtype = DTYPE_BF16,
     .is_unaligned = true},
    {{70, 1, {45}, .gated = false},
     11,
     ACTIVATION_QUICK_GELU,
     .narrow_out = true,
     .dtype = DTYPE_F16,
     .layout = SOURCE_TRANSPOSED,
     .is_unaligned = true},

    // An adapter of rank 3: down, up, into its base product, and onto the embedding.
    {{136, 1, {3}, .gated = false}, 12, .narrow_in = true},
    {{3, 1, {130}, .gated = false}, .rows = 12},
    {{64, 3, {64, 32, 32}, .gated = false}, 70, .has_bias = true, NARROW, .has_changes = true},
    {{64, 1, {41}, .gated = false}, 12, .add = true, .narrow_in = true, .has_changes = true},
    {{3, 1, {67}, .gated = false}, 12, .adds_to_own = true},

    {{200, 1, {90}, .gated = false},
     12,
     .has_bias = true,
     .add = true,
     .narrow_in = true,
     .is_streamed = true},
    {{64, 2, {72, 72}, .gated = true}, 20, ACTIVATION_SILU, NARROW, .is_streamed = true, .dtype = DTYPE_BF16},
};

// The CPU's tile has 6 rows. A device takes another kernel as the rows grow, and a call costs much more.
static void check_slices(struct subject *subject, const struct product *product, const float *whole) {
    const int64_t device_slices[] = {1, 8, 9, 17, 33, 65, 129}, rows = product->test->rows;
    for (size_t i = 0; is_device(subject) && i < COUNT_OF(device_slices) && device_slices[i] < rows; i++)
        product_expect_same(subject, product, whole, 1, 1 + device_slices[i], rows);
    for (int64_t slice = 1; !is_device(subject) && slice <= 7; slice++)
        product_expect_same(subject, product, whole, 0, rows, slice);
}

static void check_case(struct subject *subject, const struct linear_case *test) {
    begin_product_case("linear", test);
    int64_t outputs = matrix_outputs(&test->shape);
    struct product product = product_make(subject, test, NULL, NULL);
    double *exact = HOST_ARRAY(double, test->rows *outputs);
    for (int64_t i = 0; i < test->rows * outputs; i++)
        exact[i] = product_exact(&product, i / outputs, i % outputs);
    float *whole = product_run(subject, &product, 0, test->rows, test->rows);
    expect_close(subject, "the output", whole, exact,
                 (struct comparison){test->rows, outputs, product_tolerance(subject, test->shape.inputs),
                                     test->narrow_out});
    check_slices(subject, &product, whole);
    for (int ranks = 2; ranks <= 5; ranks += 3)
        product_expect_same_shards(subject, &product, MIN(test->rows, 140), ranks);

    for (int setting = 1; subject->use_setting(subject, SWEEP_PRODUCTS, setting); setting++) {
        int mark = memory_mark();
        begin_product_case("linear", test); // packs the same numbers again
        struct product again = product_make(subject, test, NULL, NULL);
        product_expect_same(subject, &again, whole, 0, is_device(subject) ? MIN(test->rows, 260) : test->rows,
                            test->rows);
        if (!is_device(subject))
            product_expect_same(subject, &again, whole, 0, test->rows, 5);
        release_since(subject, mark);
    }
    release_all(subject);
}

// Equal weights and equal inputs give the largest integer sum that there can be.
static void check_extremes(const struct subject *subject) {
    enum {
        INPUTS = 2048
    };
    begin_case("linear on extreme values");
    struct linear_case test = {{INPUTS, 1, {1}, .gated = false}, .rows = 5};
    float *values = HOST_ARRAY(float, INPUTS), *in = HOST_ARRAY(float, test.rows *INPUTS);
    for (int k = 0; k < INPUTS; k++) {
        values[k] = -1;
        in[k] = 0x1p30f;
        in[INPUTS + k] = 0;
        in[2 * INPUTS + k] = k == 700 ? -3 : 0;
        in[3 * INPUTS + k] = k == 700 ? NAN : 1;
        in[4 * INPUTS + k] = k == 700 ? INFINITY : 1;
    }
    struct product product = product_make(subject, &test, values, in);
    float *out = product_run(subject, &product, 0, test.rows, test.rows);
    expect(subject, fabsf(out[0] / (-0x1p30f * INPUTS) - 1) < 1e-3f, "the largest sum is %g", out[0]);
    expect(subject, out[1] == 0, "a row of zeros gives %g", out[1]);
    expect(subject, fabsf(out[2] - 3) < 1e-5f, "a lone input gives %g", out[2]);
    expect(subject, isnan(out[3]) && !isfinite(out[4]), "NaN and infinity give %g and %g", out[3], out[4]);

    values[9] = NAN;
    product = product_make(subject, &test, values, in);
    expect(subject, isnan(product_run(subject, &product, 0, 1, 1)[0]), "a NaN weight is lost");
    release_all(subject);
}

// Lone inputs are encoded largest, and Strassen's algorithm adds them across rows and halves of a segment.
static void check_spikes(const struct subject *subject) {
    enum {
        INPUTS = 512
    };
    begin_case("linear on lone inputs");
    struct linear_case test = {{INPUTS, 1, {128}, .gated = false}, .rows = 520};
    float *in = HOST_ARRAY(float, test.rows *INPUTS);
    memset(in, 0, test.rows * INPUTS * sizeof *in);
    for (int64_t i = 0; i < 2 * test.rows; i++)
        in[i * INPUTS / 2] = (float)(random_below(3) - 1);
    struct product product = product_make(subject, &test, NULL, in);
    const float *whole = product_run(subject, &product, 0, test.rows, test.rows);
    product_expect_same(subject, &product, whole, 0, test.rows, 40);
    release_all(subject);
}

// On the CPU, more rows of this width than it encodes at once.
static void check_widest(const struct subject *subject) {
    begin_case("linear on the most inputs");
    struct linear_case test = {{OPS_MAX_INPUTS, 1, {1}, .gated = false},
                               .rows = is_device(subject)    ? 2
                                       : subject->is_float32 ? 33
                                                             : 65};
    float *values = random_floats(OPS_MAX_INPUTS, 1), *in = HOST_ARRAY(float, test.rows *OPS_MAX_INPUTS);
    for (int64_t row = 0; row < test.rows; row++)
        memcpy(in + row * OPS_MAX_INPUTS, values, OPS_MAX_INPUTS * sizeof *in);
    struct product product = product_make(subject, &test, values, in);
    float *out = product_run(subject, &product, 0, test.rows, test.rows);
    double tolerance = is_bfloat16(subject) ? product_tolerance(subject, OPS_MAX_INPUTS) : 1e-4;
    expect_close(subject, "the output", out, &(double){product_exact(&product, 0, 0)},
                 (struct comparison){1, 1, tolerance, false});
    expect_same(subject, out + 1, out, test.rows - 1, 1, "equal rows");
    release_all(subject);
}

void check_linear(struct subject *subject) {
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_case(subject, &cases[i]);
    check_extremes(subject);
    check_spikes(subject);
    check_widest(subject);
}
