// Memory, and the operations that bring the host's data to the back end.
#include <math.h>
#include <string.h>

#include "ops/harness.h"

static unsigned char *random_bytes(int64_t count) {
    unsigned char *bytes = host_bytes(count);
    for (int64_t i = 0; i < count; i++)
        bytes[i] = i < 65521 ? (unsigned char)random_below(256) : bytes[i - 65521];
    return bytes;
}

// Up, across and down, at three alignments. The host's memory is free again when a call returns.
static void check_copies(const struct subject *subject, int64_t bytes) {
    begin_case("copies of %lld bytes", (long long)bytes);
    struct backend *backend = subject->backend;
    unsigned char *source = random_bytes(bytes), *wanted = memcpy(host_bytes(bytes), source, bytes);
    char *first = (char *)device_bytes(subject, bytes + 1) + 1,
         *second = (char *)device_bytes(subject, bytes + 6) + 6;
    backend->ops->upload(backend, first, source, bytes);
    memset(source, 0, bytes);
    backend->ops->copy(backend, second, first, bytes);
    expect(subject, memcmp(to_host(subject, second, bytes), wanted, bytes) == 0, "the bytes differ");
    release_all(subject);
}

static void check_memory(const struct subject *subject) {
    begin_case("memory");
    struct backend *backend = subject->backend;
    backend->ops->free(backend, NULL);
    backend->ops->free_host(backend, NULL);

    // An operation reads memory that is freed before it runs, and writes to the host's.
    const float values[] = {1, 2, 3};
    float *device = backend_alloc_floats(backend, 3), *pinned = pinned_bytes(subject, sizeof values);
    if (expect(subject, device != NULL, "12 bytes are not to be had")) {
        backend->ops->upload(backend, device, values, sizeof values);
        backend->ops->move(backend, &(struct move_args){pinned, device, 3, 3, .rows = 1, .width = 3});
        backend->ops->free(backend, device);
        int64_t ticket = backend->ops->submit(backend);
        backend->ops->submit(backend);
        struct error err = {};
        bool has_ended = backend->ops->wait(backend, ticket, &err);
        expect(subject, has_ended, "%s", err.message);
        expect_same(subject, pinned, values, 1, 3, "the host's memory after a wait");
    }
    release_all(subject);
}

// Every 16-bit value, from an odd address.
static void check_every_value(const struct subject *subject, enum dtype dtype) {
    enum {
        COUNT = 65536 + 3
    };
    begin_case("load_rows of every value of type %d", dtype);
    char *data = (char *)host_bytes(2 * COUNT + 1) + 1;
    float *wanted = HOST_ARRAY(float, COUNT), *out = device_floats(subject, COUNT);
    for (int i = 0; i < COUNT; i++) {
        memcpy(data + 2 * i, &(uint16_t){(uint16_t)i}, 2);
        wanted[i] = (float)half_value((uint16_t)i, dtype);
    }
    subject->backend->ops->load_rows(subject->backend, out, &(struct view){data, dtype, COUNT, 1}, 1, COUNT);
    expect_same(subject, rows_to_host(subject, out, 1, COUNT, false), wanted, 1, COUNT, "the row");
    release_all(subject);
}

static void check_load_rows(const struct subject *subject, enum dtype dtype, int64_t row_stride,
                            int64_t column_stride) {
    enum {
        ROWS = 37,
        WIDTH = 70
    };
    begin_case("load_rows of type %d, strides %lld and %lld", dtype, (long long)row_stride,
               (long long)column_stride);
    int64_t size = (ROWS - 1) * row_stride + (WIDTH - 1) * column_stride + 1;
    float *values = random_floats(size, 1), *out = device_floats(subject, ROWS * WIDTH), wanted[ROWS * WIDTH];
    struct view view = {encode_as(dtype, values, size, 1), dtype, row_stride, column_stride};
    for (int i = 0; i < ROWS * WIDTH; i++)
        wanted[i] = values[i / WIDTH * row_stride + i % WIDTH * column_stride];
    subject->backend->ops->load_rows(subject->backend, out, &view, ROWS, WIDTH);
    expect_same(subject, rows_to_host(subject, out, ROWS, WIDTH, false), wanted, ROWS, WIDTH, "the rows");
    release_all(subject);
}

static void check_embed(const struct subject *subject, enum dtype dtype, int64_t width, int64_t stride) {
    enum {
        TOKENS = 50,
        ROWS = 6
    };
    begin_case("embed of type %d, width %lld", dtype, (long long)width);
    const int32_t tokens[ROWS] = {49, ~2, 0, 7, ~0, 7}, drawn[] = {13, 5, 48};
    int64_t size = (TOKENS - 1) * stride + width;
    float *values = random_floats(size, 1), *wanted = HOST_ARRAY(float, ROWS *width);
    const void *table = to_device(subject, encode_as(dtype, values, size, 0), size * dtype_bytes(dtype));
    for (int row = 0; row < ROWS; row++)
        memcpy(wanted + row * width, values + (tokens[row] < 0 ? drawn[~tokens[row]] : tokens[row]) * stride,
               width * sizeof *wanted);
    struct embed_args args = {device_floats(subject, ROWS * width),
                              {table, dtype, stride, 1},
                              tokens,
                              to_device(subject, drawn, sizeof drawn),
                              ROWS,
                              width};
    subject->backend->ops->embed(subject->backend, &args);
    expect_same(subject, rows_to_host(subject, args.out, ROWS, width, false), wanted, ROWS, width,
                "the rows");
    release_all(subject);
}

static void check_patches(const struct subject *subject, int64_t rows, int frames, int side) {
    enum {
        PICTURE_SIDE = 41,
        LINE_BYTES = 3 * PICTURE_SIDE
    };
    begin_case("load_patches of %lld x %d x %d x %d", (long long)rows, frames, side, side);
    const uint8_t *picture = random_bytes(PICTURE_SIDE * LINE_BYTES);
    const uint8_t **corners = HOST_ARRAY(const uint8_t *, rows *frames);
    for (int64_t i = 0, most = PICTURE_SIDE - side; i < rows * frames;
         i++) // the first ends where the picture does
        corners[i] =
            picture + (i ? random_below(most) : most) * LINE_BYTES + 3 * (i ? random_below(most) : most);
    if (frames > 1)
        corners[rows * frames - 1] = corners[rows * frames - 2]; // a still picture
    int64_t area = (int64_t)side * side, width = 3 * area * frames;
    struct patch_args args = {device_floats(subject, rows * width),
                              corners,
                              rows,
                              LINE_BYTES,
                              frames,
                              side,
                              {0.0146f, 0.015f, 0.0142f},
                              {1.79f, 1.75f, 1.48f}};
    double *exact = HOST_ARRAY(double, rows *width);
    for (int64_t i = 0; i < rows * width; i++) {
        int64_t channel = i % width / area / frames, frame = i / area % frames, y = i % area / side,
                x = i % side;
        const uint8_t *pixel = corners[i / width * frames + frame] + y * LINE_BYTES + 3 * x;
        exact[i] = pixel[channel] * (double)args.scale[channel] - args.offset[channel];
    }
    subject->backend->ops->load_patches(subject->backend, &args);
    expect_close(subject, "the patches", rows_to_host(subject, args.out, rows, width, true), exact,
                 (struct comparison){rows, width, 2e-7, true});
    release_all(subject);
}

static void check_rotations(const struct subject *subject, int64_t rows, int pairs) {
    enum {
        LAST_POSITION = 262144
    };
    begin_case("rotations of %lld x %d pairs", (long long)rows, pairs);
    float *frequency = HOST_ARRAY(float, pairs), *out = device_floats(subject, rows * 2 * pairs);
    uint8_t *axis = HOST_ARRAY(uint8_t, pairs);
    for (int j = 0; j < pairs; j++) {
        frequency[j] = (float)pow(5e6, -(double)j / pairs);
        axis[j] = (uint8_t)(j % 3);
    }
    int32_t *positions = HOST_ARRAY(int32_t, 3 * rows);
    for (int64_t i = 0; i < 3 * rows; i++)
        positions[i] = i == 0 ? LAST_POSITION : random_below(LAST_POSITION >> i / 3 % 19);
    double *exact = HOST_ARRAY(double, rows * 2 * pairs);
    for (int64_t row = 0; row < rows; row++) {
        for (int j = 0; j < pairs; j++) {
            double angle = (float)positions[3 * row + axis[j]] * frequency[j];
            exact[row * 2 * pairs + j] = 1.25 * cos(angle);
            exact[row * 2 * pairs + pairs + j] = 1.25 * sin(angle);
        }
    }
    subject->backend->ops->rotations(subject->backend, out, positions, rows,
                                     &(struct rope){pairs, frequency, axis, 1.25f});
    expect_close(subject, "the table", rows_to_host(subject, out, rows, 2 * (int64_t)pairs, false), exact,
                 (struct comparison){rows, 2 * (int64_t)pairs, 2e-7, false});
    release_all(subject);
}

void check_transfers(struct subject *subject) {
    check_copies(subject, 1);
    check_copies(subject, 4099);
    if (is_device(subject)) // more than it stages at once
        check_copies(subject, (17 << 20) + 5);
    check_memory(subject);
    check_every_value(subject, DTYPE_F16);
    check_every_value(subject, DTYPE_BF16);
    for (enum dtype dtype = DTYPE_F32; dtype <= DTYPE_BF16; dtype++) {
        check_load_rows(subject, dtype, 70, 1);
        check_load_rows(subject, dtype, 75, 1);
        check_load_rows(subject, dtype, 1, 40);
        check_embed(subject, dtype, 2048, 2048);
        check_embed(subject, dtype, 37, 39);
    }
    check_patches(subject, 13, 2, 16);
    check_patches(subject, 5, 2, 14);
    check_patches(subject, 3, 1, 3);
    check_rotations(subject, 60, 64);
    check_rotations(subject, 1, OPS_MAX_HEAD_DIM / 2);
    check_rotations(subject, 21, 3);
}
