// Collectives: over MPI between CPUs, and over NCCL between GPUs.
#include <stdlib.h>

#include "ranks/worker/rank.h"

enum {
    PIECE_BYTES = 1 << 30 // MPI counts in ints
};

struct mpi_peers {
    struct peers peers;
    MPI_Comm group;
    struct mailbox *mailbox; // or NULL
    MPI_Request requests[];  // two for each peer
};

// A peer's columns of every row, which MPI copies straight from their place, or to it.
static MPI_Datatype describe_columns(const struct gather_args *args, int peer) {
    MPI_Datatype type;
    MPI_Type_create_hvector((int)args->count, (int)((args->edges[peer + 1] - args->edges[peer]) / 2),
                            args->stride, MPI_UINT16_T, &type);
    MPI_Type_commit(&type);
    return type;
}

static void gather(struct peers *peers, const struct gather_args *args) {
    struct mpi_peers *mpi = (struct mpi_peers *)peers;
    if (mpi->mailbox) {
        mailbox_gather(mpi->mailbox, args);
        return;
    }
    MPI_Datatype own = describe_columns(args, peers->own);
    int count = 0;
    for (int step = 1; step < peers->count; step++) {
        int to = (peers->own + step) % peers->count, from = (peers->own + peers->count - step) % peers->count;
        MPI_Datatype theirs = describe_columns(args, from);
        MPI_Irecv((char *)args->rows + args->edges[from], 1, theirs, from, 0, mpi->group,
                  &mpi->requests[count++]);
        MPI_Isend((char *)args->rows + args->edges[peers->own], 1, own, to, 0, mpi->group,
                  &mpi->requests[count++]);
        MPI_Type_free(&theirs);
    }
    MPI_Type_free(&own);
    wait_for_requests(mpi->requests, count);
}

static void exchange(struct peers *peers, const struct parcel *out, const struct parcel *in) {
    struct mpi_peers *mpi = (struct mpi_peers *)peers;
    for (int64_t done = 0, count = 1; count > 0; done += PIECE_BYTES) {
        count = 0;
        for (int peer = 0; peer < peers->count; peer++) {
            if (peer != peers->own && in[peer].bytes > done)
                MPI_Irecv((char *)in[peer].data + done, (int)MIN(in[peer].bytes - done, PIECE_BYTES),
                          MPI_BYTE, peer, 0, mpi->group, &mpi->requests[count++]);
            if (peer != peers->own && out[peer].bytes > done)
                MPI_Isend((char *)out[peer].data + done, (int)MIN(out[peer].bytes - done, PIECE_BYTES),
                          MPI_BYTE, peer, 0, mpi->group, &mpi->requests[count++]);
        }
        wait_for_requests(mpi->requests, (int)count);
    }
}

static void destroy(struct peers *peers) {
    mailbox_destroy(((struct mpi_peers *)peers)->mailbox);
    free(peers);
}

static void share(void *group, void *all, const void *own, int bytes) {
    wait_for_each(*(MPI_Comm *)group, all, own, bytes);
}

struct peers *peers_create(struct backend *backend, MPI_Comm *group, bool uses_graphs) {
    int own, count;
    MPI_Comm_rank(*group, &own);
    MPI_Comm_size(*group, &count);
    if (backend->ops->is_device && count > 1) {
        struct error err;
        struct peers *peers = cuda_create_peers(
            backend, &(struct cuda_team){own, count, share, (void *)group, uses_graphs}, &err);
        if (!peers)
            rank_fail("%s", err.message);
        return peers;
    }
    struct mpi_peers *mpi = rank_require(malloc(sizeof *mpi + 2 * (size_t)count * sizeof(MPI_Request)));
    mpi->peers = (struct peers){own, count, gather, exchange, destroy};
    mpi->group = *group;
    mpi->mailbox = mailbox_create(*group);
    return &mpi->peers;
}
