#include "model/transfer.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    TASK_BYTES = 4 << 20 // so that two threads seldom wait for the same huge page
};

struct job {
    const struct transfer *transfer;
    atomic_bool *has_failed;
    struct error *err; // for the first to fail
};

static void transfer_part(const void *context, int64_t task, int thread) {
    (void)thread;
    const struct job *job = context;
    const struct transfer *transfer = job->transfer;
    struct error cause;
    char *block = transfer->files ? malloc(TRANSFER_BLOCK_BYTES) : NULL;
    bool ok = block || !transfer->files || fail_memory(&cause);
    int64_t end = MIN((task + 1) * TASK_BYTES, transfer->bytes);
    for (int64_t at = task * TASK_BYTES; ok && at < end && !*job->has_failed; at += TRANSFER_BLOCK_BYTES) {
        const char *from = (const char *)transfer->data + at;
        int64_t bytes = MIN(end - at, TRANSFER_BLOCK_BYTES);
        ok = (!block || tensor_set_read(transfer->files, block, from, bytes, &cause)) &&
             transfer->store(transfer->context, at, block ? block : from, bytes, &cause);
    }
    free(block);
    if (!ok && !atomic_exchange(job->has_failed, true))
        *job->err = cause;
}

bool transfer_run(const struct transfer *transfer, struct pool **pool, int threads, struct error *err) {
    atomic_bool has_failed = false;
    struct job job = {transfer, &has_failed, err};
    int64_t tasks = ceil_div(transfer->bytes, TASK_BYTES);
    if (tasks == 1 || threads == 1) {
        for (int64_t task = 0; task < tasks; task++)
            transfer_part(&job, task, 0);
        return !has_failed;
    }
    *pool = *pool ? *pool : pool_create(threads, err);
    if (*pool)
        pool_run(*pool, tasks, transfer_part, &job);
    return *pool && !has_failed;
}
