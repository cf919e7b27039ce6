// What a request has produced, and its JSON: OpenAI's chat completion and its chunks. Functions that
// return JSON give a new reference, or NULL when out of memory.
#pragma once

#include "api/choice.h"

struct reply {
    const qvl_engine *instance;
    struct pick pick;
    struct params params;
    char id[48];
    int64_t created;

    struct prompt prompt;
    json_t *media;
    struct scores prompt_scores; // of rows 1 onwards
    int64_t cached_tokens;
    struct choice *choices; // [params.job.choices]
    bool sent_chunk;
};

// Reads a request into a zeroed reply and builds its prompt. Free the reply even on failure.
bool reply_prepare(struct reply *reply, const qvl_engine *instance, const char *request, struct error *err);
void reply_free(struct reply *reply);

json_t *reply_completion(const struct reply *reply);

// Whether the choice has anything that no chunk has carried.
bool reply_has_chunk(const struct reply *reply, int index);
// All of that, which then counts as sent.
json_t *reply_take_chunk(struct reply *reply, int index);
// The last chunk of a stream that asked for usage.
json_t *reply_usage_chunk(const struct reply *reply);

json_t *reply_prompt_ids(const struct prompt *prompt);
