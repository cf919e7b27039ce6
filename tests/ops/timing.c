// Times each operation on Qwen3-VL's shapes, through to its end. Nothing here passes or fails on time.
#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "ops/harness.h"
#include "ops/training.h"

// Weights come from memory, not from a cache, as they do in a model.
#define WEIGHT_BYTES ((int64_t)400 << 20)

// Sets `best` to the seconds that the quickest of some runs of a call took. The call may use `run`.
#define TIME_BEST(best, runs, call)                                                                          \
    for (int64_t run = 0; run < (runs); run++) {                                                             \
        finish(subject);                                                                                     \
        double start = clock_seconds();                                                                      \
        call;                                                                                                \
        finish(subject);                                                                                     \
        (best) = fmin(run ? (best) : INFINITY, clock_seconds() - start);                                     \
    }

#define PRINT_TIME(name, call)                                                                               \
    do {                                                                                                     \
        double seconds = 0;                                                                                  \
        TIME_BEST(seconds, 10, call)                                                                         \
        printf("%-36s %9.1f us\n", name, 1e6 * seconds);                                                     \
    } while (0)

static float *random_rows(const struct subject *subject, int64_t rows, int64_t width, bool is_narrow) {
    return rows_to_device(subject, random_floats(rows * width, 1), rows, width, is_narrow);
}

// Packs random weights, with copies of them `stride` bytes apart.
static char *pack_copies(const struct subject *subject, struct matrix *matrix, int64_t copies,
                         int64_t stride) {
    struct backend *backend = subject->backend;
    int64_t inputs = matrix->shape.inputs;
    const float *values = random_floats(matrix_rows(&matrix->shape) * inputs, 1);
    char *memory = matrix->packed = device_bytes(subject, copies * stride);
    backend->ops->pack(backend, matrix, &(struct view){values, DTYPE_F32, inputs, 1}, &(struct view){});
    for (int64_t copy = 1; copy < copies; copy++)
        backend->ops->copy(backend, memory + copy * stride, memory, stride);
    return memory;
}

static void time_linear(const struct subject *subject, int64_t rows, int64_t inputs, int64_t outputs,
                        enum activation activation, enum quant quant) {
    struct backend *backend = subject->backend;
    struct matrix matrix = {.shape = {inputs, 1, {outputs}, .quant = quant}};
    int64_t bytes = round_up(backend->ops->matrix_bytes(&matrix.shape), OPS_ALIGNMENT);
    int64_t copies = WEIGHT_BYTES / bytes;
    char *memory = pack_copies(subject, &matrix, copies, bytes);

    struct linear_args args = {device_floats(subject, rows * outputs),
                               random_rows(subject, rows, inputs, true),
                               rows,
                               &matrix,
                               activation,
                               .narrow_in = true};
    double best = 0;
    TIME_BEST(best, rows < 32 ? 200 : 20,
              (matrix.packed = memory + run % copies * bytes, backend->ops->linear(backend, &args)))
    printf("%-6s %4lld x %4lld x %4lld   %6.1f GOP/s  %5.1f GB/s\n", quant ? quant_name(quant) : "linear",
           (long long)rows, (long long)inputs, (long long)outputs,
           2e-9 * (double)(rows * inputs * outputs) / best, 1e-9 * (double)bytes / best);
    release_all(subject);
}

// Keys and values for one span, and where their queries go.
struct storing {
    struct attention_layout layout;
    struct store_args args;
};

static struct storing prepare_store(const struct subject *subject, struct head_shape shape,
                                    struct span *span) {
    int64_t keys = span->rows;
    int64_t page_bytes = subject->backend->ops->page_bytes(&shape), count = ceil_div(keys, PAGE_TOKENS);
    int64_t width = (int64_t)shape.heads * shape.head_dim;
    int32_t *pages = HOST_ARRAY(int32_t, count);
    for (int32_t i = 0; i < count; i++)
        pages[i] = i;
    span->pages = pages;
    struct attention_layout layout = {
        shape, {device_bytes(subject, count * page_bytes), page_bytes}, span, .span_count = 1};
    struct store_args store = {
        device_floats(subject, keys * width),
        random_rows(subject, keys, (int64_t)(shape.heads + 2 * shape.kv_heads) * shape.head_dim, true),
        .rotation = random_rows(subject, keys, shape.head_dim, false)};
    return (struct storing){layout, store};
}

static void time_attention(const struct subject *subject, struct head_shape shape, int64_t rows,
                           int64_t keys) {
    struct backend *backend = subject->backend;
    struct span span = {keys, 0, keys, NULL};
    struct storing store = prepare_store(subject, shape, &span);
    int64_t width = (int64_t)shape.heads * shape.head_dim;
    double stored = 0, best = 0;
    TIME_BEST(stored, 5, backend->ops->store(backend, &store.layout, &store.args))

    span.rows = rows;
    float *out = device_floats(subject, rows * width);
    TIME_BEST(best, 20, backend->ops->attend(backend, &store.layout, out, store.args.queries))
    printf("attend %4lld x %4lld x %4d   %6.1f GOP/s  after a store of %.1f us\n", (long long)rows,
           (long long)keys, shape.head_dim, 4e-9 * (double)(rows * keys * width) / best, 1e6 * stored);
    release_all(subject);
}

enum {
    ROWS = 256,
    WIDTH = 2048,
};

static void time_inputs(const struct subject *subject) {
    enum {
        BYTES = ROWS * WIDTH * sizeof(float),
        SIDE = 16,
        LINE_BYTES = 3 * SIDE * ROWS,
        PAIRS = 64,
    };
    struct backend *backend = subject->backend;
    const struct ops *ops = backend->ops;
    float *host = random_floats(ROWS * WIDTH, 1), *out = device_floats(subject, ROWS * WIDTH);
    struct view source = {encode_as(DTYPE_BF16, host, ROWS * WIDTH, 0), DTYPE_BF16, WIDTH, 1};
    struct view table = {to_device(subject, source.data, BYTES / 2), DTYPE_BF16, WIDTH, 1};
    struct matrix matrix = {.shape = {WIDTH, 1, {ROWS}, .gated = false}};
    matrix.packed = device_bytes(subject, ops->matrix_bytes(&matrix.shape));
    PRINT_TIME("upload 2 MiB", ops->upload(backend, out, host, BYTES));
    PRINT_TIME("download 2 MiB", ops->download(backend, host, out, BYTES));
    PRINT_TIME("copy 1 MiB", ops->copy(backend, out, table.data, BYTES / 2));
    PRINT_TIME("load_rows 256 x 2048", ops->load_rows(backend, out, &source, ROWS, WIDTH));
    PRINT_TIME("pack 256 x 2048", ops->pack(backend, &matrix, &source, &(struct view){}));

    int32_t numbers[3 * ROWS];
    const uint8_t *corners[2 * ROWS];
    for (int i = 0; i < 3 * ROWS; i++)
        numbers[i] = random_below(ROWS);
    for (int i = 0; i < 2 * ROWS; i++)
        corners[i] = (const uint8_t *)host + i / 2 * 3 * SIDE;
    struct embed_args embed = {out, table, numbers, NULL, ROWS, WIDTH};
    struct patch_args patches = {out, corners, ROWS, LINE_BYTES, 2, SIDE, {1, 1, 1}, {0}};
    struct rope rope = {PAIRS, random_floats(PAIRS, 1), (const uint8_t[PAIRS]){0}, 1};
    PRINT_TIME("embed 256 x 2048", ops->embed(backend, &embed));
    PRINT_TIME("load_patches 256 x 1536", ops->load_patches(backend, &patches));
    PRINT_TIME("rotations 256 x 128", ops->rotations(backend, out, numbers, ROWS, &rope));
    release_all(subject);
}

static void time_experts(const struct subject *subject, const struct routing *routing, const float *spread) {
    enum {
        OUTPUTS = 768
    };
    struct backend *backend = subject->backend;
    struct matrix matrix = {.shape = {WIDTH, 1, {OUTPUTS}, .gated = false}};
    int64_t stride = round_up(backend->ops->matrix_bytes(&matrix.shape), OPS_ALIGNMENT);
    int64_t slots = (int64_t)ROWS * routing->per_row;
    pack_copies(subject, &matrix, routing->experts, stride);
    struct linear_args args = {device_floats(subject, slots * OUTPUTS),
                               spread,
                               slots,
                               &matrix,
                               .narrow_in = true,
                               .narrow_out = true};
    PRINT_TIME("linear_experts 2048 x 2048 x 768",
               backend->ops->linear_experts(backend, routing, &args, stride));
}

static void time_rows(const struct subject *subject) {
    enum {
        EXPERTS = 128,
        PER_ROW = 8,
        SLOTS = ROWS * PER_ROW,
    };
    struct backend *backend = subject->backend;
    const struct ops *ops = backend->ops;
    float *in = random_rows(subject, ROWS, WIDTH, false), *out = device_floats(subject, ROWS * WIDTH);
    struct norm norm = {random_rows(subject, 1, WIDTH, false), NULL, WIDTH, 1e-6f};
    struct move_args move = {out, in, WIDTH, WIDTH, .rows = ROWS, .width = WIDTH};
    PRINT_TIME("move 256 x 2048", ops->move(backend, &move));
    PRINT_TIME("norm 256 x 2048", ops->norm(backend, out, in, ROWS, &norm, true));

    struct routing routing = {EXPERTS, PER_ROW, device_bytes(subject, (EXPERTS + 1) * sizeof(int32_t)),
                              device_bytes(subject, SLOTS * sizeof(int32_t)), device_floats(subject, SLOTS)};
    struct route_args route = {device_floats(subject, SLOTS * WIDTH), out,
                               random_rows(subject, ROWS, EXPERTS, false), ROWS, WIDTH};
    PRINT_TIME("route 256 x 2048 to 8 of 128", ops->route(backend, &routing, &route));
    PRINT_TIME("combine 256 x 2048 from 8", ops->combine(backend, &routing, in, route.spread, ROWS, WIDTH));
    if (ops->linear_experts)
        time_experts(subject, &routing, route.spread);
    release_all(subject);
}

static void time_pick(const struct subject *subject, const char *name, struct pick pick) {
    enum {
        PICKS = 16,
        TOKENS = 151936,
    };
    struct pick picks[PICKS];
    pick.token = PICK_DRAW;
    pick.token_limit = TOKENS;
    for (pick.row = 0; pick.row < PICKS; pick.row++)
        picks[pick.row] = pick;
    struct pick_args args = {floats_to_device(subject, random_floats(PICKS * TOKENS, 4), PICKS * TOKENS),
                             TOKENS,
                             picks,
                             PICKS,
                             pinned_bytes(subject, PICKS * sizeof(struct pick_result)),
                             device_bytes(subject, PICKS * sizeof(int32_t))};
    PRINT_TIME(name, subject->backend->ops->pick(subject->backend, &args));
    release_all(subject);
}

void time_operations(const struct subject *subject) {
    printf("%s %s\n", subject->tier, subject->precision);
    const int64_t rows[] = {1, 2, 3, 4, 8, 16, 64, 256};
    for (enum quant quant = QUANT_NONE; quant <= (subject->is_float32 ? QUANT_NONE : QUANT_Q4); quant++) {
        for (size_t i = 0; i < COUNT_OF(rows); i++)
            time_linear(subject, rows[i], 2048, 6144, ACTIVATION_NONE, quant);
        time_linear(subject, 256, 6144, 2048, ACTIVATION_NONE, quant);
        time_linear(subject, 512, 1024, 4096, ACTIVATION_GELU_TANH, quant);
        time_linear(subject, 400, 4096, 1024, ACTIVATION_NONE, quant);
    }
    time_attention(subject, (struct head_shape){16, 16, 64}, 512, 4096);
    time_attention(subject, (struct head_shape){16, 16, 80}, 400, 1200);
    time_attention(subject, (struct head_shape){16, 8, 128}, 256, 1024);
    time_attention(subject, (struct head_shape){16, 8, 128}, 1, 1024);
    time_inputs(subject);
    time_rows(subject);
    time_pick(subject, "pick 16 x 151936, greedy", (struct pick){.top_count = -1});
    time_pick(subject, "pick 16 x 151936, sampled, scored", (struct pick){.temperature = 1, .top_p = 1});
    time_pick(subject, "pick 16 x 151936, top-k and top-p",
              (struct pick){.top_count = -1, .temperature = 0.7f, .top_k = 20, .top_p = 0.8f});
    time_pick(subject, "pick 16 x 151936, top-p",
              (struct pick){.top_count = -1, .temperature = 4, .top_p = 0.95f});
    expect(subject, true, "no operation failed");
}

static void print_rate(const char *name, int64_t a, int64_t b, int64_t c, double operations, double seconds) {
    printf("%-15s %4lld x %4lld x %4lld   %6.1f GOP/s  %9.1f us\n", name, (long long)a, (long long)b,
           (long long)c, 1e-9 * operations / seconds, 1e6 * seconds);
}

static void time_product_gradients(const struct subject *subject, int64_t rows, int64_t inputs,
                                   int64_t outputs) {
    enum {
        RUNS = 4 // each on weights of its own
    };
    struct backend *backend = subject->backend;
    const struct training_ops *ops = backend->ops->training;
    struct matrix matrix = {.shape = {inputs, 1, {outputs}, .gated = false}};
    int64_t bytes = round_up(backend->ops->matrix_bytes(&matrix.shape), OPS_ALIGNMENT);
    char *memory = pack_copies(subject, &matrix, RUNS, bytes);
    float *dsums = random_rows(subject, rows, outputs, false), *din = device_floats(subject, rows * inputs);
    double best = 0, operations = 2 * (double)(rows * inputs * outputs);
    TIME_BEST(best, RUNS,
              (matrix.packed = memory + run * bytes,
               ops->linear_backward(backend, din, dsums, rows, &matrix, false)))
    print_rate("linear_backward", rows, inputs, outputs, operations, best);
    struct outer_args outer = {
        device_floats(subject, outputs * inputs),
        view_of_rows(backend->ops, dsums, outputs, false),
        view_of_rows(backend->ops, random_rows(subject, rows, inputs, true), inputs, true),
        rows,
        outputs,
        inputs,
        1,
    };
    ops->zero(backend, outer.out, outputs * inputs);
    TIME_BEST(best, RUNS, ops->outer(backend, &outer))
    print_rate("outer", rows, inputs, outputs, operations, best);
    release_all(subject);
}

// The operations counted are those of five products, on the keys that are seen.
static void time_attention_gradient(const struct subject *subject, struct head_shape shape, int64_t rows,
                                    bool is_causal) {
    struct backend *backend = subject->backend;
    struct span span = {rows, 0, is_causal ? 0 : rows, NULL};
    struct storing store = prepare_store(subject, shape, &span);
    int64_t width = (int64_t)shape.heads * shape.head_dim, pages = ceil_div(rows, PAGE_TOKENS);
    int64_t stride = (int64_t)PAGE_TOKENS * 2 * shape.kv_heads * shape.head_dim;
    float *out = device_floats(subject, rows * width);
    struct attend_backward_args args = {device_floats(subject, rows * width),
                                        {random_rows(subject, pages, stride, false), stride},
                                        random_rows(subject, rows, width, false),
                                        out,
                                        store.args.queries};
    backend->ops->store(backend, &store.layout, &store.args);
    backend->ops->attend(backend, &store.layout, out, args.queries);
    double best = 0;
    TIME_BEST(best, 3, backend->ops->training->attend_backward(backend, &store.layout, &args))
    print_rate("attend_backward", rows, shape.heads, shape.head_dim,
               (is_causal ? 5 : 10) * (double)(rows * rows * width), best);
    release_all(subject);
}

static void time_training_rows(const struct subject *subject) {
    enum {
        COUNT = ROWS * WIDTH
    };
    struct backend *backend = subject->backend;
    const struct training_ops *ops = backend->ops->training;
    float *a = random_rows(subject, 2 * ROWS, WIDTH, false), *b = random_rows(subject, ROWS, WIDTH, false),
          *c = random_rows(subject, ROWS, WIDTH, false), *d = device_floats(subject, COUNT);
    struct norm norm = {c, NULL, WIDTH, 1e-6f};
    struct activation_args activation = {a, d, b, ROWS, WIDTH, ACTIVATION_SILU, true};
    struct logits_args logits = {a,     (int32_t[4]){0}, (float[4]){1, 1, 1, 1}, .rows = 4, COUNT / 4, 1,
                                 COUNT, {-1, -1}};
    struct adamw_args adamw = {b, a, c, d, COUNT, 1e-4, 0.9, 0.999, 1e-8, 0.01, 1, 1};
    struct matrix matrix = {.shape = {WIDTH, 1, {ROWS}, .gated = false}};
    matrix.packed = device_bytes(subject, backend->ops->matrix_bytes(&matrix.shape));
    PRINT_TIME("activation_backward 256 x 2048", ops->activation_backward(backend, &activation));
    PRINT_TIME("norm_backward 256 x 2048",
               ops->norm_backward(backend, a, b, c, ROWS, &norm, (struct norm_gradient){}));
    PRINT_TIME("logits_backward 4 x 131072", ops->logits_backward(backend, &logits));
    PRINT_TIME("zero 256 x 2048", ops->zero(backend, d, COUNT));
    PRINT_TIME("adamw 256 x 2048", ops->adamw(backend, &adamw));
    PRINT_TIME("repack 256 x 2048", ops->repack(backend, &matrix, &(struct view){b, DTYPE_F32, WIDTH, 1},
                                                &(struct view){}, DTYPE_BF16));
    release_all(subject);
}

void time_training(const struct subject *subject) {
    printf("%s %s, training\n", subject->tier, subject->precision);
    time_product_gradients(subject, 200, 2048, 6144);
    time_product_gradients(subject, 700, 6144, 2048);
    time_product_gradients(subject, 64, 2048, 6144);
    time_product_gradients(subject, 700, 2048, 16);
    time_product_gradients(subject, 700, 16, 6144);
    time_attention_gradient(subject, (struct head_shape){2, 2, 64}, 4096, false);
    time_attention_gradient(subject, (struct head_shape){16, 8, 128}, 700, true);
    time_training_rows(subject);
    expect(subject, true, "no operation failed");
}
