// Requests that read something off each prompt's last row, and sample nothing: embeddings, relevance scores
// and labels (docs/pooling.md).
#pragma once

#include "api/inputs.h"
#include "api/instance.h"
#include "api/schema.h"

enum {
    POOLING_MAX_INPUTS = 2048
};

// Zero-initialise to start, and free even after a failure.
struct pooling {
    struct readout readout; // `values` holds every input's, one after another
    int32_t answers[2];     // a reranker's "yes" and "no"
    int dimensions;
    int64_t top_n;
    bool is_base64, is_raw;
    json_t *documents; // to be echoed, or NULL
};

bool pooling_prepare(struct pooling *pooling, struct inputs *inputs, const qvl_engine *instance,
                     const struct prompt_context *context, enum request_kind kind, const json_t *body,
                     struct error *err);
void pooling_free(struct pooling *pooling);

// pooling_prompts.c
bool pooling_build_prompts(struct inputs *inputs, const struct prompt_context *context,
                           enum request_kind kind, const json_t *body, struct error *err);

// pooling_results.c. The reply's `data` or `results`: a new reference, or NULL when out of memory.
json_t *pooling_results(const struct pooling *pooling, const qvl_engine *instance, enum request_kind kind,
                        int count);
