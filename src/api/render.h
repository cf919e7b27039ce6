// A reply as OpenAI's JSON, whole or in chunks. Functions that return JSON give a new reference, or NULL
// when out of memory.
#pragma once

#include "api/reply.h"

json_t *render_reply(const struct reply *reply);
// About how many tokens and log-probabilities that holds.
int64_t render_count_values(const struct reply *reply);
bool render_has_chunk(const struct reply *reply);
// When there is one: all that is new of one choice, which then counts as sent.
json_t *render_next_chunk(struct reply *reply);
// The last chunk of a stream that asked for usage.
json_t *render_usage_chunk(const struct reply *reply);
