#include <sched.h>
#include <time.h>

#include "base/clock.h"
#include "base/pool.h"
#include "ranks/worker/rank.h"

// How long a wait goes on before it sleeps. A core that has slept wakes late, which would keep its peer in a
// collective waiting for long enough to sleep in turn.
static constexpr double COLLECTIVE_S = 0.1;
static constexpr double NEXT_STEP_S = 0.004;
static constexpr double LONGEST_SLEEP_S = 0.02;
// Of the wait so far, which is then the most that sleeping adds to it.
static constexpr double SLEEP_SHARE = 1.0 / 32;

static void pause_since(double start, double awake_s) {
    double waited = clock_seconds() - start;
    if (waited < awake_s)
        sched_yield(); // with more ranks than cores, the one that we wait for needs ours
    else
        nanosleep(&(struct timespec){0, (long)(1e9 * MIN(waited * SLEEP_SHARE, LONGEST_SLEEP_S))}, NULL);
}

void wait_for_requests(MPI_Request *requests, int count) {
    double start = clock_seconds();
    watch_set_busy(false);
    for (int is_done = 0;; pause_since(start, COLLECTIVE_S)) {
        MPI_Testall(count, requests, &is_done, MPI_STATUSES_IGNORE);
        if (is_done)
            break;
    }
    watch_set_busy(true);
}

void wait_for_count(const atomic_int_least64_t *counter, int64_t least) {
    watch_set_busy(false);
    double start = clock_seconds();
    for (unsigned polls = 1; atomic_load(counter) < least; polls++) {
        if (polls % 1024 == 0)
            pause_since(start, COLLECTIVE_S);
        pool_relax(polls);
    }
    watch_set_busy(true);
}

int wait_for_message(MPI_Message *message, int source, int tag, enum patience patience) {
    double start = clock_seconds();
    MPI_Status status;
    int is_found = 0, bytes;
    watch_set_busy(false);
    for (;; pause_since(start, patience == WAIT_EAGERLY ? NEXT_STEP_S : 0)) {
        // Open MPI looks before it takes in what has arrived, so one probe would find it a sleep late.
        for (int probes = 0; probes < 2 && !is_found; probes++)
            MPI_Improbe(source, tag, MPI_COMM_WORLD, &is_found, message, &status);
        if (is_found)
            break;
    }
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    return bytes;
}

void wait_for_barrier(MPI_Comm group) {
    (void)wait_for_any(group, false);
}

bool wait_for_any(MPI_Comm group, bool is_true) {
    MPI_Request request;
    int value = is_true;
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_LOR, group, &request);
    wait_for_requests(&request, 1);
    return value;
}

void wait_for_each(MPI_Comm group, void *all, const void *own, int bytes) {
    MPI_Request request;
    MPI_Iallgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, group, &request);
    wait_for_requests(&request, 1);
}
