// Times every tile of the CUDA back end on the shapes of Qwen3-VL-8B and 30B-A3B, beside the one that it
// chooses. Nothing here passes or fails on time.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "ops/cuda/controls.h"
#include "ops/product.h"

// Weights come from memory, not from a cache, as they do in a model.
#define WEIGHT_BYTES ((int64_t)2560 << 20)
#define BUFFER_BYTES ((int64_t)1 << 30)

enum {
    LAUNCHES = 16,
    NOISE_VALUES = 1 << 22,
    EXPERTS = 128,
    PER_ROW = 8,
};

struct bench {
    struct backend *backend;
    char *weights;
    float *in, *out;
    void (*launch)(const struct bench *bench, int index);

    struct linear_args linear;
    struct routing routing; // of no experts for a dense product
    struct attention_layout attention;
};

static void *alloc_noise(const struct subject *subject, int64_t bytes) {
    struct backend *backend = subject->backend;
    const int64_t piece = 2 * NOISE_VALUES;
    char *memory = backend->ops->alloc(backend, bytes);
    if (!memory)
        abort();
    backend->ops->upload(backend, memory,
                         encode_as(DTYPE_BF16, random_floats(NOISE_VALUES, 0.3f), NOISE_VALUES, 0), piece);
    for (int64_t at = piece; at < bytes; at += piece)
        backend->ops->copy(backend, memory + at, memory, piece);
    return memory;
}

// The third run is a graph's replay. Prints microseconds for each launch, and returns seconds.
static double time_setting(const struct bench *bench, struct cuda_tuning tuning) {
    struct backend *backend = bench->backend;
    struct error err;
    double best = INFINITY;
    cuda_tune(backend, tuning);
    for (int run = 0; run < 4 && (run == 0 || best < 2e-3); run++) {
        for (int i = 0; i < LAUNCHES; i++)
            bench->launch(bench, i);
        double start = clock_seconds();
        if (!backend_finish(backend, &err)) {
            printf("\n%s\n", err.message);
            exit(1);
        }
        best = fmin(best, (clock_seconds() - start) / LAUNCHES);
    }
    printf(" %6.1f", best * 1e6);
    return best;
}

static void launch_product(const struct bench *bench, int index) {
    struct backend *backend = bench->backend;
    struct linear_args args = bench->linear;
    struct matrix matrix = *args.matrix;
    int64_t stride = round_up(backend->ops->matrix_bytes(&matrix.shape), OPS_ALIGNMENT);
    int64_t bytes = stride * MAX(bench->routing.experts, 1);
    matrix.packed = bench->weights + index % (WEIGHT_BYTES / bytes) * bytes;
    args.matrix = &matrix;
    if (bench->routing.experts)
        backend->ops->linear_experts(backend, &bench->routing, &args, stride);
    else
        backend->ops->linear(backend, &args);
}

struct product_case {
    const char *name;
    int64_t inputs, outputs;
    enum activation activation;
    bool is_tower, has_experts, adds;
    enum quant quant;
};

static void time_product(const struct subject *subject, struct bench bench, const struct product_case *test,
                         int64_t rows) {
    bool is_gated = test->activation == ACTIVATION_SILU;
    struct matrix matrix = {
        {test->inputs, 1 + is_gated, {test->outputs, test->outputs}, .gated = is_gated, .quant = test->quant},
        .has_bias = test->is_tower};
    if (test->has_experts) {
        bench.routing = (struct routing){EXPERTS, PER_ROW, device_bytes(subject, 4 * (EXPERTS + 1)),
                                         device_bytes(subject, 4 * PER_ROW * rows),
                                         device_floats(subject, PER_ROW * rows)};
        float *scores = floats_to_device(subject, random_floats(rows * EXPERTS, 1), rows * EXPERTS);
        bench.backend->ops->route(bench.backend, &bench.routing,
                                  &(struct route_args){bench.out, bench.in, scores, rows, 8});
    }
    bench.launch = launch_product;
    bench.linear = (struct linear_args){bench.out,
                                        bench.in,
                                        rows * (test->has_experts ? PER_ROW : 1),
                                        &matrix,
                                        test->activation,
                                        test->adds,
                                        .narrow_in = true,
                                        .narrow_out = !test->adds && test->outputs < 100000};
    printf("%-12s %5lld", test->name, (long long)rows);
    double seconds = time_setting(&bench, (struct cuda_tuning){});
    time_setting(&bench, (struct cuda_tuning){.no_library = true});
    printf(" %4.0f |",
           2e-12 * (double)(bench.linear.rows * test->inputs * matrix_rows(&matrix.shape)) / seconds);
    int64_t each = test->has_experts ? rows * PER_ROW / EXPERTS : rows;
    for (int tile = 1; tile <= cuda_product_tiles(); tile++) {
        if (cuda_product_tile_rows(tile) * 8 >= MIN(each, 1024))
            time_setting(&bench, (struct cuda_tuning){.product_tile = tile});
        else
            printf(" %6s", "-");
    }
    putchar('\n');
    release_all(subject);
}

static void time_products(const struct subject *subject, struct bench bench) {
    static const struct product_case cases[] = {
        {"8B qkv", 4096, .outputs = 6144},
        {"8B output", 4096, 4096, .adds = true},
        {"8B up", 4096, 12288, .activation = ACTIVATION_SILU},
        {"8B down", 12288, 4096, .adds = true},
        {"8B head", 4096, .outputs = 151936},
        {"8B up q8", 4096, 12288, ACTIVATION_SILU, .quant = QUANT_Q8},
        {"8B up q4", 4096, 12288, ACTIVATION_SILU, .quant = QUANT_Q4},
        {"8B down q8", 12288, 4096, .adds = true, .quant = QUANT_Q8},
        {"8B down q4", 12288, 4096, .adds = true, .quant = QUANT_Q4},
        {"30B up q4", 2048, 768, ACTIVATION_SILU, .has_experts = true, .quant = QUANT_Q4},
        {"30B qkv", 2048, .outputs = 5120},
        {"30B output", 4096, 2048, .adds = true},
        {"30B router", 2048, .outputs = 128},
        {"30B up", 2048, 768, ACTIVATION_SILU, .has_experts = true},
        {"30B down", 768, 2048, .has_experts = true},
        {"tower qkv", 1152, 3456, .is_tower = true},
        {"tower output", 1152, 1152, .is_tower = true, .adds = true},
        {"tower up", 1152, 4304, ACTIVATION_GELU_TANH, .is_tower = true},
        {"tower down", 4304, 1152, .is_tower = true, .adds = true},
    };
    const int64_t row_counts[] = {1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096};
    printf("microseconds  rows chosen   ours TF/s |");
    for (int tile = 1; tile <= cuda_product_tiles(); tile++)
        printf(" %6d", tile);
    putchar('\n');
    for (const struct product_case *test = cases; test < cases + COUNT_OF(cases); test++)
        for (const int64_t *rows = row_counts; rows < row_counts + COUNT_OF(row_counts); rows++)
            if (test->is_tower ? *rows >= 512 : test->outputs < 100000 || *rows <= 256)
                time_product(subject, bench, test, *rows);
}

static void launch_attention(const struct bench *bench, int index) {
    struct attention_layout layout = bench->attention;
    layout.is_repeated = index > 0;
    layout.cache.base = bench->weights + index % 4 * (WEIGHT_BYTES / 4);
    bench->backend->ops->attend(bench->backend, &layout, bench->out, bench->in);
}

static void time_attention(const struct subject *subject, struct bench bench, struct head_shape shape,
                           int count, struct span span) {
    int64_t keys = span.first_key + span.rows, each = ceil_div(keys, PAGE_TOKENS);
    int32_t *pages = HOST_ARRAY(int32_t, count *each);
    struct span *spans = HOST_ARRAY(struct span, count);
    for (int32_t i = 0; i < count * each; i++)
        pages[i] = i;
    for (int i = 0; i < count; i++)
        spans[i] = (struct span){span.rows, span.first_key, span.keys, pages + i * each};
    bench.launch = launch_attention;
    bench.attention =
        (struct attention_layout){shape, {NULL, bench.backend->ops->page_bytes(&shape)}, spans, count, false};
    printf("%3d x %5lld rows, %5lld keys, %2d/%2d heads of %3d", count, (long long)span.rows, (long long)keys,
           shape.heads, shape.kv_heads, shape.head_dim);
    double seen = span.keys ? (double)keys : (double)keys - (double)(span.rows - 1) / 2;
    double seconds = time_setting(&bench, (struct cuda_tuning){});
    printf(" %4.0f TF/s %4.0f GB/s |",
           4e-12 * seen * (double)(count * span.rows * shape.heads * shape.head_dim) / seconds,
           4e-9 * (double)(count * keys * shape.kv_heads * shape.head_dim) / seconds);
    for (int tile = 1; span.rows > 1 && tile <= cuda_attention_tiles(); tile++)
        time_setting(&bench, (struct cuda_tuning){.attention_tile = tile});
    putchar('\n');
    release_all(subject);
}

static void time_attentions(const struct subject *subject, struct bench bench) {
    const struct head_shape decoder = {32, 8, 128}, towers[] = {{16, 16, 72}, {16, 16, 64}};
    for (int i = 0; i < 6; i++) {
        int64_t patches = (int64_t[]){784, 4096, 16384}[i % 3];
        time_attention(subject, bench, towers[i / 3], 1, (struct span){patches, .keys = patches});
    }
    time_attention(subject, bench, decoder, 32, (struct span){.rows = 221});
    time_attention(subject, bench, decoder, 8, (struct span){.rows = 1024});
    time_attention(subject, bench, decoder, 1, (struct span){.rows = 4096});
    time_attention(subject, bench, decoder, 1, (struct span){4096, .first_key = 12288});
    for (int i = 0; i < 6; i++)
        time_attention(subject, bench, decoder, (int[]){1, 1, 1, 1, 32, 256}[i],
                       (struct span){1, .first_key = (int[]){100, 500, 1000, 16000, 2000, 350}[i]});
}

void time_cuda_operations(const struct subject *subject) {
    struct backend *backend = subject->backend;
    if (subject->is_float32)
        return;
    struct bench bench = {backend, alloc_noise(subject, WEIGHT_BYTES), alloc_noise(subject, BUFFER_BYTES),
                          .out = alloc_noise(subject, BUFFER_BYTES)};
    // Packing a quantised matrix gives the back end its room to expand them.
    weights_make(subject, &(struct linear_case){.shape = {1, 1, {1}, .quant = QUANT_Q8}}, NULL, 1);
    time_attentions(subject, bench);
    time_products(subject, bench);
    backend->ops->free(backend, bench.weights);
    backend->ops->free(backend, bench.in);
    backend->ops->free(backend, bench.out);
}
