// What training asks of a back end, beside the operation table. The conventions are those of ops.h.
//
// A gradient is named for its value with a `d` in front, and is always float32 and never narrow. Results
// depend only on the arguments, never on timing or the number of threads, so a run repeats exactly. Unlike
// the forward pass, they may depend on how rows are batched.
#pragma once

#include "ops/ops.h"

// Narrow rows, or rows of floats, as an operand.
static inline struct view view_of_rows(const struct ops *ops, const float *rows, int64_t width,
                                       bool is_narrow) {
    enum dtype dtype = is_narrow ? ops->narrow_type : DTYPE_F32;
    return (struct view){rows, dtype, width * (int64_t)sizeof(float) / dtype_bytes(dtype), 1};
}

// A weight's gradient: out[i][j] += scale * the sum over rows r of left[r][i] * right[r][j].
struct outer_args {
    float *out;              // [left_width][right_width]
    struct view left, right; // on the device, float32 or narrow, with a column stride of 1
    int64_t rows, left_width, right_width;
    float scale;
};

// Given the sums that an activation took, and the gradient of its output.
struct activation_args {
    float *sums;       // [rows][outputs], or [rows][2 * outputs] with gates first; becomes their gradient
    float *out;        // NULL, or [rows][outputs], narrow: receives the activation's output
    const float *dout; // [rows][outputs]
    int64_t rows, outputs;
    enum activation activation;
    bool gated;
};

struct norm_gradient {
    float *dweight, *dbias; // [width], added to; NULL where they do not train
};

// The gradient of one layer's cache: page p is at base + p * page_stride floats, and holds
// [PAGE_TOKENS][2][kv_heads * head_dim], a slot's keys and then its values.
struct kv_gradient {
    float *base;
    int64_t page_stride;
};

struct attend_backward_args {
    float *dqueries;           // [rows][heads * head_dim]
    struct kv_gradient dcache; // added to; spans may share pages, at the same place in their lists
    const float *dout;
    const float *out, *queries; // as `attend` gave and took them
};

// Reads the rows' own slots of `dcache`. All spans have the same head norms.
struct store_backward_args {
    float *dqkv; // [rows][(heads + 2 * kv_heads) * head_dim]
    const float *dqueries;
    struct kv_gradient dcache;
    const float *qkv, *rotation;    // as `store` took them
    const struct head_norms *norms; // host, or NULL
    struct norm_gradient query, key;
};

struct combine_backward_args {
    float *dslots;      // [slots][width]
    float *dscores;     // [rows][experts], through the shares' softmax; 0 for experts that were not chosen
    const float *dout;  // [rows][width]
    const float *slots; // as `combine` took them
    int64_t rows, width;
};

// Replaces logits by the gradient of sum(dlogprobs * log p(token) + dentropies * entropy(p)), where p is the
// softmax of logits / temperature over the tokens that are not masked.
struct logits_args {
    float *logits;                       // [rows][width]
    const int32_t *tokens;               // host
    const float *dlogprobs, *dentropies; // host; the second may be NULL
    float *entropies;                    // [rows], from alloc_host; or NULL
    int64_t rows, width;
    float temperature;
    int32_t token_limit; // ids from here on are masked
    int32_t masked[2];   // and these, unless negative
};

// One step of AdamW as PyTorch takes it, on gradient * gradient_scale. It zeroes the gradient. Any of the
// arrays may be from alloc_host.
struct adamw_args {
    float *values, *gradient, *mean, *square;
    int64_t count;
    double rate, beta1, beta2, eps, decay, gradient_scale;
    int64_t step; // from 1
};

struct training_ops {
    // These two are NULL without ranks. The first gives an array of which each rank holds a share, to be
    // freed
    // with `free`. It can stand for the gradients of weights and the optimiser's arrays, and be transferred,
    // moved, rounded and repacked, on all replicas at once. Gradients alone may be added by one replica.
    float *(*alloc_shared)(struct backend *backend, int64_t count, bool on_host);
    // Once any replica has added gradients, each must call this. It sums them in the order of the replicas.
    void (*share_gradients)(struct backend *backend);

    void (*zero)(struct backend *backend, float *values, int64_t count);

    // `linear` up to its activation: `out` is [rows][matrix_rows] floats, in the order of the matrix's parts.
    // `activation`, `add` and `narrow_out` are ignored.
    void (*linear_sums)(struct backend *backend, const struct linear_args *args);
    // din[rows][inputs] = dsums[rows][matrix_rows] * matrix, or += that.
    void (*linear_backward)(struct backend *backend, float *din, const float *dsums, int64_t rows,
                            const struct matrix *matrix, bool add);
    void (*outer)(struct backend *backend, const struct outer_args *args);
    // out[to_index[r]] += scales[r] * from[from_index[r]], in the order of r. Rows may repeat, so this is the
    // gradient of `move` and `embed`. `add` is ignored.
    void (*scatter)(struct backend *backend, const struct move_args *args);
    // out[width] += the sum of the rows: a bias's gradient.
    void (*sum_rows)(struct backend *backend, float *out, const float *in, int64_t rows, int64_t width);
    void (*activation_backward)(struct backend *backend, const struct activation_args *args);
    // din += the gradient through the norm of `in`.
    void (*norm_backward)(struct backend *backend, float *din, const float *dout, const float *in,
                          int64_t rows, const struct norm *norm, struct norm_gradient gradient);

    void (*attend_backward)(struct backend *backend, const struct attention_layout *layout,
                            const struct attend_backward_args *args);
    void (*store_backward)(struct backend *backend, const struct attention_layout *layout,
                           const struct store_backward_args *args);

    void (*combine_backward)(struct backend *backend, const struct routing *routing,
                             const struct combine_backward_args *args);
    // din[rows][width] += each row's slots of dspread, in order.
    void (*route_backward)(struct backend *backend, const struct routing *routing, float *din,
                           const float *dspread, int64_t rows, int64_t width);

    void (*logits_backward)(struct backend *backend, const struct logits_args *args);

    // *total += the sum of squares. `total` is from alloc_host, and valid after the next `wait`.
    void (*add_squares)(struct backend *backend, double *total, const float *values, int64_t count);
    void (*adamw)(struct backend *backend, const struct adamw_args *args);
    // `pack`, from float32 sources that operations can read, as if they had first been rounded to `dtype`.
    // The matrix is not quantised.
    void (*repack)(struct backend *backend, struct matrix *matrix, const struct view *weights,
                   const struct view *biases, enum dtype dtype);
    // to = from, rounded to `dtype`, and stored as `to_type`: that same type, or float32.
    void (*round_values)(struct backend *backend, void *to, enum dtype to_type, const float *from,
                         int64_t count, enum dtype dtype);
};
