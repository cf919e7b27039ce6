#include "ops/cuda/kernels/optimizer.h"

#include "ops/cuda/kernels/one_four.cuh"
#include "ops/cuda/kernels/transfer.cuh"

constexpr int THREADS = OPTIMIZER_THREADS, FOURS = STRETCH_VALUES / THREADS / 4;

// A thread's share of a stretch. Values past the array's end are zeros.
struct stretch {
    int64_t start;
    int width;

    __device__ __forceinline__ stretch(int64_t number, int64_t count)
        : start(number * STRETCH_VALUES), width((int)MIN(count - start, (int64_t)STRETCH_VALUES)) {
    }

    __device__ __forceinline__ void get(float4 (&to)[FOURS], const float *array) const {
        get_fours(to, array + start, width, 4 * threadIdx.x, 4 * THREADS);
    }

    __device__ __forceinline__ void put(float *array, const float4 (&from)[FOURS]) const {
        put_fours(array + start, from, width, 4 * threadIdx.x, 4 * THREADS);
    }
};

static __global__ void __launch_bounds__(THREADS) zero(PARAMS(zero_params) p) {
    grid_release();
    grid_wait();
    stretch(blockIdx.x, p.count).put(p.values, {});
}

static __global__ void __launch_bounds__(THREADS) sum_squares(PARAMS(squares_params) p) {
    grid_release();
    grid_wait();
    double sum = 0;
    for (int64_t number = blockIdx.x; number * STRETCH_VALUES < p.count; number += gridDim.x) {
        float4 fours[FOURS];
        stretch(number, p.count).get(fours, p.values);
#pragma unroll
        for (float4 four : fours)
            each_of_four([&](int, double value) { sum = fma(value, value, sum); }, four);
    }
    sum = block_sum<THREADS / WARP>(sum, (double *)shared_memory());
    if (threadIdx.x == 0)
        p.sums[blockIdx.x] = sum;
}

static __global__ void __launch_bounds__(THREADS) add_total(PARAMS(squares_params) p) {
    grid_release();
    grid_wait();
    double sum = 0;
    for (int i = threadIdx.x; i < p.sum_count; i += THREADS)
        sum += p.sums[i];
    sum = block_sum<THREADS / WARP>(sum, (double *)shared_memory());
    if (threadIdx.x == 0)
        *p.total += sum;
}

static __global__ void __launch_bounds__(THREADS) adamw(PARAMS(adamw_params) p) {
    grid_release();
    grid_wait();
    stretch own(blockIdx.x, p.count);
    float4 values[FOURS], gradients[FOURS], means[FOURS], squares[FOURS];
    own.get(values, p.values);
    own.get(gradients, p.gradient);
    own.get(means, p.mean);
    own.get(squares, p.square);
    auto step = [&](int, float &value, float gradient, float &mean, float &square) {
        mean += (gradient - mean) * p.mean_rate;
        square = square * p.beta2 + p.square_rate * gradient * gradient;
        value = value * p.kept - p.step_size * (mean / (sqrtf(square) / p.square_correction + p.eps));
    };
#pragma unroll
    for (int i = 0; i < FOURS; i++)
        each_of_four(step, values[i], gradients[i] * p.gradient_scale, means[i], squares[i]);
    own.put(p.values, values);
    own.put(p.gradient, {});
    own.put(p.mean, means);
    own.put(p.square, squares);
}

// To nearest even. Adding a number 2^13 times as large pushes out the bits that float16 lacks.
DEVICE uint16_t float16_bits(float value) {
    float size = fabsf(value);
    float shifter = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7F800000), 0x1p-14f) * 0x1p13f;
    uint32_t bits = size < 65520   ? __float_as_uint((size + shifter - shifter) * 0x1p-112f) >> 13
                    : size == size ? 0x7C00
                                   : 0x7E00;
    return (uint16_t)(bits | (__float_as_uint(value) >> 16 & 0x8000));
}

DEVICE void put(float16 *to, float value) {
    to->bits = float16_bits(value);
}

DEVICE void put_four(float16 *to, float4 values) {
    *(uint2 *)to = make_uint2(float16_bits(values.x) | (uint32_t)float16_bits(values.y) << 16,
                              float16_bits(values.z) | (uint32_t)float16_bits(values.w) << 16);
}

// Calls visit(T{}) with the type that `dtype` names.
template <class Visit> DEVICE void with_type(int dtype, Visit visit) {
    if (dtype == DTYPE_F32)
        visit(float{});
    else if (dtype == DTYPE_BF16)
        visit(bfloat16{});
    else
        visit(float16{});
}

static __global__ void __launch_bounds__(THREADS) recast(PARAMS(recast_params) p) {
    grid_release();
    int64_t fours = (p.padded_width + 3) / 4, number = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    int64_t row = number / fours, column = 4 * (number - row * fours);
    grid_wait();
    if (row >= p.rows)
        return;
    float4 values = {};
    with_type(p.from_type, [&](auto type) {
        int count = (int)MIN(p.width - column, (int64_t)4);
        if (!p.from || count <= 0)
            return;
        const auto *from = (const decltype(type) *)p.from + row * p.row_stride + column * p.column_stride;
        if (p.column_stride == 1)
            values = get_some(from, count, 0);
        else
            each_of_four(
                [&](int i, float &value) { value = i < count ? widen(from[i * p.column_stride]) : 0; },
                values);
    });
    with_type(p.rounding, [&](auto rounded) {
        each_of_four(
            [&](int, float &value) {
                put(&rounded, value);
                value = widen(rounded);
            },
            values);
    });
    row = p.is_gated ? gated_row(row) : row;
    with_type(p.to_type, [&](auto type) {
        put_some((decltype(type) *)p.to + row * p.to_stride + column, values,
                 (int)MIN(p.padded_width - column, (int64_t)4), 0);
    });
}

constexpr int SPARE_BYTES = THREADS / WARP * sizeof(double);

const struct kernel zero_kernel = make_kernel("zero", zero, THREADS);
const struct kernel squares_kernel = make_kernel("squares", sum_squares, THREADS, SPARE_BYTES);
const struct kernel total_kernel = make_kernel("squares total", add_total, THREADS, SPARE_BYTES);
const struct kernel adamw_kernel = make_kernel("adamw", adamw, THREADS);
const struct kernel repack_kernel = make_kernel("repack", recast, THREADS, 0, true);
const struct kernel recast_kernel = make_kernel("recast", recast, THREADS);
