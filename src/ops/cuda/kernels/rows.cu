#include "ops/cuda/kernels/fours.cuh"
#include "ops/cuda/kernels/rows.h"

constexpr int NORM_FOURS = NORM_THREAD_VALUES / 4, PIECE_FOURS = PIECE_VALUES / WARP / 4;
constexpr int PIECE_THREADS = WARP * PIECE_WARPS, ROTATION_THREADS = 128, PATCH_THREADS = 64;
constexpr int LINE_FLOATS = 32; // of the L2 cache

// Values past the row's end stay zero.
DEVICE float4 center(float4 values, float mean, int left) {
    return make_float4(left > 0 ? values.x - mean : 0, left > 1 ? values.y - mean : 0,
                       left > 2 ? values.z - mean : 0, left > 3 ? values.w - mean : 0);
}

// The row stays in registers. What does not fit there is read again for each sum, and for the output.
template <class T, int THREADS>
static __global__ void __launch_bounds__(THREADS) norm_rows(PARAMS(struct norm_params) p) {
    constexpr int STRIDE = 4 * THREADS, HELD = NORM_FOURS * STRIDE;
    grid_release();
    int width = p.width, first = 4 * threadIdx.x;
    for (int at = LINE_FLOATS * threadIdx.x; blockIdx.x == 0 && at < width; at += LINE_FLOATS * THREADS) {
        prefetch_l2(p.weight + at);
        if (p.bias)
            prefetch_l2(p.bias + at);
    }
    const float *in = p.in + (int64_t)blockIdx.x * width;
    T *out = (T *)(p.out + (int64_t)blockIdx.x * width);
    grid_wait();
    float4 held[NORM_FOURS], weights[NORM_FOURS];
    get_fours(held, in, width, first, STRIDE);
    get_fours(weights, p.weight, width, first, STRIDE);

    auto average = [&](auto term) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < NORM_FOURS; i++)
            sum += sum_of(term(held[i], first + i * STRIDE));
#pragma unroll 1
        for (int at = HELD + first; at < width; at += STRIDE) {
            float4 values[1];
            get_fours(values, in, width, at, STRIDE);
            sum += sum_of(term(values[0], at));
        }
        return block_sum<THREADS / WARP>(sum, (float *)shared_memory()) / (float)width;
    };
    float mean = p.bias ? average([](float4 values, int) { return values; }) : 0;
    float variance = average([&](float4 values, int at) {
        values = center(values, mean, width - at);
        return values * values;
    });
    // A variance that has overflowed would otherwise turn the row into plausible zeros.
    float factor = variance < INFINITY ? 1 / sqrtf(variance + p.eps) : NAN;

    auto finish = [&](auto &values, auto &terms, int at) {
        constexpr int COUNT = sizeof values / sizeof(float4);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            values[i] = center(values[i], mean, 4) * factor * terms[i];
        if (p.bias) {
            get_fours(terms, p.bias, width, at, STRIDE);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                values[i] = values[i] + terms[i];
        }
        put_fours(out, values, width, at, STRIDE);
    };
    finish(held, weights, first);
#pragma unroll 1
    for (int at = HELD + first; at < width; at += STRIDE) {
        float4 values[1], terms[1];
        get_fours(values, in, width, at, STRIDE);
        get_fours(terms, p.weight, width, at, STRIDE);
        finish(values, terms, at);
    }
}

// The part of a row that this warp has. Spare warps get a width of 0, in row 0.
struct piece {
    int64_t row, start;
    int width;
};

DEVICE struct piece find_piece(int64_t rows, int64_t width) {
    int64_t pieces = (width + PIECE_VALUES - 1) / PIECE_VALUES;
    int64_t number = (int64_t)blockIdx.x * PIECE_WARPS + threadIdx.x / WARP;
    int64_t row = number / pieces, start = (number - row * pieces) * PIECE_VALUES;
    if (row >= rows)
        return {0, 0, 0};
    return {row, start, (int)MIN(width - start, (int64_t)PIECE_VALUES)};
}

template <class T> DEVICE void get_piece(float4 (&to)[PIECE_FOURS], const T *row, struct piece piece) {
    get_fours(to, row + piece.start, piece.width, threadIdx.x % WARP * 4, WARP * 4);
}

DEVICE void put_piece(float *row, const float4 (&from)[PIECE_FOURS], struct piece piece) {
    put_fours(row + piece.start, from, piece.width, threadIdx.x % WARP * 4, WARP * 4);
}

static __global__ void __launch_bounds__(PIECE_THREADS) move_rows(PARAMS(struct move_params) p) {
    grid_release();
    struct piece piece = find_piece(p.rows, p.width);
    float *to = p.to + (p.to_index ? p.to_index[piece.row] : piece.row) * p.to_stride;
    const float *from = p.from + (p.from_index ? p.from_index[piece.row] : piece.row) * p.from_stride;
    float scale = p.scales ? p.scales[piece.row] : 1;
    grid_wait();
    float4 values[PIECE_FOURS], old[PIECE_FOURS];
    get_piece(values, from, piece);
    if (p.add) {
        get_piece(old, to, piece);
#pragma unroll
        for (int i = 0; i < PIECE_FOURS; i++)
            values[i] = values[i] * scale + old[i];
    } else if (p.scales) { // a product with 1 would change narrow pairs that look like NaN
#pragma unroll
        for (int i = 0; i < PIECE_FOURS; i++)
            values[i] = values[i] * scale;
    }
    put_piece(to, values, piece);
}

template <class T>
static __global__ void __launch_bounds__(PIECE_THREADS) embed_rows(PARAMS(struct embed_params) p) {
    grid_release();
    struct piece piece = find_piece(p.rows, p.width);
    int32_t token = p.tokens[piece.row];
    grid_wait();
    if (token < 0)
        token = p.drawn[~token];
    float4 values[PIECE_FOURS];
    get_piece(values, (const T *)p.table + token * p.row_stride, piece);
    put_piece(p.out + piece.row * p.width, values, piece);
}

static __global__ void __launch_bounds__(ROTATION_THREADS) make_rotations(PARAMS(struct rotation_params) p) {
    grid_release();
    int64_t number = (int64_t)blockIdx.x * ROTATION_THREADS + threadIdx.x;
    int64_t row = number / p.pairs, pair = number - row * p.pairs;
    float sine = 0, cosine = 0;
    if (row < p.rows)
        sincosf((float)p.positions[3 * row + p.axis[pair]] * p.frequency[pair], &sine, &cosine);
    grid_wait();
    if (row < p.rows) {
        p.out[2 * row * p.pairs + pair] = p.gain * cosine;
        p.out[(2 * row + 1) * p.pairs + pair] = p.gain * sine;
    }
}

template <class T>
static __global__ void __launch_bounds__(PATCH_THREADS) load_patches(PARAMS(struct patch_params) p) {
    grid_release();
    int plane = p.frames * p.pixels;
    const uint8_t *squares = p.squares + (int64_t)blockIdx.x * 3 * (p.is_still ? p.pixels : plane);
    T *out = (T *)(p.out + (int64_t)blockIdx.x * 3 * plane);
    grid_wait();
    for (int frame = 0; frame < p.frames; frame++) {
        const uint8_t *square = squares + (p.is_still ? 0 : 3 * frame * p.pixels);
        for (int pixel = threadIdx.x; pixel < p.pixels; pixel += PATCH_THREADS) {
            const uint8_t rgb[3] = {square[3 * pixel], square[3 * pixel + 1], square[3 * pixel + 2]};
#pragma unroll
            for (int channel = 0; channel < 3; channel++)
                put(out + channel * plane + frame * p.pixels + pixel,
                    (float)rgb[channel] * p.scale[channel] - p.offset[channel]);
        }
    }
}

template <class T, int THREADS> static struct kernel make_norm() {
    return make_kernel("norm", norm_rows<T, THREADS>, THREADS, THREADS / WARP * sizeof(float));
}

const struct kernel norm_kernels[NORM_SIZES][2] = {
    {make_norm<bfloat16, 32>(), make_norm<float, 32>()},
    {make_norm<bfloat16, 64>(), make_norm<float, 64>()},
    {make_norm<bfloat16, 128>(), make_norm<float, 128>()},
    {make_norm<bfloat16, 256>(), make_norm<float, 256>()},
    {make_norm<bfloat16, 512>(), make_norm<float, 512>()},
};

const struct kernel move_kernel = make_kernel("move", move_rows, PIECE_THREADS);

static_assert(DTYPE_F32 == 0 && DTYPE_F16 == 1 && DTYPE_BF16 == 2);
const struct kernel embed_kernels[DTYPE_OTHER] = {
    make_kernel("embed", embed_rows<float>, PIECE_THREADS),
    make_kernel("embed", embed_rows<float16>, PIECE_THREADS),
    make_kernel("embed", embed_rows<bfloat16>, PIECE_THREADS),
};

const struct kernel rotation_kernel = make_kernel("rotations", make_rotations, ROTATION_THREADS);

const struct kernel patch_kernels[2] = {
    make_kernel("load_patches", load_patches<bfloat16>, PATCH_THREADS),
    make_kernel("load_patches", load_patches<float>, PATCH_THREADS),
};
