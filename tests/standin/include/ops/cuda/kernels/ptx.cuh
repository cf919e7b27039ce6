// The stand-in's version of src/ops/cuda/kernels/ptx.cuh, which says what each of these does.
#pragma once

#define DEVICE static inline
#define PARAMS(type) const type &

using standin::copy_commit;
using standin::grid_wait;
using standin::shared_address;
using standin::shared_memory;

// The runtime takes every kernel to let the next one start at once.
DEVICE void grid_release() {
}

DEVICE void sync_threads_of(int id, int threads) {
    standin::sync_threads(id, threads, true);
}

DEVICE void arrive_threads_of(int id, int threads) {
    standin::sync_threads(id, threads, false);
}

DEVICE void copy_async(void *shared, const void *global, int bytes = 16) {
    standin::copy_async(shared, global, bytes);
}

template <int PENDING> DEVICE void copy_wait() {
    standin::copy_wait(PENDING);
}

DEVICE void prefetch_l2(const void *) {
}

DEVICE void load_matrices(uint32_t (&to)[4], const void *shared_row) {
    standin::load_matrices(to, shared_row, false);
}

DEVICE void load_matrices_transposed(uint32_t (&to)[4], const void *shared_row) {
    standin::load_matrices(to, shared_row, true);
}

DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    standin::mma(sums, a, b0, b1);
}

DEVICE uint32_t pack_pair(float low, float high) {
    auto rounded = [](float value) {
        uint32_t bits = __float_as_uint(value);
        return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
}

// The kernels' operands give results that a float32 holds exactly, so this too rounds only once.
DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    auto half = [&](int shift) {
        auto value = [&](uint32_t pair) { return __uint_as_float(pair >> shift << 16); };
        return fmaf(value(a), value(b), value(c));
    };
    return pack_pair(half(0), half(16));
}

DEVICE float widen_float16(uint16_t bits) {
    uint32_t rest = (bits & 0x7FFFu) << 13;
    float size =
        rest >= 0x7C00u << 13 ? __uint_as_float(rest | 0x7F800000) : __uint_as_float(rest) * 0x1p112f;
    return bits >> 15 ? -size : size;
}

DEVICE float flush_denormal(float x) {
    return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x;
}

DEVICE float exp2_fast(float x) {
    return flush_denormal(exp2f(x));
}

DEVICE float reciprocal_fast(float x) {
    return flush_denormal(1 / flush_denormal(x));
}
