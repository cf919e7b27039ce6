// The operation table: all that the model asks of a back end. Operations know no model.
//
// `float *` arguments are row-major device memory unless marked "host". Index arrays and spans are
// host memory that is read during the call. Only `alloc` can fail.
//
// Every output row is a function of its own inputs alone. Its summation order follows from the
// weight's shape and from absolute key positions, never from the number of rows or threads.
#pragma once

#include "base/dtype.h"
#include "base/error.h"

enum {
    PAGE_TOKENS = 32,
    OPS_MAX_INPUTS = 1 << 17,
    OPS_MAX_HEAD_DIM = 256,
    MATRIX_MAX_PARTS = 3,
};

struct backend;

// A weight's source: borrowed host memory in a checkpoint's type, possibly unaligned. Strides count elements.
struct view {
    const void *data;
    enum dtype dtype;
    int64_t row_stride, column_stride;
};

// One or more weights with the same input, stacked so that one product serves them all.
struct matrix_shape {
    int64_t inputs;
    int parts;
    int64_t part_rows[MATRIX_MAX_PARTS];
    bool gated; // two equal parts, gate then up, which give one output: activation(gate) * up
};

struct matrix {
    struct matrix_shape shape;
    void *packed; // matrix_bytes of device memory, laid out as the back end likes
};

static inline int64_t matrix_rows(const struct matrix_shape *shape) {
    int64_t rows = 0;
    for (int part = 0; part < shape->parts; part++)
        rows += shape->part_rows[part];
    return rows;
}

static inline int64_t matrix_outputs(const struct matrix_shape *shape) {
    return matrix_rows(shape) / (shape->gated ? 2 : 1);
}

enum activation {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_QUICK_GELU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU_ERF,
};

// What an adapter does to one row of a product, before the bias: it becomes gains * (product + addend).
// Each is [matrix_rows], or NULL. The addend may be the row's own output.
struct row_change {
    const float *addend, *gains;
};

// out = activation(in * matrix^T + bias), or out += that.
struct linear_args {
    float *out;      // [rows][outputs]
    const float *in; // [rows][inputs]
    int64_t rows;
    const struct matrix *matrix;
    enum activation activation;
    bool add;
    const struct row_change *changes; // host; one for each row, or NULL
};

// RMSNorm, or LayerNorm when there is a bias.
struct norm {
    float *weight, *bias; // [width]
    int64_t width;
    float eps;
};

// to[to_index[i]] = scales[i] * from[from_index[i]], or += that. A NULL index means i, and NULL
// scales mean 1. No row is written twice, and the two sides do not overlap.
struct move_args {
    float *to;
    const float *from;
    int64_t to_stride, from_stride;
    const int32_t *to_index, *from_index;
    const float *scales; // host
    int64_t rows, width;
    bool add;
};

struct head_shape {
    int heads, kv_heads, head_dim;
};

// One layer's keys and values: page p is the page_bytes at base + p * page_stride.
struct kv_layer {
    void *base;
    int64_t page_stride;
};

// Consecutive rows that belong to one sequence. A list of spans covers rows 0, 1, 2... in order.
struct span {
    int64_t rows;
    int64_t first_key;    // the first row's own place in the sequence
    int64_t keys;         // each row sees this many keys; 0 means up to and including its own
    const int32_t *pages; // key k is in slot k % PAGE_TOKENS of pages[k / PAGE_TOKENS]
};

struct attention_layout {
    struct head_shape shape;
    struct kv_layer cache;
    const struct span *spans;
    int64_t span_count;
};

struct head_norms {
    struct norm query, key;
};

// Normalises and rotates each query and key head, and writes keys and values to the cache.
struct store_args {
    float *queries;        // [rows][heads][head_dim]
    const float *qkv;      // [rows][heads + 2 * kv_heads][head_dim]
    const float *rotation; // [rows][head_dim]: cosines, then sines; dimension i pairs with i + head_dim / 2
    const struct head_norms *norms; // host; one for each span, or NULL
};

// log(sum(exp(x))) is max + log_sum. They stay apart because their sum would lose bits.
struct normalizer {
    float max, log_sum;
};

struct ops {
    // Memory is aligned for any operation, holds no defined values, and is touched lazily.
    void *(*alloc)(struct backend *backend, int64_t bytes);
    void (*free)(struct backend *backend, void *memory); // accepts NULL
    // Host to device, device to host, or within the device.
    void (*copy)(struct backend *backend, void *to, const void *from, int64_t bytes);
    // Copies one row of a source to the device, as float32.
    void (*load_row)(struct backend *backend, float *to, const struct view *from, int64_t row, int64_t width);

    int64_t (*matrix_bytes)(const struct matrix_shape *shape);
    // A pure function of the sources, which come one for each part. A bias's data may be NULL.
    void (*pack)(struct backend *backend, const struct matrix *matrix, const struct view *weights,
                 const struct view *biases);
    void (*linear)(struct backend *backend, const struct linear_args *args);

    void (*norm)(struct backend *backend, float *out, const float *in, int64_t rows, const struct norm *norm);
    void (*move)(struct backend *backend, const struct move_args *args);
    // `out` is host memory. A row with NaN or +infinity gives a log_sum of NaN.
    void (*normalizers)(struct backend *backend, struct normalizer *out, const float *logits, int64_t rows,
                        int64_t width);

    int64_t (*page_bytes)(const struct head_shape *shape);
    void (*store)(struct backend *backend, const struct attention_layout *layout,
                  const struct store_args *args);
    // Softmax attention over the cache; both arrays are [rows][heads][head_dim]. A slot that a row
    // does not see adds nothing to it, whatever the slot holds.
    void (*attend)(struct backend *backend, const struct attention_layout *layout, float *out,
                   const float *queries);
};

// Each back end's own state starts with this.
struct backend {
    const struct ops *ops;
    void (*destroy)(struct backend *backend);
};

static inline float *backend_alloc_floats(struct backend *backend, int64_t count) {
    return backend->ops->alloc(backend, count * (int64_t)sizeof(float));
}

static inline void backend_destroy(struct backend *backend) {
    if (backend)
        backend->destroy(backend);
}
