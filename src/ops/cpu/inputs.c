// Rows that are made from what the host knows: pixels and positions.
#include <math.h>

#include "ops/cpu/entries.h"

static int64_t patch_width(const struct patch_args *args) {
    return (int64_t)3 * args->frames * args->side * args->side;
}

static void load_patch(const void *context, int64_t row) {
    const struct patch_args *args = context;
    float *out = args->out + row * patch_width(args);
    int64_t side = args->side;
    for (int channel = 0; channel < 3; channel++) {
        float scale = args->scale[channel], offset = args->offset[channel];
        for (int frame = 0; frame < args->frames; frame++) {
            for (int64_t y = 0; y < side; y++) {
                const uint8_t *rgb =
                    args->corners[row * args->frames + frame] + y * args->line_bytes + channel;
                for (int64_t x = 0; x < side; x++)
                    *out++ = (float)rgb[3 * x] * scale - offset;
            }
        }
    }
}

void cpu_load_patches(struct backend *backend, const struct patch_args *args) {
    cpu_for_each_row(backend, args->rows, patch_width(args), load_patch, args);
}

struct rotation_args {
    float *out;
    const int32_t *positions;
    const struct rope *rope;
};

static void write_rotation(const void *context, int64_t row) {
    const struct rotation_args *args = context;
    const struct rope *rope = args->rope;
    float *out = args->out + row * 2 * rope->pairs;
    for (int j = 0; j < rope->pairs; j++) {
        float angle = (float)args->positions[3 * row + rope->axis[j]] * rope->frequency[j];
        out[j] = rope->gain * cosf(angle);
        out[rope->pairs + j] = rope->gain * sinf(angle);
    }
}

void cpu_rotations(struct backend *backend, float *out, const int32_t *positions, int64_t rows,
                   const struct rope *rope) {
    cpu_for_each_row(backend, rows, 2 * (int64_t)rope->pairs, write_rotation,
                     &(struct rotation_args){out, positions, rope});
}
