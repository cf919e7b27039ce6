// What the host side of every operation shares.
#pragma once

#include "base/pool.h"
#include "ops/cuda/controls.h"
#include "ops/cuda/queue.h"

enum {
    CUDA_SCRATCH_BYTES = 192 << 20
};

struct cuda {
    struct backend backend;
    struct cuda_device device;
    struct cuda_tuning tuning;
    struct cuda_counts counts;
    struct queue_settings settings;
    struct queue *queue;
    struct pool *pool;
    char *scratch;              // on the device; nothing in it outlasts an operation
    char *expansion;            // likewise, for quantised matrices; NULL until one is packed
    struct library *library;    // NULL until a product asks for it
    struct staged_spans *spans; // attention's own, from malloc; NULL at first, and freed with the back end
};

static inline struct cuda *cuda_of(struct backend *backend) {
    return (struct cuda *)backend;
}

static inline bool cuda_is_float32(const struct cuda *cuda) {
    return cuda->backend.ops->narrow_type == DTYPE_F32;
}

static inline bool cuda_uses_hopper(const struct cuda *cuda) {
    return cuda->device.is_hopper && !cuda->tuning.is_portable;
}
