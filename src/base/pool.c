#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

// A decode step is hundreds of short jobs, and waking a sleeper costs more than most of them. So a
// worker polls for this long before it sleeps.
static constexpr double POLL_SECONDS = 0.002;

struct worker {
    struct pool *pool;
    pthread_t thread;
    int index;
};

// A job ends when its tasks have, not when every worker has reported in: a worker that the system
// has set aside delays nobody unless it holds a task.
struct pool {
    alignas(64) atomic_int_least64_t unclaimed; // the job's tasks that nobody has taken
    alignas(64) atomic_int_least64_t unfinished;
    alignas(64) pool_task *task; // these three are read only while holding a task
    const void *context;
    int64_t count;

    atomic_int sleepers;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int threads;
    struct worker workers[]; // from 1; thread 0 is the caller
};

void pool_relax(unsigned polls) {
    if (polls % 256 == 255) // with more threads than cores, the one we wait for needs ours
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_tasks(struct pool *pool, int thread) {
    int64_t left = atomic_load(&pool->unclaimed);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1))
            continue;
        pool->task(pool->context, pool->count - left, thread);
        atomic_fetch_sub(&pool->unfinished, 1);
        left = atomic_load(&pool->unclaimed);
    }
}

static bool is_idle(struct pool *pool) {
    return atomic_load(&pool->unclaimed) == 0 && !atomic_load(&pool->stopping);
}

static void wait_for_work(struct pool *pool) {
    double deadline = clock_seconds() + POLL_SECONDS;
    for (unsigned polls = 1; polls % 64 != 0 || clock_seconds() < deadline; polls++) {
        if (!is_idle(pool))
            return;
        pool_relax(polls);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (is_idle(pool))
        pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void wake_sleepers(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *argument) {
    struct worker *worker = argument;
    while (!atomic_load(&worker->pool->stopping)) {
        run_tasks(worker->pool, worker->index);
        wait_for_work(worker->pool);
    }
    return NULL;
}

struct pool *pool_create(int threads, struct error *err) {
    size_t bytes = round_up((int64_t)(sizeof(struct pool) + threads * sizeof(struct worker)), 64);
    struct pool *pool = aligned_alloc(64, bytes);
    if (!pool) {
        (void)fail_memory(err);
        return NULL;
    }
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        struct worker *worker = &pool->workers[pool->threads];
        *worker = (struct worker){.pool = pool, .index = pool->threads};
        int code = pthread_create(&worker->thread, NULL, work, worker);
        if (code != 0) {
            error_set(err, ERROR_MEMORY, "cannot start %d threads: %s; lower --threads", threads,
                      strerror(code));
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(struct pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->threads; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int pool_threads(const struct pool *pool) {
    return pool->threads;
}

void pool_run(struct pool *pool, int64_t count, pool_task *task, const void *context) {
    if (count == 1) {
        task(context, 0, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleepers) > 0)
        wake_sleepers(pool);
    run_tasks(pool, 0);
    for (unsigned polls = 0; atomic_load(&pool->unfinished) > 0; polls++)
        pool_relax(polls);
}
