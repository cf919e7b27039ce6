// Log-probabilities as JSON. Each function returns a new reference, or NULL when out of memory.
#pragma once

#include <jansson.h>

#include "api/scores.h"
#include "text/tokenizer.h"

// OpenAI's {"content": [...]}, from token `first` on.
json_t *logprobs_of_reply(const struct tokenizer *tokenizer, const struct scores *scores, int64_t first);
// vLLM's list: null for the first position, which nothing predicts, then an object for each score.
json_t *logprobs_of_prompt(const struct tokenizer *tokenizer, const struct scores *scores);
