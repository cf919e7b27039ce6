// A growing list of tokens with their log-probabilities. Zero-initialise to start.
#pragma once

#include "base/buffer.h"
#include "engine/sampling.h"

struct scores {
    struct buffer entries; // one for each token
    struct buffer top;     // of struct token_logprob: every token's alternatives, end to end
    int64_t count;
};

// False when out of memory.
bool scores_append(struct scores *scores, const struct token_score *score);
// Its `top` lasts until the next append.
struct token_score scores_at(const struct scores *scores, int64_t index);
void scores_free(struct scores *scores);
