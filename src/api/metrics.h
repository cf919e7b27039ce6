// What an engine's requests have come to, for qvl_metrics. Any thread may count, and none takes a lock.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum outcome {
    OUTCOME_STOP,
    OUTCOME_LENGTH,
    OUTCOME_ABORT,
    OUTCOME_ERROR,
    OUTCOMES,
};

enum latency {
    LATENCY_FIRST_TOKEN,
    LATENCY_INTER_TOKEN,
    LATENCY_END_TO_END,
    LATENCIES,
};

enum {
    METRICS_MAX_BUCKETS = 24
};

// Zero-initialise to start.
struct metrics {
    _Atomic int64_t open_prompts;
    _Atomic int64_t prompt_tokens, generation_tokens;
    _Atomic int64_t outcomes[OUTCOMES]; // of choices
    struct histogram {
        _Atomic int64_t counts[METRICS_MAX_BUCKETS]; // each of its own bucket alone
        _Atomic int64_t microseconds;
    } latencies[LATENCIES];
};

void metrics_observe(struct metrics *metrics, enum latency latency, double seconds);
