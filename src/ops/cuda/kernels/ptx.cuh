// Every instruction that plain CUDA C cannot spell, but for Hopper's own (hopper.cuh). The tests' stand-in
// for the runtime has a second version of both files, which lets the same kernels run on a CPU.
#pragma once

#include <stdint.h>

#define DEVICE static __device__ __forceinline__
// The one parameter of a kernel.
#define PARAMS(type) const __grid_constant__ type

// The block's dynamic shared memory, aligned to 1024 bytes.
DEVICE char *shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

DEVICE uint32_t shared_address(const void *shared) {
    return (uint32_t)__cvta_generic_to_shared(shared);
}

// On Hopper a kernel may start while those before it still run. It calls grid_release to let the next one
// start, and every thread calls grid_wait before it returns, writes global memory, or reads any but staged
// data and packed matrices. So never mark other memory __restrict__: its loads could move above the wait.
DEVICE void grid_release() {
#if __CUDA_ARCH__ == 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void grid_wait() {
#if __CUDA_ARCH__ == 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Barrier `id`, from 1 to 15, for `threads` threads in whole warps.
DEVICE void sync_threads_of(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void arrive_threads_of(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Starts to fill 16 aligned bytes: the first `bytes` from `global`, and the rest with zeros. Give it no cache
// policy: ptxas 13.0 then puts the descriptor in an odd register on Hopper.
DEVICE void copy_async(void *shared, const void *global, int bytes = 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes)
                 : "memory");
}

// Closes the thread's current group of copies.
DEVICE void copy_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of the thread's groups but the newest PENDING.
template <int PENDING> DEVICE void copy_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A hint, which may come before grid_wait.
DEVICE void prefetch_l2(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Four 8 x 8 matrices of 16-bit values. Lane l points at row l % 8 of matrix l / 8, and receives, of
// each matrix, row l / 4 at columns 2 * (l % 4) and the next.
DEVICE void load_matrices(uint32_t (&to)[4], const void *shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&to)[4], const void *shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
}

// sums[16][8] += a[16][16] * b[8][16]^T, on bfloat16. With g = lane / 4 and c = 2 * (lane % 4), a lane
// holds sums (g, c), (g, c + 1), (g + 8, c), (g + 8, c + 1); the pairs of a at (g, c), (g + 8, c),
// (g, c + 8), (g + 8, c + 8); and the pairs of b at (g, c), (g, c + 8).
DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Two bfloat16 values, rounded to nearest even.
DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// a * b + c on two bfloat16 values each, rounded once.
DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

DEVICE float widen_float16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Both are within 2 units in the last place, and flush denormals to zero.
DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float reciprocal_fast(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
