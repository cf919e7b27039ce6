// The threads under the CPU kernels. The caller works too, so a pool of one starts no thread.
#pragma once

#include "base/error.h"

struct pool;

// `thread` is below pool_threads() and picks per-thread scratch. Tasks are handed out as threads
// come free, so a result must never depend on it.
typedef void pool_task(const void *context, int64_t task, int thread);

struct pool *pool_create(int threads, struct error *err);
void pool_destroy(struct pool *pool);
int pool_threads(const struct pool *pool);
// One turn of a loop that polls memory. It leaves the core to its other hardware thread.
void pool_relax(unsigned polls);
// Runs tasks 0 to count - 1 and returns when all have ended. One caller at a time.
void pool_run(struct pool *pool, int64_t count, pool_task *task, const void *context);
