#include <math.h>
#include <string.h>

#include "ops/harness.h"

struct attention_case {
    struct head_shape shape;
    int64_t rows;
    bool is_causal, has_norms;
    float deviation; // of queries, keys and values
};

static const struct attention_case cases[] = {
    {{2, 1, 128}, 140, true, true, 1},  {{7, 1, 6}, 300, true, false, 2},
    {{2, 2, 72}, 133, false, false, 1}, {{1, 1, 80}, 60, false, false, 2},
    {{4, 2, 64}, 33, true, true, 1e6f}, {{1, 1, 256}, 9, true, false, 1},
    {{100, 1, 16}, 3, true, false, 1},  {{1, 1, 32}, 260, false, false, 1e-3f},
};

struct inputs {
    const struct attention_case *test;
    float *qkv, *rotation;
    struct head_norms norms;
};

static int64_t qkv_width(struct head_shape shape) {
    return (int64_t)(shape.heads + 2 * shape.kv_heads) * shape.head_dim;
}

static void exact_rotate(double *head, const struct norm *norm, const float *rotation, int dim) {
    double squares = 0;
    for (int i = 0; i < dim; i++)
        squares += head[i] * head[i];
    for (int i = 0; norm && i < dim; i++)
        head[i] *= norm->weight[i] / sqrt(squares / dim + norm->eps);
    for (int i = 0, half = dim / 2; i < half; i++) {
        double x = head[i], y = head[half + i];
        head[i] = x * rotation[i] - y * rotation[half + i];
        head[half + i] = y * rotation[i] + x * rotation[half + i];
    }
}

static double *exact_attention(const struct inputs *in) {
    const struct attention_case *test = in->test;
    struct head_shape shape = test->shape;
    int64_t width = qkv_width(shape), dim = shape.head_dim;
    double *qkv = guarded(test->rows * width * 8), *out = guarded(test->rows * shape.heads * dim * 8);
    for (int64_t row = 0; row < test->rows; row++) {
        for (int64_t i = 0; i < width; i++)
            qkv[row * width + i] = in->qkv[row * width + i];
        for (int head = 0; head < shape.heads + shape.kv_heads; head++)
            exact_rotate(qkv + row * width + head * dim,
                         !test->has_norms     ? NULL
                         : head < shape.heads ? &in->norms.query
                                              : &in->norms.key,
                         in->rotation + row * dim, shape.head_dim);
    }
    for (int64_t query = 0; query < test->rows * shape.heads; query++) {
        int64_t row = query / shape.heads, head = query % shape.heads;
        double sums[OPS_MAX_HEAD_DIM] = {0}, total = 0;
        for (int64_t other = 0; other < (test->is_causal ? row + 1 : test->rows); other++) {
            const double *key =
                qkv + other * width + (shape.heads + head / (shape.heads / shape.kv_heads)) * dim;
            double score = 0;
            for (int64_t i = 0; i < dim; i++)
                score += qkv[row * width + head * dim + i] * key[i];
            double weight = exp(score / sqrt((double)dim));
            total += weight;
            for (int64_t i = 0; i < dim; i++)
                sums[i] += weight * key[shape.kv_heads * dim + i];
        }
        for (int64_t i = 0; i < dim; i++)
            out[query * dim + i] = sums[i] / total;
    }
    return out;
}

// Runs `chunk` rows a call, as two spans, on shuffled pages that start out as NaN.
static float *run(struct backend *backend, const struct inputs *in, int64_t chunk) {
    const struct attention_case *test = in->test;
    int64_t width = (int64_t)test->shape.heads * test->shape.head_dim,
            count = ceil_div(test->rows, PAGE_TOKENS);
    int64_t page_bytes = backend->ops->page_bytes(&test->shape);
    struct kv_layer cache = {guarded(count * page_bytes), page_bytes};
    int32_t *pages = guarded(count * 4);
    for (int64_t i = 0; i < count; i++)
        pages[i] = (int32_t)((count - i + chunk) % count);
    float *queries = guarded_floats(test->rows * width), *out = guarded_floats(test->rows * width);

    for (int pass = 0; pass < (test->is_causal ? 1 : 2); pass++) {
        for (int64_t first = 0; first < test->rows; first += chunk) {
            int64_t rows = MIN(chunk, test->rows - first), keys = test->is_causal ? 0 : test->rows;
            struct span spans[] = {{rows / 3, first, keys, pages},
                                   {rows - rows / 3, first + rows / 3, keys, pages}};
            struct attention_layout layout = {test->shape, cache, spans, 2};
            struct store_args store = {queries + first * width, in->qkv + first * qkv_width(test->shape),
                                       in->rotation + first * test->shape.head_dim,
                                       test->has_norms ? (struct head_norms[]){in->norms, in->norms} : NULL};
            if (pass == 0)
                backend->ops->store(backend, &layout, &store);
            if (pass == 1 || test->is_causal)
                backend->ops->attend(backend, &layout, out + first * width, queries + first * width);
        }
    }
    return out;
}

static void check_case(const struct subject *subject, const struct attention_case *test) {
    int dim = test->shape.head_dim;
    int64_t width = (int64_t)test->shape.heads * dim, count = test->rows * width;
    struct inputs in = {
        test,
        random_floats(test->rows * qkv_width(test->shape), test->deviation),
        random_floats(test->rows * dim, 0.7f),
        {{random_floats(dim, 1), NULL, dim, 1e-6f}, {random_floats(dim, 1), NULL, dim, 1e-6f}}};
    float *out = run(subject->backend, &in, test->rows);
    double error = relative_error(out, exact_attention(&in), count);
    expect(subject, error < (subject->is_float32 ? 1e-6 : 4e-4), "attention on heads of %d is off by %g", dim,
           error);

    const int64_t chunks[] = {1, 7, 32};
    for (size_t i = 0; i < COUNT_OF(chunks); i++)
        expect(subject, same_bits(out, run(i ? subject->other : subject->backend, &in, chunks[i]), count),
               "attention on heads of %d gives other bits in chunks of %lld", dim, (long long)chunks[i]);

    // One NaN in the last row's last value reaches that row, and no row that does not see it.
    in.qkv[test->rows * qkv_width(test->shape) - 1] = NAN;
    float *poisoned = run(subject->other, &in, test->rows);
    expect(subject, isnan(poisoned[count - 1]), "attention on heads of %d loses a NaN", dim);
    if (test->is_causal)
        expect(subject, same_bits(out, poisoned, count - width),
               "attention on heads of %d reads a masked NaN", dim);
    release_all(subject);
}

// Equal weights on equal values give the largest integer sum that there can be.
static void check_largest_sum(const struct subject *subject) {
    struct attention_case test = {{1, 1, 16}, 128, false, false, 1};
    struct inputs in = {&test, guarded_floats(128 * 48), .rotation = guarded_floats(128 * 16)};
    for (int i = 0; i < 128 * 48; i++)
        in.qkv[i] = in.rotation[i / 3] = 1;
    double error = relative_error(run(subject->backend, &in, 128), exact_attention(&in), 128 * 16);
    expect(subject, error < 2e-4, "attention on equal rows is off by %g", error);
    release_all(subject);
}

void check_attention(const struct subject *subject) {
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_case(subject, &cases[i]);
    check_largest_sum(subject);
}
