// Times the heavy operations on Qwen3-VL-2B's shapes. Nothing here passes or fails on time.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "ops/harness.h"

// Weights come from memory, not from a cache, as they do in a model.
#define WEIGHT_BYTES ((int64_t)400 << 20)

static void time_linear(const struct subject *subject, int64_t rows, int64_t inputs, int64_t outputs,
                        enum activation activation) {
    struct backend *backend = subject->backend;
    struct matrix matrix = {.shape = {inputs, 1, {outputs}, false}};
    int64_t bytes = backend->ops->matrix_bytes(&matrix.shape), copies = WEIGHT_BYTES / bytes;
    char *memory = backend->ops->alloc(backend, copies * bytes);
    if (!memory)
        abort();
    matrix.packed = memory;
    backend->ops->pack(backend, &matrix,
                       &(struct view){random_floats(outputs * inputs, 1), DTYPE_F32, inputs, 1},
                       &(struct view){0});
    for (int64_t copy = 1; copy < copies; copy++)
        backend->ops->copy(backend, memory + copy * bytes, memory, bytes);

    struct linear_args args = {guarded_floats(rows * outputs), random_floats(rows * inputs, 1), rows, &matrix,
                               .activation = activation};
    double best = INFINITY;
    for (int64_t run = 0, stop = rows < 32 ? 200 : 20; run < stop; run++) {
        matrix.packed = memory + run % copies * bytes;
        double start = clock_seconds();
        backend->ops->linear(backend, &args);
        best = fmin(best, clock_seconds() - start);
    }
    printf("linear %4lld x %4lld x %4lld   %6.1f GOP/s  %5.1f GB/s\n", (long long)rows, (long long)inputs,
           (long long)outputs, 2e-9 * (double)(rows * inputs * outputs) / best, 1e-9 * (double)bytes / best);
    backend->ops->free(backend, memory);
    release_all(subject);
}

static void time_attention(const struct subject *subject, struct head_shape shape, int64_t rows,
                           int64_t keys) {
    struct backend *backend = subject->backend;
    int64_t page_bytes = backend->ops->page_bytes(&shape), count = ceil_div(keys, PAGE_TOKENS);
    int64_t width = (int64_t)shape.heads * shape.head_dim;
    int32_t *pages = guarded(count * 4);
    for (int32_t i = 0; i < count; i++)
        pages[i] = i;
    struct span span = {keys, 0, keys, pages};
    struct attention_layout layout = {shape, {guarded(count * page_bytes), page_bytes}, &span, 1};
    struct store_args store = {guarded_floats(keys * width), random_floats(keys * 3 * width, 1),
                               .rotation = random_floats(keys * shape.head_dim, 1)};
    backend->ops->store(backend, &layout, &store);

    span.rows = rows;
    float *out = guarded_floats(rows * width);
    double best = INFINITY;
    for (int run = 0; run < 20; run++) {
        double start = clock_seconds();
        backend->ops->attend(backend, &layout, out, store.queries);
        best = fmin(best, clock_seconds() - start);
    }
    printf("attend %4lld x %4lld x %4d   %6.1f GOP/s\n", (long long)rows, (long long)keys, shape.head_dim,
           4e-9 * (double)(rows * keys * width) / best);
    release_all(subject);
}

void time_operations(const struct subject *subject) {
    printf("%s %s\n", subject->tier, subject->is_float32 ? "float32" : "int16");
    const int64_t rows[] = {1, 2, 3, 4, 8, 16, 64, 256};
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        time_linear(subject, rows[i], 2048, 6144, ACTIVATION_NONE);
    time_linear(subject, 256, 6144, 2048, ACTIVATION_NONE);
    time_linear(subject, 512, 1024, 4096, ACTIVATION_GELU_TANH);
    time_linear(subject, 400, 4096, 1024, ACTIVATION_NONE);
    time_attention(subject, (struct head_shape){16, 16, 64}, 512, 4096);
    time_attention(subject, (struct head_shape){16, 16, 80}, 400, 1200);
    time_attention(subject, (struct head_shape){16, 8, 128}, 256, 1024);
    time_attention(subject, (struct head_shape){16, 8, 128}, 1, 1024);
}
