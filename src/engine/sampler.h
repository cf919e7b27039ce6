// Draws and scores tokens from rows of logits on the host.
#pragma once

#include "engine/request.h"

struct logits {
    const float *values; // [vocab_size], finite
    struct normalizer normalizer;
};

struct sampler {
    const struct model_config *config;
    int32_t vocab_size, tokenizer_size;
    bool reports_processed;
    float *processed;           // [vocab_size]
    int32_t *counts;            // [vocab_size], zero between calls
    struct token_logprob *best; // [vocab_size]; a score's `top` points here until the next call
};

// Call sampler_free even when it fails.
bool sampler_init(struct sampler *sampler, const struct model_config *config,
                  const struct engine_options *options);
void sampler_free(struct sampler *sampler);

struct token_score sampler_score(struct sampler *sampler, const struct logits *logits, int32_t token,
                                 int top_count);
// The sequence's next token: a function of the logits, the request, the choice and the position.
bool sampler_draw(struct sampler *sampler, const struct logits *logits, const struct sequence *sequence,
                  struct token_score *score, struct error *err);
