// Issues the picks of a step's output rows, and delivers their results to the listeners.
//
// A device may run a whole step between the two, so a sequence moves on when its pick is issued: its
// prompt row counts as scored, its choices fork, and its next token stands as ~i, for drawn[i].
// Delivery puts the token itself there, and always comes before the next step's picks are issued.
#pragma once

#include "engine/sampler.h"
#include "engine/scheduler.h"

// What a result is for.
struct recipient {
    struct sequence *sequence;
    int64_t row; // its logits speak of the row after it
};

struct picker {
    struct scheduler *scheduler;
    struct backend *backend;
    struct sampler sampler; // lists the last of the picks, which the back end has yet to be given
    const float *logits;    // that those are of

    int64_t count, room; // of picks that are not delivered
    struct recipient *recipients;
    struct pick_result *results; // from alloc_host
    int32_t *drawn;              // on the device

    int64_t ticket;       // of the last picker_submit
    bool is_submitted;    // and not yet waited for
    struct error failure; // the device's, which lasts; ERROR_NONE until then
};

// Call picker_free even when it fails.
bool picker_init(struct picker *picker, struct scheduler *scheduler, const struct engine_options *options,
                 struct error *err);
void picker_free(struct picker *picker);

// Adds the picks for a sequence's `row`, whose logits are row `at` of `logits`. Out of room, it waits and
// delivers those so far. Call picker_flush before the logits are overwritten.
void picker_add(struct picker *picker, struct sequence *sequence, int64_t row, const float *logits,
                int32_t at);
void picker_flush(struct picker *picker);
// Ends a request that has a readout, with its values from `row`, on the device. It waits for them.
void picker_read_out(struct picker *picker, struct sequence *sequence, const float *row);
// Starts all operations so far.
void picker_submit(struct picker *picker);
// Waits for the last picker_submit, and delivers every result, but for requests that have ended. If the
// device has failed, so does each request that is queued or has a pick.
void picker_deliver(struct picker *picker);
