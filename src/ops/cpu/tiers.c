#include <stdio.h>
#include <string.h>
#ifndef __APPLE__
#include <sys/auxv.h>
#endif

#include "ops/cpu/cpu.h"

#define DECLARE_TIER(name) extern const struct ops ops_##name##_int16, ops_##name##_float32
#define TIER(name, is_supported, row_cost)                                                                   \
    {#name, is_supported, &ops_##name##_int16, &ops_##name##_float32, row_cost}

DECLARE_TIER(generic);
DECLARE_TIER(avx2);
DECLARE_TIER(avx512);
DECLARE_TIER(neon);
extern const struct ops ops_dotprod_int16; // float32 has no use for the extension

static bool always(void) {
    return true;
}

#ifdef __x86_64__
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__APPLE__)
#define has_dotprod always
#elif defined(__aarch64__)
static bool has_dotprod(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#endif

// Best first. A row's cost was measured on avx2 and generic, and the other tiers take the former's.
static const struct cpu_tier tiers[] = {
#if defined(__x86_64__)
    TIER(avx512, has_avx512, 0.125),
    TIER(avx2, has_avx2, 0.125),
#elif defined(__aarch64__)
    {"dotprod", has_dotprod, &ops_dotprod_int16, &ops_neon_float32, 0.125},
    TIER(neon, always, 0.125),
#endif
    TIER(generic, always, 0.75),
};

const struct cpu_tier *cpu_find_tier(const char *name, struct error *err) {
    char supported[64] = "";
    for (size_t i = 0; i < COUNT_OF(tiers); i++) {
        if (!tiers[i].is_supported())
            continue;
        if (!name || strcmp(name, tiers[i].name) == 0)
            return &tiers[i];
        size_t length = strlen(supported);
        snprintf(supported + length, sizeof supported - length, "%s%s", length ? ", " : "", tiers[i].name);
    }
    error_set(err, ERROR_UNSUPPORTED, "this processor has no kernel tier \"%s\"; it runs %s", name,
              supported);
    return NULL;
}
