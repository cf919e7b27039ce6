// A reply as OpenAI's JSON, whole or in chunks. Functions that return JSON give a new reference, or NULL
// when out of memory.
#pragma once

#include "api/reply.h"

json_t *render_reply(const struct reply *reply);
// Sets `*chunk` to all that is new of one choice, which then counts as sent. False when nothing is new.
bool render_next_chunk(struct reply *reply, json_t **chunk);
// The last chunk of a stream that asked for usage.
json_t *render_usage_chunk(const struct reply *reply);
