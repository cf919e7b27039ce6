// The operation table: all that the model asks of a back end. Operations know no model.
//
// `float *` arguments are row-major device memory unless marked "host". Index arrays and spans are
// host memory that is read during the call.
//
// Operations run in order, but a device runs them some time after the call. A failure there is kept,
// makes all later operations do nothing, and is reported by `wait`.
//
// "Narrow" rows pass from one operation to the next in the back end's `narrow_type`. Each starts where
// a row of floats would, so they are sized, sliced and moved as floats are.
//
// Every output row is a function of its own inputs alone. Its summation order follows from the
// weight's shape and from absolute key positions, never from the number of rows or threads.
#pragma once

#include <stddef.h>

#include "base/dtype.h"
#include "base/error.h"
#include "ops/picks.h"

enum {
    PAGE_TOKENS = 32,
    OPS_ALIGNMENT = 256, // of packed matrices, KV layers and whole buffers within an allocation
    OPS_MAX_INPUTS = 1 << 17,
    OPS_MAX_HEAD_DIM = 256,
    OPS_MAX_EXPERTS = 1024,
    OPS_MAX_EXPERTS_PER_ROW = 32,
    OPS_MAX_ROUTED_ROWS = 1 << 20,
    MATRIX_MAX_PARTS = 3,
    SLICE_OUTPUTS = 16,
    ALL_REPLICAS = -1,
};

struct backend;

// A weight's source: borrowed host memory in a checkpoint's type, possibly unaligned. Strides count elements.
struct view {
    const void *data;
    enum dtype dtype;
    int64_t row_stride, column_stride;
};

// How coarsely a matrix is packed. The layout is each back end's own.
enum quant {
    QUANT_NONE,
    QUANT_Q8,
    QUANT_Q4,
    QUANT_Q6, // not a user's choice; a back end may pack it as QUANT_Q8
};

// "q8" or "q4", or NULL for none.
static inline const char *quant_name(enum quant quant) {
    return quant == QUANT_Q8 ? "q8" : quant == QUANT_Q4 ? "q4" : NULL;
}

// One or more weights with the same input, stacked so that one product serves them all.
struct matrix_shape {
    int64_t inputs;
    int parts;
    int64_t part_rows[MATRIX_MAX_PARTS];
    bool gated;       // two equal parts, gate then up, which give one output: activation(gate) * up
    bool is_whole;    // too small to be worth splitting among ranks
    enum quant quant; // never with float32 arithmetic
};

struct matrix {
    struct matrix_shape shape;
    void *packed; // matrix_bytes of device memory, laid out as the back end likes
    // NULL, unless `packed` is from alloc_host. Then it is device memory that products stream the matrix
    // through: matrix_bytes rounded up to OPS_ALIGNMENT, times the experts if it is an expert's.
    void *window;
    bool has_bias; // set by `pack`
    // NULL, unless this is a slice of a matrix: then `pack` reads here what measure_columns gave for all of
    // it.
    const int64_t *column_sums;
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
    bool narrow_in, narrow_out;       // a narrow output cannot be added to, nor be an addend
    // Both are 0, unless the matrix is a slice: the outputs from `first_output` on, which is a multiple of
    // SLICE_OUTPUTS, of a matrix that has `all_outputs`. `out` and the changes are then laid out for all.
    int64_t first_output, all_outputs;
};

// Where a mixture of experts sends its rows. A row has one slot for each of its experts, and slots are
// sorted by expert, then by row.
struct routing {
    int experts, per_row;
    int32_t *starts; // [experts + 1], on the device: each expert's first slot
    int32_t *slots;  // [rows][per_row], on the device, in the order of the experts' numbers
    float *shares;   // [rows][per_row]
};

// Gives each row the experts that score highest, with a softmax over those scores as their shares.
// Ties go to the lower number. A NaN score gives NaN shares, on valid experts.
struct route_args {
    float *spread;       // [slots][width], narrow: each slot's row of `in`
    const float *in;     // [rows][width], narrow
    const float *scores; // [rows][experts]
    int64_t rows, width;
};

// Looks rows up in a table, as float32.
struct embed_args {
    float *out;            // [rows][width]
    struct view table;     // in device memory, with a column stride of 1
    const int32_t *tokens; // a negative one stands for drawn[~token]
    const int32_t *drawn;  // on the device; see pick_args
    int64_t rows, width;
};

// Pair j of a head turns by position[axis[j]] * frequency[j], rounded to float32 as it was in training.
struct rope {
    int pairs;
    const float *frequency; // host
    const uint8_t *axis;    // host
    float gain;             // of cosines and sines
};

// Cuts squares out of RGB pictures. A value is byte * scale[channel] - offset[channel].
struct patch_args {
    float *out;                    // [rows][3][frames][side][side], narrow
    const uint8_t *const *corners; // host, [rows][frames]: each square's first pixel
    int64_t rows, line_bytes;
    int frames, side;
    float scale[3], offset[3];
};

// RMSNorm, or LayerNorm when there is a bias.
struct norm {
    float *weight, *bias; // [width]
    int64_t width;
    float eps;
};

// to[to_index[i]] = scales[i] * from[from_index[i]], or += that. A NULL index means i, and NULL
// scales mean 1. No row is written twice, and the two sides do not overlap. Narrow rows may be moved,
// but not scaled or added.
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
    bool is_repeated; // the shape, spans and their pages are as in the last call, which a back end may reuse
};

struct head_norms {
    struct norm query, key;
};

// Normalises and rotates each query and key head, and writes keys and values to the cache.
struct store_args {
    float *queries;        // [rows][heads * head_dim], narrow
    const float *qkv;      // [rows][(heads + 2 * kv_heads) * head_dim], narrow
    const float *rotation; // [rows][head_dim]: cosines, then sines; dimension i pairs with i + head_dim / 2
    const struct head_norms *norms; // host; one for each span, or NULL
};

struct ops {
    // It has memory of its own and runs behind the host, and work that recurs exactly is cheaper to issue.
    bool is_device;
    enum dtype narrow_type;
    // Both are 0, unless other processes run the operations (ranks/cluster.h): `replicas` groups of `ranks`.
    // The host can then read no memory in place, but for the results that operations leave it.
    int ranks, replicas;
    // NULL without replicas. From now on, only this one runs the calling thread's operations, and only it has
    // the memory that the thread allocates. A thread starts with ALL_REPLICAS.
    void (*use_replica)(struct backend *backend, int replica);

    const struct training_ops *training; // training.h

    // Memory holds no defined values. Both return NULL when there is none, which is no lasting failure.
    void *(*alloc)(struct backend *backend, int64_t bytes);
    void *(*alloc_host)(struct backend *backend, int64_t bytes); // the host and operations may both use it
    // Both accept NULL, and take effect after the operations so far. Any thread may call `free`.
    void (*free)(struct backend *backend, void *memory);
    void (*free_host)(struct backend *backend, void *memory);

    // Starts the operations so far, and returns a ticket for them.
    int64_t (*submit)(struct backend *backend);
    bool (*wait)(struct backend *backend, int64_t ticket, struct error *err);

    void (*upload)(struct backend *backend, void *to, const void *from, int64_t bytes);
    // Waits for the operations so far. After a failure it gives zeros.
    void (*download)(struct backend *backend, void *to, const void *from, int64_t bytes);
    void (*copy)(struct backend *backend, void *to, const void *from, int64_t bytes); // within the device
    // Uploads the first rows of a source, as float32.
    void (*load_rows)(struct backend *backend, float *to, const struct view *from, int64_t rows,
                      int64_t width);
    void (*load_patches)(struct backend *backend, const struct patch_args *args);
    void (*embed)(struct backend *backend, const struct embed_args *args);

    // This and page_bytes are for one rank's slice; see ops/slices.h.
    int64_t (*matrix_bytes)(const struct matrix_shape *shape);
    // NULL, unless a row's packed form depends on the other rows. It then adds a slice's share to
    // sums[inputs], on the host, as if the weights had first been rounded to `dtype`. Any split gives the
    // same sums.
    void (*measure_columns)(struct backend *backend, int64_t *sums, const struct matrix_shape *shape,
                            const struct view *weights, enum dtype dtype);

    // A pure function of the sources, which come one for each part. A bias's data may be NULL.
    void (*pack)(struct backend *backend, struct matrix *matrix, const struct view *weights,
                 const struct view *biases);
    void (*linear)(struct backend *backend, const struct linear_args *args);

    void (*route)(struct backend *backend, const struct routing *routing, const struct route_args *args);
    // `linear` on every slot, with its expert's matrix, which is `matrix_stride` bytes after the one before.
    // The same bits as one `linear` for each expert, so it may be NULL. It takes no changes, and narrow
    // input.
    void (*linear_experts)(struct backend *backend, const struct routing *routing,
                           const struct linear_args *args, int64_t matrix_stride);
    // Adds share * slot to each row of `out`, for its slots in order. `slots` is [slots][width], narrow.
    void (*combine)(struct backend *backend, const struct routing *routing, float *out, const float *slots,
                    int64_t rows, int64_t width);

    void (*norm)(struct backend *backend, float *out, const float *in, int64_t rows, const struct norm *norm,
                 bool narrow_out);
    void (*move)(struct backend *backend, const struct move_args *args);
    void (*pick)(struct backend *backend, const struct pick_args *args);

    // Writes the table that `store` reads. `positions` is host memory, [rows][3].
    void (*rotations)(struct backend *backend, float *out, const int32_t *positions, int64_t rows,
                      const struct rope *rope);
    int64_t (*page_bytes)(const struct head_shape *shape);
    void (*store)(struct backend *backend, const struct attention_layout *layout,
                  const struct store_args *args);
    // Softmax attention over the cache; both arrays are [rows][heads * head_dim], narrow. A slot that a
    // row does not see adds nothing to it, whatever the slot holds.
    void (*attend)(struct backend *backend, const struct attention_layout *layout, float *out,
                   const float *queries);
};

// Each back end's own state starts with this.
struct backend {
    const struct ops *ops;
    void (*destroy)(struct backend *backend);
};

static inline float *backend_alloc_floats(struct backend *backend, int64_t count) {
    return (float *)backend->ops->alloc(backend, count * (int64_t)sizeof(float));
}

static inline void backend_use_replica(struct backend *backend, int replica) {
    if (backend && backend->ops->use_replica)
        backend->ops->use_replica(backend, replica);
}

static inline bool backend_finish(struct backend *backend, struct error *err) {
    return backend->ops->wait(backend, backend->ops->submit(backend), err);
}

static inline void backend_destroy(struct backend *backend) {
    if (backend)
        backend->destroy(backend);
}
