// route, linear_experts and combine.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ops/product.h"
#include "ops/slices.h"

enum scores {
    SCORES_RANDOM,
    SCORES_TIED,    // a few values, with zeros of both signs
    SCORES_SKEWED,  // every row wants the same experts, so the others are empty
    SCORES_DAMAGED, // rows with NaN, all NaN, and minus infinity
};

struct route_case {
    int experts, per_row;
    int64_t rows, width;
    enum scores scores;
};

// A routing's inputs and outputs.
struct routed {
    struct route_case test;
    const float *scores, *in; // on the host
    struct routing routing;
    struct route_args args;
    struct routing host; // a copy, once it has run
};

static float *make_scores(struct route_case test) {
    float *scores = random_floats(test.rows * test.experts, 2);
    for (int64_t i = 0; i < test.rows * test.experts; i++) {
        int64_t row = i / test.experts, expert = i % test.experts;
        if (test.scores == SCORES_TIED)
            scores[i] = row % 2 ? roundf(scores[i]) : scores[i] * 0;
        else if (test.scores == SCORES_SKEWED && expert >= 1 && expert <= test.per_row)
            scores[i] += 100;
        else if (test.scores == SCORES_DAMAGED &&
                 (row % 4 == 0 || (row % 4 == 1 && expert == row % test.experts)))
            scores[i] = NAN;
        else if (test.scores == SCORES_DAMAGED && row % 4 == 2 && expert != 3)
            scores[i] = -INFINITY;
    }
    return scores;
}

static struct routed make_routed(const struct subject *subject, struct route_case test) {
    struct routed routed = {
        test, make_scores(test),
        .in = round_all_narrow(subject, random_floats(test.rows * test.width, 1), test.rows * test.width)};
    routed.args = (struct route_args){NULL, rows_to_device(subject, routed.in, test.rows, test.width, true),
                                      floats_to_device(subject, routed.scores, test.rows * test.experts), 0,
                                      test.width};
    return routed;
}

// Routes the first rows into new buffers.
static struct routed route(const struct subject *subject, struct routed routed, int64_t rows) {
    int experts = routed.test.experts, per_row = routed.test.per_row;
    int64_t start_bytes = (experts + 1) * (int64_t)sizeof(int32_t), slot_bytes = rows * per_row * 4;
    routed.routing = (struct routing){experts, per_row, device_bytes(subject, start_bytes),
                                      device_bytes(subject, slot_bytes), device_bytes(subject, slot_bytes)};
    routed.args.rows = rows;
    routed.args.spread = device_floats(subject, rows * per_row * routed.test.width);
    subject->backend->ops->route(subject->backend, &routed.routing, &routed.args);
    routed.host = (struct routing){experts, per_row, to_host(subject, routed.routing.starts, start_bytes),
                                   to_host(subject, routed.routing.slots, slot_bytes),
                                   to_host(subject, routed.routing.shares, slot_bytes)};
    return routed;
}

// Returns each choice's expert, or NULL unless slots are sorted by expert, then by row, and each is used
// once.
static int *find_experts(const struct subject *subject, const struct routed *routed) {
    const struct routing *host = &routed->host;
    int64_t count = routed->args.rows * host->per_row;
    bool is_sorted = host->starts[0] == 0 && host->starts[host->experts] == count;
    for (int expert = 0; expert < host->experts; expert++)
        is_sorted &= host->starts[expert] <= host->starts[expert + 1];
    if (!expect(subject, is_sorted, "the starts do not rise from 0 to %lld: they run from %d to %d",
                (long long)count, host->starts[0], host->starts[host->experts]))
        return NULL;
    int *experts = HOST_ARRAY(int, count);
    int32_t *next = memcpy(HOST_ARRAY(int32_t, host->experts), host->starts, host->experts * sizeof *next);
    for (int64_t i = 0; i < count; i++) {
        int expert = i % host->per_row ? experts[i - 1] + 1 : 0;
        while (expert < host->experts && host->starts[expert + 1] <= host->slots[i])
            expert++;
        if (expert == host->experts || host->slots[i] != next[expert]++) {
            expect(subject, false, "choice %lld of row %lld has slot %d, out of order",
                   (long long)(i % host->per_row), (long long)(i / host->per_row), host->slots[i]);
            return NULL;
        }
        experts[i] = expert;
    }
    return experts;
}

// Returns whether a row has the right experts, and leaves their exact shares, which may be NaN.
static bool check_choices(double *exact, const int *chosen, const float *scores, struct route_case test) {
    bool has_nan = false, is_right = true;
    for (int expert = 0; expert < test.experts; expert++)
        has_nan |= isnan(scores[expert]);
    double total = 0;
    for (int i = 0; i < test.per_row; i++) {
        int better = 0;
        for (int other = 0; other < test.experts; other++)
            better += scores[other] > scores[chosen[i]] ||
                      (scores[other] == scores[chosen[i]] && other < chosen[i]);
        is_right &= better < test.per_row;
        total += exact[i] = has_nan ? NAN : exp((double)scores[chosen[i]]);
    }
    for (int i = 0; i < test.per_row; i++)
        exact[i] /= total;
    return is_right || has_nan;
}

static void check_shares(const struct subject *subject, const struct routed *routed, const int *experts) {
    struct route_case test = routed->test;
    int64_t wrong_row = -1, wrong_share = -1;
    double *exact = HOST_ARRAY(double, test.rows *test.per_row);
    for (int64_t row = test.rows - 1; row >= 0; row--)
        if (!check_choices(exact + row * test.per_row, experts + row * test.per_row,
                           routed->scores + row * test.experts, test))
            wrong_row = row;
    expect(subject, wrong_row < 0, "row %lld has the wrong experts", (long long)wrong_row);
    const float *shares = routed->host.shares;
    for (int64_t i = test.rows * test.per_row - 1; i >= 0; i--)
        if (isnan(exact[i]) ? !isnan(shares[i]) : !(fabs(shares[i] - exact[i]) < 5e-7))
            wrong_share = i;
    expect(subject, wrong_share < 0, "share %lld is %.9g for %.9g", (long long)wrong_share,
           shares[MAX(wrong_share, 0)], exact[MAX(wrong_share, 0)]);
}

// From the order of slots to that of rows and their choices.
static float *gather_slots(const struct subject *subject, const struct routed *routed, const float *device,
                           int64_t width, bool is_narrow) {
    int64_t count = routed->args.rows * routed->test.per_row;
    float *gathered = HOST_ARRAY(float, count *width);
    const float *slots = rows_to_host(subject, device, count, width, is_narrow);
    for (int64_t i = 0; i < count; i++)
        memcpy(gathered + i * width, slots + routed->host.slots[i] * width, width * sizeof *slots);
    return gathered;
}

static void check_spread(const struct subject *subject, const struct routed *routed) {
    int64_t width = routed->test.width, count = routed->test.rows * routed->test.per_row;
    float *wanted = HOST_ARRAY(float, count *width);
    for (int64_t i = 0; i < count; i++)
        memcpy(wanted + i * width, routed->in + i / routed->test.per_row * width, width * sizeof *wanted);
    expect_same(subject, gather_slots(subject, routed, routed->args.spread, width, true), wanted, count,
                width, "the spread rows");
}

static void check_combine(struct subject *subject, const struct routed *routed) {
    int64_t rows = routed->test.rows, width = routed->test.width, per_row = routed->test.per_row;
    float *slots =
        round_all_narrow(subject, random_floats(rows * per_row * width, 1), rows * per_row * width);
    const float *before = random_floats(rows * width, 1), *first = NULL;
    const float *device_slots = rows_to_device(subject, slots, rows * per_row, width, true);
    double *exact = HOST_ARRAY(double, rows *width);
    for (int64_t i = 0; i < rows * width; i++) {
        exact[i] = before[i];
        for (int64_t choice = i / width * per_row; choice < (i / width + 1) * per_row; choice++)
            exact[i] +=
                (double)routed->host.shares[choice] * slots[routed->host.slots[choice] * width + i % width];
    }
    for (int setting = 0; subject->use_setting(subject, SWEEP_ROWS, setting); setting++) {
        float *out = floats_to_device(subject, before, rows * width);
        subject->backend->ops->combine(subject->backend, &routed->routing, out, device_slots, rows, width);
        const float *values = rows_to_host(subject, out, rows, width, false);
        if (first)
            expect_same(subject, values, first, rows, width, "combine");
        else
            expect_close(subject, "combine", first = values, exact,
                         (struct comparison){rows, width, 2e-7, false});
    }
}

static void check_route(struct subject *subject, struct route_case test) {
    begin_case("route of %lld rows of %lld to %d of %d experts, scores %d", (long long)test.rows,
               (long long)test.width, test.per_row, test.experts, test.scores);
    struct routed routed = route(subject, make_routed(subject, test), test.rows);
    const int *experts = find_experts(subject, &routed);
    if (experts) {
        check_shares(subject, &routed, experts);
        check_spread(subject, &routed);
        if (test.scores != SCORES_DAMAGED)
            check_combine(subject, &routed);
    }
    expect_same(subject, route(subject, routed, 1).host.shares, routed.host.shares, 1, test.per_row,
                "the shares of a row alone");
    for (int setting = 1; subject->use_setting(subject, SWEEP_ROWS, setting); setting++) {
        struct routing again = route(subject, routed, test.rows).host;
        expect_same(subject, again.shares, routed.host.shares, test.rows, test.per_row, "the shares");
        expect(subject,
               memcmp(again.slots, routed.host.slots, test.rows * test.per_row * sizeof(int32_t)) == 0,
               "the slots differ");
    }
    release_all(subject);
}

struct experts_case {
    int experts, per_row;
    enum scores scores;
    struct linear_case linear; // its rows are those before routing
};

// Returns the first rows' outputs in the order of their choices, or NULL if they were routed wrongly.
static float *multiply(const struct subject *subject, const struct linear_case *test,
                       const struct weights *weights, struct routed routed, int64_t rows,
                       bool is_one_by_one) {
    struct backend *backend = subject->backend;
    routed = route(subject, routed, rows);
    if (!find_experts(subject, &routed))
        return NULL;
    int64_t outputs = matrix_outputs(&test->shape), slots = rows * routed.test.per_row;
    struct matrix matrix = weights->matrix;
    const struct linear_args all = {device_floats(subject, slots * outputs),
                                    routed.args.spread,
                                    slots,
                                    &matrix,
                                    test->activation,
                                    .narrow_in = true,
                                    .narrow_out = test->narrow_out};
    if (!is_one_by_one)
        backend->ops->linear_experts(backend, &routed.routing, &all, weights->stride);
    for (int expert = 0; is_one_by_one && expert < routed.test.experts; expert++) {
        struct linear_args own = all;
        own.out += routed.host.starts[expert] * outputs;
        own.in += routed.host.starts[expert] * test->shape.inputs;
        own.rows = routed.host.starts[expert + 1] - routed.host.starts[expert];
        matrix.packed = (char *)weights->matrix.packed + expert * weights->stride;
        if (own.rows > 0)
            backend->ops->linear(backend, &own);
    }
    return gather_slots(subject, &routed, all.out, outputs, test->narrow_out);
}

static void check_shards(const struct subject *subject, const struct linear_case *test,
                         const struct weights *weights, struct routed routed, const float *wanted,
                         int ranks) {
    int mark = memory_mark();
    routed = route(subject, routed, test->rows);
    int64_t outputs = matrix_outputs(&test->shape), slots = test->rows * routed.test.per_row;
    struct linear_args args = {device_floats(subject, slots * outputs),
                               routed.args.spread,
                               slots,
                               .activation = test->activation,
                               .narrow_in = true,
                               .narrow_out = test->narrow_out,
                               .all_outputs = outputs};
    for (int rank = ranks - 1; rank >= 0; rank--) {
        struct matrix_slice slice = slice_matrix(&test->shape, rank, ranks);
        if (matrix_rows(&slice.shape) == 0)
            continue;
        struct weights own = weights_slice(subject, weights, rank, ranks);
        args.matrix = &own.matrix;
        args.first_output = slice.first_output;
        subject->backend->ops->linear_experts(subject->backend, &routed.routing, &args, own.stride);
    }
    expect_same(subject, gather_slots(subject, &routed, args.out, outputs, test->narrow_out), wanted, slots,
                outputs, "the outputs on %d ranks", ranks);
    release_since(subject, mark);
}

// The first `slices` of true_slices run as well.
static void check_products(struct subject *subject, const struct experts_case *test, size_t slices) {
    char name[64];
    snprintf(name, sizeof name, "linear_experts, %d of %d,", test->per_row, test->experts);
    const struct linear_case *linear = &test->linear;
    begin_product_case(name, linear);
    struct weights weights = weights_make(subject, linear, NULL, test->experts);
    struct routed routed =
        make_routed(subject, (struct route_case){test->experts, test->per_row, linear->rows,
                                                 linear->shape.inputs, test->scores});
    const float *wanted = multiply(subject, linear, &weights, routed, linear->rows, true);
    if (wanted)
        check_shards(subject, linear, &weights, routed, wanted, 3);
    for (int setting = 0; wanted && subject->use_setting(subject, SWEEP_PRODUCTS, setting); setting++) {
        for (size_t i = 0; i <= (setting == 0 ? slices : 0); i++) {
            int64_t rows = MIN(i > 0 ? true_slices[i - 1] : setting > 0 ? 300 : linear->rows, linear->rows);
            int mark = memory_mark();
            const float *values = multiply(subject, linear, &weights, routed, rows, false);
            if (values)
                expect_same(subject, values, wanted, rows * test->per_row, matrix_outputs(&linear->shape),
                            "a call on %lld rows, against a linear for each expert", (long long)rows);
            release_since(subject, mark);
        }
    }
    release_all(subject);
}

void check_experts(struct subject *subject) {
    static const struct route_case routes[] = {
        {128, 8, 1, 64, SCORES_RANDOM}, {128, 8, 300, 24, SCORES_RANDOM},
        {128, 8, 9, 2048, SCORES_TIED}, {128, 8, 12, 8, SCORES_DAMAGED},
        {5, 2, 33, 7, SCORES_TIED},     {4, 4, 6, 33, SCORES_DAMAGED},
        {6, 1, 150, 10, SCORES_SKEWED}, {1024, OPS_MAX_EXPERTS_PER_ROW, 5, 12, SCORES_TIED},
    };
    static const struct experts_case products[] = {
        {8, 2, SCORES_RANDOM, {{64, 2, {40, 40}, .gated = true}, 21, ACTIVATION_SILU, .narrow_out = true}},
        {5, 1, SCORES_SKEWED, {{72, 1, {136}, .gated = false}, 140, .has_bias = true, .narrow_out = true}},
        {128, 8, SCORES_RANDOM, {{16, 1, {24}, .gated = false}, 2, .narrow_out = true, .dtype = DTYPE_BF16}},
        {4, 2, SCORES_TIED, {{35, 2, {13, 13}, .gated = true}, 10, ACTIVATION_SILU, .has_bias = true}},
        {6, 2, SCORES_SKEWED, {{48, 1, {64}, .gated = false}, 12, .narrow_out = true, .is_streamed = true}},
        {3,
         2,
         SCORES_RANDOM,
         {{72, 2, {20, 20}, .gated = true, .quant = QUANT_Q4}, 9, ACTIVATION_SILU, .has_bias = true}},
    };
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        check_route(subject, routes[i]);
    for (size_t i = 0; subject->backend->ops->linear_experts && i < COUNT_OF(products); i++)
        if (!subject->is_float32 || !products[i].linear.shape.quant)
            check_products(subject, &products[i], 1);
}

// Qwen3-VL-30B-A3B's.
void check_true_experts(struct subject *subject) {
#define TRUE_FLAGS .narrow_out = true, .dtype = DTYPE_BF16, .layout = SOURCE_OVERLAPPING
    static const struct experts_case products[] = {
        {128, 8, SCORES_RANDOM, {{2048, 2, {768, 768}, .gated = true}, 4096, ACTIVATION_SILU, TRUE_FLAGS}},
        {128, 8, SCORES_RANDOM, {{768, 1, {2048}, .gated = false}, 4096, TRUE_FLAGS}},
    };
    check_route(subject, (struct route_case){128, 8, 4096, 256, SCORES_RANDOM});
    if (!subject->backend->ops->linear_experts)
        return;
    for (size_t i = 0; i < COUNT_OF(products); i++)
        check_products(subject, &products[i], COUNT_OF(true_slices));
    printf("checked %d shapes of experts\n", (int)COUNT_OF(products));
}
