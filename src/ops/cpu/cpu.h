// The CPU back end.
#pragma once

#include "ops/ops.h"

// One instruction set's build of the kernels.
struct cpu_tier {
    const char *name;
    bool (*is_supported)(void);
    const struct ops *int16, *float32;
    double row_cost; // the arithmetic of a further row, as a share of a step of one
};

// `name` is NULL for the best tier that this processor runs.
const struct cpu_tier *cpu_find_tier(const char *name, struct error *err);
struct backend *cpu_create(const struct ops *ops, int threads, struct error *err);
// The most that a back end holds for itself.
int64_t cpu_scratch_bytes(int threads);
