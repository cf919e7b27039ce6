// Gathers among ranks that share a machine, through memory that MPI maps into them all. MPI's own messages
// take three times as long between cores that share no cache.
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "ranks/worker/rank.h"

enum {
    LINE_BYTES = 64,
    SLOT_BYTES = 512 << 10,
};

// In each round a rank fills a slot, counts it, and reads the same slot of every other box. The slots take
// turns, so by the time that one is filled again, every reader has counted a later round.
struct box {
    alignas(LINE_BYTES) atomic_int_least64_t rounds;
    alignas(LINE_BYTES) char slots[2][SLOT_BYTES];
};

struct mailbox {
    MPI_Win window;
    int own, count;
    struct box *boxes[];
};

// A site may have chosen one-sided components that cannot share memory, such as Open MPI's osc=ucx.
static bool map_boxes(struct mailbox *mailbox, MPI_Comm group) {
    char *memory;
    MPI_Errhandler usual;
    MPI_Comm_get_errhandler(group, &usual);
    MPI_Comm_set_errhandler(group, MPI_ERRORS_RETURN);
    int code = MPI_Win_allocate_shared(sizeof(struct box) + LINE_BYTES, 1, MPI_INFO_NULL, group,
                                       (void *)&memory, &mailbox->window);
    MPI_Comm_set_errhandler(group, usual);
    MPI_Errhandler_free(&usual);
    if (code != MPI_SUCCESS || MPI_Win_set_errhandler(mailbox->window, MPI_ERRORS_RETURN) != MPI_SUCCESS)
        return false;
    for (int peer = 0; peer < mailbox->count; peer++) {
        if (MPI_Win_shared_query(mailbox->window, peer, &(MPI_Aint){0}, &(int){0}, (void *)&memory) !=
            MPI_SUCCESS)
            return false;
        mailbox->boxes[peer] = (struct box *)(void *)(memory + -(uintptr_t)memory % LINE_BYTES);
    }
    return true;
}

struct mailbox *mailbox_create(MPI_Comm group) {
    int count, near;
    MPI_Comm neighbours;
    MPI_Comm_size(group, &count);
    MPI_Comm_split_type(group, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &neighbours);
    MPI_Comm_size(neighbours, &near);
    MPI_Comm_free(&neighbours);
    if (count == 1 || near < count)
        return NULL;

    struct mailbox *mailbox = rank_require(calloc(1, sizeof *mailbox + count * sizeof(struct box *)));
    mailbox->count = count;
    MPI_Comm_rank(group, &mailbox->own);
    if (wait_for_any(group, !map_boxes(mailbox, group))) {
        free(mailbox); // and not the window, which only some may have
        return NULL;
    }
    atomic_store(&mailbox->boxes[mailbox->own]->rounds, 0);
    wait_for_barrier(group);
    return mailbox;
}

void mailbox_destroy(struct mailbox *mailbox) {
    if (mailbox)
        MPI_Win_free(&mailbox->window);
    free(mailbox);
}

// Writes past the cache where it can: a reader gets lines from memory sooner than from another core.
static void post(char *to, const char *from, int64_t bytes) {
    int64_t done = 0;
#ifdef __x86_64__
    for (; (uintptr_t)to % sizeof(__m128i) == 0 && done + (int64_t)sizeof(__m128i) <= bytes;
         done += sizeof(__m128i))
        _mm_stream_si128((void *)(to + done), _mm_loadu_si128((const void *)(from + done)));
#endif
    memcpy(to + done, from + done, bytes - done);
}

static void finish_posts(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

// A peer's columns of all rows are one run of bytes. This moves a slot's worth of it, from `first` on.
static void move_slot(char *slot, const struct gather_args *args, int peer, int64_t first, bool is_outward) {
    int64_t width = args->edges[peer + 1] - args->edges[peer];
    int64_t end = MIN(first + SLOT_BYTES, args->count * width);
    for (int64_t at = first, bytes; at < end; at += bytes, slot += bytes) {
        char *place = (char *)args->rows + at / width * args->stride + args->edges[peer] + at % width;
        bytes = MIN(width - at % width, end - at);
        if (is_outward)
            post(slot, place, bytes);
        else
            memcpy(place, slot, bytes);
    }
}

void mailbox_gather(struct mailbox *mailbox, const struct gather_args *args) {
    struct box *own = mailbox->boxes[mailbox->own];
    int64_t most = 0;
    for (int peer = 0; peer < mailbox->count; peer++)
        most = MAX(most, args->count * (args->edges[peer + 1] - args->edges[peer]));
    for (int64_t first = 0; first < most; first += SLOT_BYTES) {
        int64_t round = atomic_load(&own->rounds);
        move_slot(own->slots[round % 2], args, mailbox->own, first, true);
        finish_posts();
        atomic_store(&own->rounds, round + 1);
        for (int step = 1; step < mailbox->count; step++) {
            int peer = (mailbox->own + step) % mailbox->count;
            wait_for_count(&mailbox->boxes[peer]->rounds, round + 1);
            move_slot(mailbox->boxes[peer]->slots[round % 2], args, peer, first, false);
        }
    }
}
