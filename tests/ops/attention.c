// store and attend.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ops/harness.h"

enum {
    MAX_LENGTHS = 12
};

struct attention_case {
    struct head_shape shape;
    int64_t lengths[MAX_LENGTHS]; // of its sequences
    bool is_causal, has_norms;
    float deviation; // of queries, keys and values
    int64_t tail;    // only so many of each sequence's last rows attend; 0 for all
    int copies;      // of the list of lengths, each one longer than the last; 0 for one
    int sampling;    // only one row in so many is held against the reference; 0 for all
};

static const struct attention_case cases[] = {
    {{2, 1, 128}, {140}, true, true, .deviation = 1},
    {{7, 1, 6}, {300}, true, false, .deviation = 2},
    {{2, 2, 72}, {133}, false, false, .deviation = 1},
    {{1, 1, 80}, {60, 4, 64, 16}, false, false, .deviation = 2},
    {{4, 2, 64}, {33}, true, true, .deviation = 1e6f},
    {{1, 1, 256}, {70, 9}, true, false, .deviation = 1},
    {{100, 1, 16}, {3}, true, false, .deviation = 1},
    {{1, 1, 32}, {260}, false, false, .deviation = 1e-3f},
    {{3, 3, 10}, {37, 1}, false, true, .deviation = 1},

    // Long contexts, whose keys are shared out when there are few rows.
    {{8, 1, 128}, {1130}, true, true, 1, .tail = 18},
    {{7, 1, 64}, {1030, 520}, true, false, 2, .tail = 12},
    {{1, 1, 72}, {1101}, false, false, 1, .tail = 20},
    {{2, 1, 16}, {1, 33, 129, 257, 385, 513, 769, 1025}, true, true, 1, .tail = 3},
    {{2, 1, 16}, {3075, 2050}, true, false, 2, .tail = 5},
    {{4, 2, 18}, {1, 2, 30, 62}, true, false, 1, .tail = 2, .copies = 5},
};

// All the sequences' rows, one sequence after another.
struct inputs {
    const struct attention_case *test;
    int sequences;
    int64_t *starts; // [sequences + 1]
    int64_t rows, qkv_width, width;
    float *qkv, *rotation;
    struct head_norms norms[2], device_norms[2]; // sequences take turns
};

static void make_norm(const struct subject *subject, struct norm *host, struct norm *device, int dim) {
    *host = (struct norm){random_floats(dim, 1), NULL, dim, 1e-6f};
    *device = (struct norm){floats_to_device(subject, host->weight, dim), NULL, dim, host->eps};
}

static struct inputs make_inputs(const struct subject *subject, const struct attention_case *test) {
    struct head_shape shape = test->shape;
    begin_case("%s attention of %d/%d heads of %d, first on %lld keys", test->is_causal ? "causal" : "full",
               shape.heads, shape.kv_heads, shape.head_dim, (long long)test->lengths[0]);
    int lengths = 0;
    while (lengths < MAX_LENGTHS && test->lengths[lengths])
        lengths++;
    struct inputs in = {test, .sequences = lengths * MAX(test->copies, 1),
                        .qkv_width = (int64_t)(shape.heads + 2 * shape.kv_heads) * shape.head_dim,
                        .width = (int64_t)shape.heads * shape.head_dim};
    in.starts = HOST_ARRAY(int64_t, in.sequences + 1);
    in.starts[0] = 0;
    for (int i = 0; i < in.sequences; i++)
        in.starts[i + 1] = in.rows += test->lengths[i % lengths] + i / lengths;
    in.qkv = round_all_narrow(subject, random_floats(in.rows * in.qkv_width, test->deviation),
                              in.rows * in.qkv_width);
    in.rotation = random_floats(in.rows * shape.head_dim, 0.7f);
    for (int i = 0; i < 2; i++) {
        make_norm(subject, &in.norms[i].query, &in.device_norms[i].query, shape.head_dim);
        make_norm(subject, &in.norms[i].key, &in.device_norms[i].key, shape.head_dim);
    }
    return in;
}

// How a case is cut into calls. Each call takes `chunk` more rows of every sequence, as two spans.
struct schedule {
    int64_t chunk;
    int64_t tail;     // the rows before each sequence's last `tail` are only stored, in one call
    bool is_padded;   // the last sequence is listed twice
    bool is_repeated; // another layer goes first, and the calls after its store say is_repeated
};

struct call {
    struct span *spans;
    struct head_norms *norms;
    int64_t span_count, first_row;
};

// Rows are packed in the order of the calls, of which the first does not attend.
struct run {
    struct call *calls;
    int64_t call_count, rows;
    int64_t *sources; // each packed row's place among the inputs
    int32_t *pages;   // [sequences][sequence_pages], shuffled
    int64_t sequence_pages;
    float *queries, *out; // on the host
};

static void add_span(struct run *run, const struct inputs *in, int sequence, int64_t first, int64_t end) {
    struct call *call = &run->calls[run->call_count - 1];
    int64_t keys = in->test->is_causal ? 0 : in->starts[sequence + 1] - in->starts[sequence];
    call->norms[call->span_count] = in->device_norms[sequence % 2];
    call->spans[call->span_count++] =
        (struct span){end - first, first, keys, run->pages + sequence * run->sequence_pages};
    for (int64_t place = first; place < end; place++)
        run->sources[run->rows++] = in->starts[sequence] + place;
}

// Sequences that have run out give empty spans.
static void add_call(struct run *run, const struct inputs *in, struct schedule schedule) {
    int64_t index = run->call_count++;
    run->calls[index].first_row = run->rows;
    for (int i = 0; i < in->sequences + (schedule.is_padded && index > 0); i++) {
        int sequence = MIN(i, in->sequences - 1);
        int64_t length = in->starts[sequence + 1] - in->starts[sequence],
                past = MAX(length - schedule.tail, 0);
        int64_t first = index == 0 ? 0 : MIN(past + (index - 1) * schedule.chunk, length);
        int64_t end = MIN(past + index * schedule.chunk, length), middle = first + (end - first) / 3;
        if (!schedule.is_padded) // padded calls are as a decode step makes them
            add_span(run, in, sequence, first, middle);
        add_span(run, in, sequence, schedule.is_padded ? first : middle, end);
    }
}

static struct run plan_run(const struct inputs *in, struct schedule schedule) {
    int64_t longest = 0, spans = 2 * (int64_t)in->sequences + 2;
    for (int i = 0; i < in->sequences; i++)
        longest = MAX(longest, in->starts[i + 1] - in->starts[i]);
    int64_t calls = 1 + ceil_div(MIN(schedule.tail, longest), schedule.chunk), pages = 0;
    struct run run = {HOST_ARRAY(struct call, calls), .sources = HOST_ARRAY(int64_t, 2 * in->rows),
                      .sequence_pages = ceil_div(longest, PAGE_TOKENS)};
    run.pages = HOST_ARRAY(int32_t, in->sequences *run.sequence_pages); // -1 past a sequence's end
    for (int64_t page = run.sequence_pages - 1; page >= 0; page--)
        for (int i = 0; i < in->sequences; i++)
            if (page * PAGE_TOKENS < in->starts[i + 1] - in->starts[i])
                run.pages[i * run.sequence_pages + page] = (int32_t)pages++;
    struct span *all_spans = HOST_ARRAY(struct span, calls * spans);
    struct head_norms *all_norms = HOST_ARRAY(struct head_norms, calls * spans);
    for (int64_t i = 0; i < calls; i++) {
        run.calls[i] = (struct call){all_spans + i * spans, .norms = all_norms + i * spans};
        add_call(&run, in, schedule);
    }
    return run;
}

static float *gather(const float *from, const struct run *run, int64_t first, int64_t width) {
    float *rows = HOST_ARRAY(float, (run->rows - first) * width);
    for (int64_t i = first; i < run->rows; i++)
        memcpy(rows + (i - first) * width, from + run->sources[i] * width, width * sizeof *rows);
    return rows;
}

// The cache has two layers, and starts out as NaN. Full attention stores all before it attends.
static struct run run_schedule(const struct subject *subject, const struct inputs *in,
                               struct schedule schedule) {
    struct backend *backend = subject->backend;
    const struct attention_case *test = in->test;
    struct run run = plan_run(in, schedule);
    int64_t dim = test->shape.head_dim,
            layer_bytes = round_up(backend->ops->page_bytes(&test->shape), OPS_ALIGNMENT);
    char *cache = device_bytes(subject, (in->rows / PAGE_TOKENS + in->sequences) * 2 * layer_bytes);
    const float *qkv =
        rows_to_device(subject, gather(in->qkv, &run, 0, in->qkv_width), run.rows, in->qkv_width, true);
    const float *rotation = floats_to_device(subject, gather(in->rotation, &run, 0, dim), run.rows * dim);
    float *queries = device_floats(subject, run.rows * in->width),
          *out = device_floats(subject, run.rows * in->width);

    for (int pass = 0; pass < (test->is_causal ? 1 : 2); pass++) {
        for (int64_t i = run.calls[1].first_row == 0; i < run.call_count; i++) {
            const struct call *call = &run.calls[i];
            int64_t row = call->first_row;
            struct attention_layout layout = {
                test->shape, {cache, 2 * layer_bytes}, call->spans, call->span_count, false};
            struct store_args store = {queries + row * in->width, qkv + row * in->qkv_width,
                                       rotation + row * dim, NULL};
            if (pass == 0 && i > 0 && schedule.is_repeated) {
                backend->ops->store(backend, &layout, &store);
                layout.is_repeated = true;
            }
            layout.cache.base = cache + layer_bytes;
            store.norms = test->has_norms ? call->norms : NULL;
            if (pass == 0)
                backend->ops->store(backend, &layout, &store);
            if (i % 2 == 0) // what a back end kept for is_repeated may not outlast a batch
                backend->ops->submit(backend);
            if (i > 0 && (pass == 1 || test->is_causal))
                backend->ops->attend(backend, &layout, out + row * in->width, store.queries);
        }
    }
    int64_t first = run.calls[1].first_row;
    run.queries = rows_to_host(subject, queries + first * in->width, run.rows - first, in->width, true);
    run.out = rows_to_host(subject, out + first * in->width, run.rows - first, in->width, true);
    return run;
}

// As a narrow row or the cache holds it, if `is_rounded`.
static void exact_head(double *head, const struct inputs *in, int64_t row, int index, const struct norm *norm,
                       bool is_rounded) {
    int dim = in->test->shape.head_dim, half = dim / 2;
    const float *values = in->qkv + row * in->qkv_width + (int64_t)index * dim,
                *rotation = in->rotation + row * dim;
    double squares = 0;
    for (int i = 0; i < dim; i++)
        squares += (double)values[i] * values[i];
    double factor = 1 / sqrt(squares / dim + norm->eps);
    for (int i = 0; i < half; i++) {
        double x = values[i] * (in->test->has_norms ? norm->weight[i] * factor : 1);
        double y = values[half + i] * (in->test->has_norms ? norm->weight[half + i] * factor : 1);
        head[i] = x * rotation[i] - y * rotation[half + i];
        head[half + i] = y * rotation[i] + x * rotation[half + i];
    }
    for (int i = 0; is_rounded && i < dim; i++)
        head[i] = bfloat16_value(bfloat16_bits((float)head[i]));
}

// [rows][kv_heads][head_dim]
static double *exact_keys(const struct subject *subject, const struct inputs *in) {
    struct head_shape shape = in->test->shape;
    double *keys = HOST_ARRAY(double, in->rows *shape.kv_heads *shape.head_dim);
    for (int sequence = 0; sequence < in->sequences; sequence++)
        for (int64_t row = in->starts[sequence]; row < in->starts[sequence + 1]; row++)
            for (int head = 0; head < shape.kv_heads; head++)
                exact_head(keys + (row * shape.kv_heads + head) * shape.head_dim, in, row, shape.heads + head,
                           &in->norms[sequence % 2].key, is_bfloat16(subject));
    return keys;
}

static void exact_row(const struct subject *subject, double *queries, double *out, const struct inputs *in,
                      const double *keys, int64_t row) {
    struct head_shape shape = in->test->shape;
    int sequence = 0, dim = shape.head_dim;
    while (in->starts[sequence + 1] <= row)
        sequence++;
    for (int head = 0; head < shape.heads; head++, queries += dim, out += dim) {
        int kv_head = head / (shape.heads / shape.kv_heads);
        double query[OPS_MAX_HEAD_DIM] = {}, sums[OPS_MAX_HEAD_DIM] = {}, total = 0;
        exact_head(queries, in, row, head, &in->norms[sequence % 2].query, false);
        exact_head(query, in, row, head, &in->norms[sequence % 2].query, is_bfloat16(subject));
        for (int64_t other = in->starts[sequence];
             other < (in->test->is_causal ? row + 1 : in->starts[sequence + 1]); other++) {
            const double *key = keys + (other * shape.kv_heads + kv_head) * dim;
            const float *value =
                in->qkv + other * in->qkv_width + (int64_t)(shape.heads + shape.kv_heads + kv_head) * dim;
            double score = 0;
            for (int i = 0; i < dim; i++)
                score += query[i] * key[i];
            double weight = exp(score / sqrt(dim));
            total += weight;
            for (int i = 0; i < dim; i++)
                sums[i] += weight * value[i];
        }
        for (int i = 0; i < dim; i++)
            out[i] = sums[i] / total;
    }
}

// Rounding a softmax weight to bfloat16 is off by at most 2^-8 of it, spread evenly. In float32, a device
// sums all keys in one chain, and uses the fast exp2.
static double attention_tolerance(const struct subject *subject) {
    if (is_device(subject))
        return subject->is_float32 ? 2e-6 : 0x1p-8 / sqrt(3);
    return subject->is_float32 ? 1e-6 : 4e-4;
}

// Rows with many keys have small outputs, so each row is also held to a bound of its own.
static void check_values(const struct subject *subject, const struct inputs *in, const struct run *run,
                         double tolerance) {
    int64_t first = run->calls[1].first_row, step = MAX(in->test->sampling, 1), width = in->width;
    int64_t rows = ceil_div(run->rows - first, step), worst_row = 0;
    const double *keys = exact_keys(subject, in);
    double *exact = HOST_ARRAY(double, rows *width), *exact_queries = HOST_ARRAY(double, rows *width),
           worst = 0;
    float *out = HOST_ARRAY(float, rows *width), *queries = HOST_ARRAY(float, rows *width);
    for (int64_t i = 0; i < rows; i++) {
        int64_t row = run->rows - first - 1 - (rows - 1 - i) * step, source = run->sources[first + row];
        memcpy(out + i * width, run->out + row * width, width * sizeof *out);
        memcpy(queries + i * width, run->queries + row * width, width * sizeof *out);
        exact_row(subject, exact_queries + i * width, exact + i * width, in, keys, source);
        double error = relative_error(subject, out + i * width, exact + i * width, width, true);
        worst_row = error > worst ? source : worst_row;
        worst = fmax(worst, error);
    }
    expect_close(subject, "the queries", queries, exact_queries,
                 (struct comparison){rows, width, 4e-7, true});
    if (expect_close(subject, "the output", out, exact, (struct comparison){rows, width, tolerance, true}))
        expect(subject, worst < 4 * tolerance, "row %lld is off by %g", (long long)worst_row, worst);
}

// `whole` has each output in its input row's place. The run's last `spared` rows are not compared.
static const float *expect_rows(const struct subject *subject, const struct inputs *in, const float *whole,
                                struct schedule schedule, int64_t spared) {
    struct run run = run_schedule(subject, in, schedule);
    int64_t first = run.calls[1].first_row, rows = run.rows - first;
    expect_same(subject, run.out, gather(whole, &run, first, in->width), MAX(rows - spared, 0), in->width,
                "the last %lld rows in chunks of %lld%s%s%s", (long long)schedule.tail,
                (long long)schedule.chunk, schedule.is_padded ? ", padded" : "",
                schedule.is_repeated ? ", repeated" : "", spared ? ", before a NaN" : "");
    return run.out + (rows - 1) * in->width;
}

static void expect_schedule(const struct subject *subject, const struct inputs *in, const float *whole,
                            struct schedule schedule) {
    int mark = memory_mark();
    expect_rows(subject, in, whole, schedule, 0);
    release_since(subject, mark);
}

// One NaN in the last row's last value reaches that row, and no row that does not see it.
static void check_nan(const struct subject *subject, const struct inputs *in, const float *whole,
                      int64_t tail) {
    int64_t seeing = in->test->is_causal ? 1 : MIN(tail, in->rows - in->starts[in->sequences - 1]);
    in->qkv[in->rows * in->qkv_width - 1] = NAN;
    const float *last = expect_rows(subject, in, whole, (struct schedule){tail, .tail = tail}, seeing);
    expect(subject, isnan(last[in->width - 1]), "a NaN is lost");
}

// A chunked run makes at most `calls` calls.
static void check_case(struct subject *subject, const struct attention_case *test, int64_t calls) {
    struct inputs in = make_inputs(subject, test);
    int64_t tail = test->tail ? test->tail : in.rows;
    float *whole = HOST_ARRAY(float, in.rows *in.width);
    int mark = memory_mark();
    struct run run = run_schedule(subject, &in, (struct schedule){tail, .tail = tail});
    check_values(subject, &in, &run, attention_tolerance(subject));
    for (int64_t first = run.calls[1].first_row, i = first; i < run.rows; i++)
        memcpy(whole + run.sources[i] * in.width, run.out + (i - first) * in.width, in.width * sizeof *whole);
    release_since(subject, mark);

    const int64_t chunks[] = {1, 7, 32, 1000};
    for (size_t i = 0; i < COUNT_OF(chunks) && (i == 0 || chunks[i] < tail); i++)
        expect_schedule(subject, &in, whole,
                        (struct schedule){chunks[i], MIN(tail, calls * chunks[i]), i == 0, i != 2});
    for (int setting = 1; subject->use_setting(subject, SWEEP_ATTENTION, setting); setting++)
        expect_schedule(subject, &in, whole, (struct schedule){MAX(tail - 1, 1), .tail = tail});
    check_nan(subject, &in, whole, MIN(tail, 20 * calls));
    release_all(subject);
}

// Equal weights on equal values give the largest integer sum that there can be.
static void check_largest_sum(const struct subject *subject) {
    struct attention_case test = {{1, 1, 16}, {128}, .deviation = 1};
    struct inputs in = make_inputs(subject, &test);
    for (int i = 0; i < 128 * 48; i++)
        in.qkv[i] = in.rotation[i / 3] = 1;
    struct run run = run_schedule(subject, &in, (struct schedule){128, .tail = 128});
    check_values(subject, &in, &run, 2e-4);
    release_all(subject);
}

void check_attention(struct subject *subject) {
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_case(subject, &cases[i], is_device(subject) ? 2 : 300);
    check_largest_sum(subject);
}

void check_true_attention(struct subject *subject) {
    static const struct attention_case true_cases[] = {
        {{16, 16, 72}, {4096}, false, false, 1, .sampling = 131},
        {{16, 16, 64}, {1024, 2500}, false, false, 1, .sampling = 131},
        {{16, 16, 80}, {64, 32, 16}, false, false, 1, .copies = 12, .sampling = 7},
        {{32, 8, 128}, {4096}, true, true, 1, .sampling = 131},
        {{32, 4, 128}, {1500, 300}, true, true, 1, .sampling = 61},
        {{12, 2, 128}, {2100}, true, false, 1, .sampling = 61},
        {{4, 1, 128}, {10, 100, 230, 490}, true, true, 1, .tail = 9, .copies = 50, .sampling = 7},
        {{4, 1, 128}, {33000}, true, true, 1, .tail = 200, .sampling = 23},
    };
    for (size_t i = 0; i < COUNT_OF(true_cases); i++)
        check_case(subject, &true_cases[i], 40);
    printf("checked %d shapes of attention\n", (int)COUNT_OF(true_cases));
}
