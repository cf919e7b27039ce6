// Takes the place of ops/cpu/tiers.c in the SIMDe build of the harness.
#include "ops/cpu/cpu.h"

extern const struct ops ops_simde_int16, ops_simde_float32;

const struct cpu_tier *cpu_find_tier(const char *name, struct error *err) {
    static const struct cpu_tier tier = {"avx512", .int16 = &ops_simde_int16, .float32 = &ops_simde_float32};
    (void)name;
    (void)err;
    return &tier;
}
