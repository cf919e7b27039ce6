// Checks and times every operation of a back end, against plain double-precision loops.
// It needs no test library, so that it also builds for other processors.
#pragma once

#include <stddef.h>

#include "ops/ops.h"

enum {
    MAX_PEERS = 16
};

// Which of a back end's settings bear on a check.
enum sweep {
    SWEEP_ROWS,
    SWEEP_PRODUCTS,
    SWEEP_ATTENTION,
    SWEEP_BATCHES,
};

struct subject {
    const char *tier, *precision;
    bool is_float32;
    struct backend *backend;
    // Puts `backend` in one of the ways of running that must give the same bits, and names it in
    // `setting`. Index 0 is the default. Past the last, it restores that and returns false.
    bool (*use_setting)(struct subject *subject, enum sweep sweep, int index);
    char setting[48];
    int64_t (*count_replays)(const struct subject *subject); // NULL for a back end without graphs
};

static inline bool is_device(const struct subject *subject) {
    return subject->backend->ops->is_device;
}

static inline bool is_bfloat16(const struct subject *subject) {
    return subject->backend->ops->narrow_type == DTYPE_BF16;
}

// check_ops.c

struct options {
    bool is_timing, is_shapes;
    const char *only; // one group of checks, or NULL
};

// Runs what the options ask for, on a back end that `open` sets and `close` destroys. Each group of checks
// gets a new one, as a failed back end stays failed.
struct fixture {
    bool (*open)(struct subject *subject, const struct options *options, struct error *err);
    void (*close)(struct subject *subject, const struct options *options);
    void (*time)(const struct subject *subject);
};

void run_groups(struct subject *subject, const struct fixture *fixture, const struct options *options);

// cuda.c, or no_cuda.c. False, with the reason, when there is no device.
bool run_cuda(const struct options *options, struct error *err);
// peers.c, or no_cuda.c. Checks the collectives in `count` new processes, with a GPU each. Returns the exit
// status.
int run_peers(int count);

// verdicts.c

// Names the case in the messages that follow, and seeds its random numbers from the name.
void begin_case(const char *format, ...) PRINTF_LIKE(1, 2);
// Counts a check, and prints the message when it does not hold.
bool expect(const struct subject *subject, bool holds, const char *format, ...) PRINTF_LIKE(3, 4);
// Waits for the back end, and expects no failure. After one, checks fail without a message until
// forget_failure.
void finish(const struct subject *subject);
void forget_failure(void);
// Prints the counts, and returns the exit status.
int report_verdicts(void);

struct comparison {
    int64_t rows, width;
    double tolerance; // of the root of the summed squared error, over that of the summed squares
    bool is_narrow;   // the half unit that rounding to the narrow type may cost is not counted
};

double relative_error(const struct subject *subject, const float *values, const double *exact, int64_t count,
                      bool is_narrow);
bool expect_close(const struct subject *subject, const char *what, const float *values, const double *exact,
                  struct comparison comparison);
// The same bits, but any NaN is as good as another.
bool expect_same(const struct subject *subject, const float *values, const float *wanted, int64_t rows,
                 int64_t width, const char *format, ...) PRINTF_LIKE(6, 7);

// numbers.c

void seed_random(const char *name);
int32_t random_below(int64_t limit);
float *random_floats(int64_t count, float deviation); // on the host

// To the nearest, with ties to even.
uint16_t bfloat16_bits(float value);
float bfloat16_value(uint16_t bits);
double half_value(uint16_t bits, enum dtype dtype);
float round_narrow(const struct subject *subject, float value);
float *round_all_narrow(const struct subject *subject, float *values, int64_t count); // in place
// Rounds the values to `dtype` in place, and returns them in that type, `offset` bytes into an allocation.
void *encode_as(enum dtype dtype, float *values, int64_t count, int offset);

// memory.c. All test memory starts out as NaN. What operations may write lies between guards.

void *host_bytes(int64_t bytes);
#define HOST_ARRAY(type, count) ((type *)host_bytes((count) * (int64_t)sizeof(type)))
void *device_bytes(const struct subject *subject, int64_t bytes);
float *device_floats(const struct subject *subject, int64_t count);
void *pinned_bytes(const struct subject *subject, int64_t bytes); // from alloc_host

void *to_device(const struct subject *subject, const void *host, int64_t bytes);
void *to_host(const struct subject *subject, const void *device, int64_t bytes);
float *floats_to_device(const struct subject *subject, const float *host, int64_t count);
// The host's side is always float32.
float *rows_to_device(const struct subject *subject, const float *host, int64_t rows, int64_t width,
                      bool is_narrow);
float *rows_to_host(const struct subject *subject, const float *device, int64_t rows, int64_t width,
                    bool is_narrow);

// Frees what was allocated since the mark, or all, and expects the guards untouched.
int memory_mark(void);
void release_since(const struct subject *subject, int mark);
void release_all(const struct subject *subject);

// The groups

void check_transfers(struct subject *subject);
void check_rows(struct subject *subject);
void check_pick(struct subject *subject);
void check_linear(struct subject *subject);
void check_quantised(struct subject *subject);
void check_experts(struct subject *subject);
void check_attention(struct subject *subject);
void check_steps(struct subject *subject);
void check_training(struct subject *subject);
void check_cuda_codes(struct subject *subject); // cuda_codes.c, or no_cuda.c

void check_true_linear(struct subject *subject);
void check_true_experts(struct subject *subject);
void check_true_attention(struct subject *subject);
void check_true_training(struct subject *subject);

void time_operations(const struct subject *subject);
void time_training(const struct subject *subject);
void time_cuda_operations(const struct subject *subject);
