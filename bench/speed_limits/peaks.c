#include "peaks.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/util.h"

// Each adds the products of the lanes of `a` and `b` to `sum`. AVX2 sums bytes' products in 16 bits.
#if defined(__AVX512VNNI__)
#include <immintrin.h>
typedef __m512i vector;
#define INT16(sum, a, b) _mm512_dpwssd_epi32(sum, a, b)
#define INT8(sum, a, b) _mm512_dpbusd_epi32(sum, a, b)
#define IN_REGISTER "+v"
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256i vector;
#define INT16(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#define INT8(sum, a, b) _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b))
#define IN_REGISTER "+x"
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
typedef int32x4_t vector;
#define INT16(sum, a, b)                                                                                     \
    vmlal_high_s16(vmlal_s16(sum, vget_low_s16((int16x8_t)(a)), vget_low_s16((int16x8_t)(b))),               \
                   (int16x8_t)(a), (int16x8_t)(b))
#define INT8(sum, a, b) vdotq_s32(sum, (int8x16_t)(a), (int8x16_t)(b))
#define IN_REGISTER "+w"
#else
typedef int vector [[gnu::vector_size(16)]];
#endif

constexpr int TRIALS = 12;
constexpr int64_t PIECE_BYTES = 2 << 20;
constexpr int64_t PIECES = 1024; // far more than any cache holds
constexpr int64_t AHEAD = 2048 / sizeof(vector);
constexpr int64_t LINE = 64 / sizeof(vector);

// Tasks a second.
static double best_rate(struct pool *pool, int64_t tasks, pool_task *task, const void *context) {
    double best = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        double began = clock_seconds();
        pool_run(pool, tasks, task, context);
        double rate = (double)tasks / (clock_seconds() - began);
        best = MAX(best, rate);
    }
    return best;
}

struct reading {
    const vector *memory;
    int streams; // processors differ in how many they need to keep the bus busy
};

static void read_piece(const void *context, int64_t piece, int) {
    const struct reading *reading = context;
    int64_t length = PIECE_BYTES / (int64_t)sizeof(vector) / reading->streams;
    const vector *first = reading->memory + piece * reading->streams * length;
    vector sum = {};
    for (const vector *at = first; at < first + length; at += LINE)
        for (int stream = 0; stream < reading->streams; stream++) {
            __builtin_prefetch(at + stream * length + AHEAD);
            for (int i = 0; i < LINE; i++)
                sum ^= at[stream * length + i];
        }
    __asm__ volatile("" : : "m"(sum));
}

#ifdef IN_REGISTER
constexpr int SUMS = 12;
constexpr int ROUNDS = 1 << 18;

// The empty statements keep the compiler from sharing a product between sums, or from dropping one.
#define DEFINE_LOOP(name, ADD_PRODUCTS)                                                                      \
    static void name(const void *, int64_t, int) {                                                           \
        vector sums[SUMS] = {}, a = {1, 2}, b = {3, 4};                                                      \
        for (int round = 0; round < ROUNDS; round++)                                                         \
            _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) {                                        \
                __asm__ volatile("" : IN_REGISTER(a), IN_REGISTER(b));                                       \
                sums[i] = ADD_PRODUCTS(sums[i], a, b);                                                       \
                __asm__ volatile("" : IN_REGISTER(sums[i]));                                                 \
            }                                                                                                \
    }

DEFINE_LOOP(multiply_int16, INT16)
DEFINE_LOOP(multiply_int8, INT8)

static double operations_rate(struct pool *pool, pool_task *loop, int lane_bytes) {
    return best_rate(pool, 32L * pool_threads(pool), loop, NULL) * 2 * SUMS * ROUNDS * sizeof(vector) /
           lane_bytes;
}
#endif

bool peaks_measure(struct pool *pool, struct peaks *peaks, struct error *err) {
    size_t bytes = (PIECES + 1) * PIECE_BYTES; // with room to prefetch past the end
    vector *memory = aligned_alloc(PIECE_BYTES, bytes);
    if (!memory)
        return fail_memory(err);
    madvise(memory, bytes, MADV_HUGEPAGE);
    memset(memory, 1, bytes);
    *peaks = (struct peaks){};
    for (int streams = 1; streams <= 4; streams *= 2) {
        double rate = PIECE_BYTES * best_rate(pool, PIECES, read_piece, &(struct reading){memory, streams});
        peaks->bytes = MAX(peaks->bytes, rate);
    }
    free(memory);
#ifdef IN_REGISTER
    peaks->int16 = operations_rate(pool, multiply_int16, 2);
    peaks->int8 = operations_rate(pool, multiply_int8, 1);
#endif
    return true;
}
