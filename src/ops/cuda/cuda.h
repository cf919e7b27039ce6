// The CUDA back end. A build without the toolkit has the same calls, and finds no device.
#pragma once

#include "ops/peers.h"

struct cuda_device {
    char name[256];
    char uuid[16];
    int processors;
    bool is_hopper;
    int64_t total_bytes, free_bytes;
};

// Whether the machine shows a GPU. It takes none of its memory.
bool cuda_is_present(void);
// For a process that is rank `own` of `count` on this machine: gives it a GPU of its own, before any other
// call. Where each rank sees just one, that is taken to be its own.
bool cuda_choose_device(int own, int count, struct error *err);
// Describes the chosen GPU, or else the first visible one. The error is ERROR_NOT_FOUND when the machine
// shows none, and ERROR_UNSUPPORTED or ERROR_DEVICE when it has one that this build cannot use.
bool cuda_find_device(struct cuda_device *device, struct error *err);
// The table's sizes need no device. NULL in a build without CUDA.
const struct ops *cuda_find_ops(bool is_float32);

// `threads` copy weights and pixels into pinned memory.
struct backend *cuda_create(const struct ops *ops, int threads, struct error *err);
// The most device memory that a back end holds for itself.
int64_t cuda_scratch_bytes(enum quant quant);

// Processes with a GPU each, and how their hosts talk.
struct cuda_team {
    int own, count;
    // All call it together, and each gets everyone's `bytes`, in order.
    void (*share)(void *user, void *all, const void *own, int bytes);
    void *user;
    bool uses_graphs; // for its gathers; at most one team of a back end may
};

// Connects the back end to its peers' through NCCL. The whole team calls this together.
//
// Any operation may wait for the peers to submit the collectives so far. So each must submit its own before
// it waits for another in any other way.
struct peers *cuda_create_peers(struct backend *backend, const struct cuda_team *team, struct error *err);
// False once this GPU or a link to a peer has failed. A collective then never ends, so another thread asks.
bool cuda_check_peers(struct error *err);
