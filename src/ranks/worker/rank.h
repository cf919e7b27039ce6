// qvl-rank is the program that MPI runs. Unlike the library, it ends when anything goes wrong.
#pragma once

#include <mpi.h>
#include <stdatomic.h>

#include "ops/peers.h"
#include "ranks/wire.h"

// Of messages between rank 0 and the others.
enum tag {
    TAG_BEAT,
    TAG_FAILURE,
    TAG_LANES, // plus the back end's index: messages one way, and replies the other
};

// Rank r is member r % ranks of replica r / ranks.
struct rank {
    int number, count;
    int replica, member;
    struct cluster_options options;
    const struct ops *ops;
    int threads;
    int *sockets; // rank 0's, to the front
};

// It stays the same once the lanes run.
extern struct rank this_rank;

// watch.c

// Tells the front why, and ends the process. Any thread may call.
[[noreturn]] void rank_fail(const char *format, ...) PRINTF_LIKE(1, 2);
void *rank_require(void *memory);
// A lane's thread says when it begins a piece of work, and when it is idle or only waits for others.
void watch_adopt_thread(int lane);
void watch_set_busy(bool is_busy);
// For a launch that the front is part of. It gives the front a second or less once any process has ended, so
// the ranks of a machine watch each other's, and outlast a SIGTERM that goes to them all.
void watch_launch(MPI_Comm neighbours);
// Beats until the front asks to stop and `threads` have each written a byte to `pipe`.
void watch_ranks(int pipe, int threads);

// waiting.c. MPI's own waits spin for ever, and these sleep once a wait has grown long.

enum patience {
    WAIT_EAGERLY, // for a peer that is about to arrive
    WAIT_LAZILY,  // for work that may not come
};

void wait_for_requests(MPI_Request *requests, int count);
// For a counter that another process raises.
void wait_for_count(const atomic_int_least64_t *counter, int64_t least);
// Returns its size.
int wait_for_message(MPI_Message *message, int source, int tag, enum patience patience);
void wait_for_barrier(MPI_Comm group);
// Whether it is true for any rank of the group.
bool wait_for_any(MPI_Comm group, bool is_true);
// Gives every rank's `bytes`, in order.
void wait_for_each(MPI_Comm group, void *all, const void *own, int bytes);

// mailbox.c. Every rank of the group makes each call.

// NULL unless the group has several ranks, all on one machine, and MPI can share memory among them.
struct mailbox *mailbox_create(MPI_Comm group);
void mailbox_destroy(struct mailbox *mailbox);
void mailbox_gather(struct mailbox *mailbox, const struct gather_args *args);

// peers.c

// The group's collectives, on the back end's memory. `group` must last as long as they do.
struct peers *peers_create(struct backend *backend, MPI_Comm *group, bool uses_graphs);
