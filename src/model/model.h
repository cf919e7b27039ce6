// A model's weights, packed for one back end. It keeps no request state.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/reporter.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "ops/slices.h"

// Two products with an activation between them. `up` is gated where the family's MLP is.
struct mlp {
    struct matrix up, down;
};

// The tower and the decoder are both stacks of these.
struct layer {
    struct norm attention_norm, mlp_norm;
    struct matrix qkv, output;
    struct norm query_norm, key_norm; // per head; width 0 in families without them
    struct mlp mlp;                   // unless there are experts
    struct matrix router;
    struct mlp *experts; // or NULL; their packed matrices lie at a constant stride
};

// Joins each square of patches into one token of the decoder's width.
struct merger {
    struct norm norm; // as wide as a patch, or as the whole square
    struct mlp mlp;
};

struct tower {
    struct matrix patch;
    float *positions; // [position_side^2][hidden], or NULL
    struct layer *layers;
    struct merger merger, taps[CONFIG_MAX_TAPS];
};

struct decoder {
    struct view embedding; // in its source's type: the source itself on the CPU, a copy on a device
    struct layer *layers;
    struct norm norm;
    struct matrix head;
};

struct manifest {
    struct buffer weights; // of struct weight (manifest.h), in the order that they are used
};

struct model {
    struct model_config config;
    struct backend *backend; // borrowed; NULL while the weights have no memory
    struct decoder decoder;
    struct tower tower;

    struct manifest manifest;
    struct tensor_set *tensors;     // NULL unless it was opened from files
    struct weight_sources *sources; // for each of the manifest's weights
    void *memory;                   // on the device: the resident weights, and the window for the rest
    void *host_memory;              // from alloc_host: the offloaded weights
    // A device's copy of the embedding; on the CPU, the one that training changes.
    void *embedding_memory;
    int64_t embedding_bytes;   // of a device's
    bool embedding_is_on_host; // it is from alloc_host, as the device had no room
    struct arena arena;
};

struct model_size {
    int64_t parameters;
    int64_t device_bytes;    // with the window
    int64_t offloaded_bytes; // in host memory
    int64_t window_bytes;    // that the offloaded matrices take turns in
};

// A model with its manifest, and `sources` (sources.h) that are all empty. Opening it fills them; a
// caller without files may instead point their views at memory that outlasts the model.
struct model *model_describe(const struct model_config *config, struct error *err);
// Chooses how each matrix is packed. It comes before the model is measured or allocated.
void model_quantise(struct model *model, enum quant quant);
// Whole layers are offloaded, the decoder's and then the tower's, until they hold `offload_bytes`.
// The embedding counts as bfloat16 unless the model's sources say otherwise.
struct model_size model_measure(const struct model *model, const struct ops *ops, int64_t offload_bytes);
// Packs the sources for `backend`, and waits for that to end: model_allocate, then model_pack_all.
bool model_pack(struct model *model, struct backend *backend, int64_t offload_bytes,
                const struct reporter *reporter, struct error *err);
// Gives every weight but the embedding its place. Call model_unpack or model_destroy even when it fails.
bool model_allocate(struct model *model, struct backend *backend, int64_t offload_bytes, struct error *err);
bool model_pack_all(struct model *model, const struct reporter *reporter, struct error *err);
// On a device, makes room for the embedding in its source's type. What was packed stays.
bool model_reserve_embedding(struct model *model, struct error *err);
// Packs the manifest's weight at `index` in place, from its sources or a fetched copy of them.
void model_pack_weight(struct model *model, int64_t index, const struct weight_sources *sources);
// Frees what those took. The model can then be allocated again.
void model_unpack(struct model *model);
// Matches the checkpoint to the config, and refuses a missing, misshapen or unknown tensor.
struct model *model_open(const char *folder, const struct model_config *config, struct error *err);
void model_destroy(struct model *model);

static inline void model_move(const struct model *model, struct move_args args) {
    model->backend->ops->move(model->backend, &args);
}
