#include "ops/cuda/kernels/transfer.cuh"

#include "ops/noise.h"

// Calls visit(offset) for this thread's share of the block's bytes, a Unit at a time.
template <class Unit, class Visit> DEVICE void for_each_unit(int64_t bytes, Visit visit) {
    int64_t first = (int64_t)blockIdx.x * COPY_BLOCK_BYTES, end = MIN(first + COPY_BLOCK_BYTES, bytes);
    for (int64_t at = first + threadIdx.x * sizeof(Unit); at < end; at += TRANSFER_THREADS * sizeof(Unit))
        visit(at);
}

static __global__ void __launch_bounds__(TRANSFER_THREADS) copy(PARAMS(copy_params) p) {
    grid_wait();
    char *to = p.to + blockIdx.y * p.to_stride;
    const char *from = p.from + blockIdx.y * p.from_stride;
    if (((uintptr_t)to | (uintptr_t)from | p.bytes) % sizeof(uint4) == 0)
        for_each_unit<uint4>(p.bytes, [&](int64_t at) { *(uint4 *)(to + at) = *(const uint4 *)(from + at); });
    else
        for_each_unit<char>(p.bytes, [&](int64_t at) { to[at] = from[at]; });
}

static __global__ void __launch_bounds__(TRANSFER_THREADS) noise(PARAMS(noise_params) p) {
    grid_wait();
    for_each_unit<uint16_t>(p.bytes, [&](int64_t at) {
        bool is_repeat = at / 2 % p.line >= p.period;
        uint64_t bits = noise_bits(p.flip, at / 2 - (is_repeat ? p.period : 0));
        p.to[at / 2] = (uint16_t)(((bits & 0x83FF) | 0x3C00) ^ (is_repeat ? p.flip : 0));
    });
}

static __global__ void __launch_bounds__(TRANSFER_THREADS) compare(PARAMS(copy_params) p) {
    grid_wait();
    for_each_unit<uint32_t>(p.bytes, [&](int64_t at) {
        if (*(const uint32_t *)(p.from + at) != *(const uint32_t *)(p.from + p.from_stride + at))
            *(int32_t *)p.to = 1;
    });
}

template <class T> DEVICE void write_run(T *to, const float (&values)[CONVERT_RUN], int count) {
    if (count >= CONVERT_RUN && (uintptr_t)to % 16 == 0) {
        put_four(to, make_float4(values[0], values[1], values[2], values[3]));
        put_four(to + 4, make_float4(values[4], values[5], values[6], values[7]));
        return;
    }
#pragma unroll
    for (int i = 0; i < CONVERT_RUN; i++)
        if (i < count)
            put(to + i, values[i]);
}

static __global__ void __launch_bounds__(TRANSFER_THREADS) convert(PARAMS(convert_params) p) {
    grid_release();
    grid_wait();
    converted<CONVERT_RUN> own(p);
    if (!own.exists)
        return;
    int64_t at = own.row * p.to_stride + own.column;
    if (p.to_type == DTYPE_F32)
        write_run((float *)p.to + at, own.values, p.padded_width - own.column);
    else
        write_run((bfloat16 *)p.to + at, own.values, p.padded_width - own.column);
}

const struct kernel copy_kernel = make_kernel("copy", copy, TRANSFER_THREADS, 0, true);
const struct kernel pack_kernel = make_kernel("pack", convert, TRANSFER_THREADS, 0, true);
const struct kernel convert_kernel = make_kernel("convert", convert, TRANSFER_THREADS);
const struct kernel noise_kernel = make_kernel("noise", noise, TRANSFER_THREADS, 0, true);
const struct kernel compare_kernel = make_kernel("compare", compare, TRANSFER_THREADS);
