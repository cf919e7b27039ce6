#include <math.h>
#include <string.h>

#include "ops/harness.h"

static void check_norm(const struct subject *subject, int64_t width, bool has_bias) {
    enum {
        ROWS = 40
    };
    struct norm norm = {random_floats(width, 1), has_bias ? random_floats(width, 1) : NULL, width, 1e-2f};
    float *in = random_floats(ROWS * width, 2), *out = guarded_floats(ROWS * width);
    double *exact = guarded(ROWS * width * 8);
    for (int64_t row = 0; row < ROWS; row++) {
        float *x = in + row * width;
        double mean = 0, variance = 0;
        for (int64_t i = 0; has_bias && i < width; i++)
            mean += (x[i] += 3) / (double)width;
        for (int64_t i = 0; i < width; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (double)width;
        for (int64_t i = 0; i < width; i++)
            exact[row * width + i] =
                (x[i] - mean) / sqrt(variance + norm.eps) * norm.weight[i] + (has_bias ? norm.bias[i] : 0);
    }
    subject->other->ops->norm(subject->other, out, in, ROWS, &norm);
    double error = relative_error(out, exact, ROWS * width);
    expect(subject, error < 4e-7, "a norm of width %lld is off by %g", (long long)width, error);

    in[0] = 1e30f;
    subject->other->ops->norm(subject->other, out, in, 1, &norm);
    expect(subject, isnan(out[1]), "a norm that overflows gives %g", out[1]);
    release_all(subject);
}

static void check_move(const struct subject *subject) {
    enum {
        WIDTH = 21,
        STRIDE = 30
    };
    float *from = random_floats(4 * STRIDE, 1), *to = random_floats(3 * WIDTH, 1),
          *exact = guarded_floats(3 * WIDTH);
    for (int i = 0; i < WIDTH; i++) {
        exact[i] = to[i] + from[STRIDE + i] * -3;
        exact[WIDTH + i] = to[WIDTH + i];
        exact[2 * WIDTH + i] = to[2 * WIDTH + i] + from[3 * STRIDE + i] * 0.5f;
    }
    struct backend *backend = subject->backend;
    backend->ops->move(backend, &(struct move_args){to, from, WIDTH, STRIDE, (int32_t[]){2, 0},
                                                    (int32_t[]){3, 1}, (float[]){0.5f, -3}, 2, WIDTH, true});
    expect(subject, same_bits(to, exact, 3 * WIDTH), "an indexed, scaled move");
    backend->ops->move(backend, &(struct move_args){to, from, WIDTH, STRIDE, .rows = 3, .width = WIDTH});
    expect(subject, same_bits(to + 2 * WIDTH, from + 2 * STRIDE, WIDTH), "a plain move");
    release_all(subject);
}

static void check_normalizers(const struct subject *subject) {
    enum {
        WIDTH = 5003
    };
    float *logits = random_floats(3 * WIDTH, 4);
    double total = 0;
    for (int i = 0; i < WIDTH; i++)
        total += exp((logits[i] -= 300) + 300.0);
    logits[WIDTH + 77] = NAN;
    logits[3 * WIDTH - 1] = INFINITY;
    struct normalizer out[3];
    subject->other->ops->normalizers(subject->other, out, logits, 3, WIDTH);
    double error = fabs(out[0].max + 300.0 + out[0].log_sum - log(total));
    expect(subject, error < 1e-6, "the normalizer is off by %g", error);
    expect(subject, isnan(out[1].log_sum) && isnan(out[2].log_sum), "the normalizer loses NaN or infinity");
    release_all(subject);
}

static float exact_narrow(int bits, int fraction_bits) {
    int top = (1 << (15 - fraction_bits)) - 1, exponent = bits >> fraction_bits & top;
    int fraction = bits & ((1 << fraction_bits) - 1);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                                  : ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                          MAX(exponent, 1) - top / 2 - fraction_bits);
    return (float)(bits >> 15 ? -size : size);
}

// Every 16-bit value, from an odd address.
static void check_load_row(const struct subject *subject, enum dtype dtype) {
    enum {
        COUNT = 65536 + 3
    };
    char *data = (char *)guarded(2 * COUNT + 1) + 1;
    for (int i = 0; i < COUNT; i++)
        memcpy(data + 2 * i, &(uint16_t){(uint16_t)i}, 2);
    float *out = guarded_floats(COUNT);
    subject->backend->ops->load_row(subject->backend, out, &(struct view){data, dtype, COUNT, 1}, 0, COUNT);
    int wrong = 0;
    for (int i = 0; i < COUNT; i++) {
        float exact = exact_narrow(i & 0xFFFF, dtype == DTYPE_F16 ? 10 : 7);
        wrong += isnan(exact) ? !isnan(out[i]) : !same_bits(&out[i], &exact, 1);
    }
    expect(subject, wrong == 0, "%d values of type %d load wrongly", wrong, dtype);
    release_all(subject);
}

void check_rows(const struct subject *subject) {
    check_norm(subject, 3, false);
    check_norm(subject, 1280, false);
    check_norm(subject, 1157, true);
    check_move(subject);
    check_normalizers(subject);
    check_load_row(subject, DTYPE_F16);
    check_load_row(subject, DTYPE_BF16);
}
