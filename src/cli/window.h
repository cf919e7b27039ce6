// The loop of `qvl batch`. It keeps a bounded window of jobs in the engine, so that they share its
// steps, and writes each line as soon as all before it are out. One thread does both, and sleeps only
// in poll(), on the input and on the engine's wake-ups.
#pragma once

#include "cli/jobs.h"
#include "cli/results.h"

struct tally {
    int64_t replies, failures;
    int64_t kept, truncated;                  // among the replies
    int64_t prompt_tokens, completion_tokens; // of the replies that were not kept
};

// False, with the error printed, when it could not write a line for every job.
bool window_run(qvl_engine *engine, struct jobs *jobs, struct results *results, struct tally *tally);
