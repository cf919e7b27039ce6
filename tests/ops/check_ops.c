// check_ops [--time] [TIER...]: the tiers default to all that this processor runs.
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "ops/cpu/cpu.h"
#include "ops/harness.h"

enum {
    GUARD_BYTES = 256,
    MAX_BLOCKS = 64,
    POISON = 0xFF
};

static int passed, failed;
static struct {
    unsigned char *memory;
    int64_t bytes;
} blocks[MAX_BLOCKS];
static int block_count;

void expect(const struct subject *subject, bool holds, const char *format, ...) {
    passed += holds;
    failed += !holds;
    if (holds)
        return;
    va_list args;
    va_start(args, format);
    printf("FAILED %s %s: ", subject->tier, subject->is_float32 ? "float32" : "int16");
    vprintf(format, args);
    putchar('\n');
    va_end(args);
}

void *guarded(int64_t bytes) {
    int64_t whole = round_up(bytes + 2 * GUARD_BYTES, 64);
    unsigned char *memory = aligned_alloc(64, whole);
    if (!memory || block_count == MAX_BLOCKS)
        abort();
    blocks[block_count].memory = memset(memory, POISON, whole);
    blocks[block_count++].bytes = bytes;
    return memory + GUARD_BYTES;
}

float *guarded_floats(int64_t count) {
    return guarded(count * (int64_t)sizeof(float));
}

// Bell-shaped: the sum of four uniform draws.
float *random_floats(int64_t count, float deviation) {
    static uint64_t state = 1;
    float *values = guarded_floats(count);
    for (int64_t i = 0; i < count; i++) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        int sum = (int16_t)state + (int16_t)(state >> 16) + (int16_t)(state >> 32) + (int16_t)(state >> 48);
        values[i] = (float)sum * deviation / 37837;
    }
    return values;
}

void release_all(const struct subject *subject) {
    bool untouched = true;
    for (; block_count > 0; block_count--) {
        unsigned char *memory = blocks[block_count - 1].memory;
        for (int i = 0; i < GUARD_BYTES; i++)
            untouched &=
                memory[i] == POISON && memory[GUARD_BYTES + blocks[block_count - 1].bytes + i] == POISON;
        free(memory);
    }
    expect(subject, untouched, "a kernel wrote outside its buffer");
}

double relative_error(const float *values, const double *exact, int64_t count) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        error += (values[i] - exact[i]) * (values[i] - exact[i]);
        size += exact[i] * exact[i];
    }
    return sqrt(error / size);
}

bool same_bits(const float *a, const float *b, int64_t count) {
    return memcmp((const void *)a, (const void *)b, count * sizeof(float)) == 0;
}

static void run_tier(const struct cpu_tier *tier, bool is_timing) {
    for (int is_float32 = 0; is_float32 < 2; is_float32++) {
        struct error err;
        const struct ops *ops = is_float32 ? tier->float32 : tier->int16;
        struct subject subject = {tier->name, is_float32,
                                  cpu_create(ops, is_timing ? machine_probe("").threads : 1, &err),
                                  cpu_create(ops, 3, &err)};
        if (!subject.backend || !subject.other) {
            expect(&subject, false, "%s", err.message);
        } else if (is_timing) {
            time_operations(&subject);
        } else {
            check_rows(&subject);
            check_linear(&subject);
            check_attention(&subject);
        }
        backend_destroy(subject.backend);
        backend_destroy(subject.other);
    }
    printf("ran the %s tier\n", tier->name);
}

int main(int argc, char **argv) {
    const char *const all[] = {"avx512", "avx2", "neon", "generic"};
    bool is_timing = argc > 1 && strcmp(argv[1], "--time") == 0;
    int named = argc - 1 - is_timing;
    for (int i = 0; i < (named ? named : (int)COUNT_OF(all)); i++) {
        struct error err;
        const struct cpu_tier *tier = cpu_find_tier(named ? argv[1 + is_timing + i] : all[i], &err);
        if (tier)
            run_tier(tier, is_timing);
        else if (named)
            expect(&(struct subject){.tier = ""}, false, "%s", err.message);
    }
    printf("%d passed, %d failed\n", passed, failed);
    return failed > 0 || passed == 0;
}
