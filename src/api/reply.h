// What a request has produced so far.
#pragma once

#include "api/choice.h"
#include "api/constraint.h"
#include "api/pooling.h"

enum {
    REPLY_MAX_CHOICES = 16384 // `n` for each prompt
};

struct reply {
    const qvl_engine *instance;
    struct model_pick pick;
    struct weight_version version; // of the base weights, from before the first token
    struct params params;
    char id[33]; // hex digits
    int64_t created;

    struct inputs inputs;
    struct pooling pooling;
    struct constraint *constraint; // NULL when the text is free
    struct choice *choices;        // [choice_count], prompt by prompt
    int choice_count;
    int64_t completion_tokens, cached_tokens;

    // The stream's progress.
    int opened_choices;
    int next_choice; // they take turns
    bool sent_chunk;
};

// Reads a request into a zeroed reply and builds its prompts. Even on failure, free the reply and
// release the pick's adapter.
bool reply_prepare(struct reply *reply, const qvl_engine *instance, enum request_kind kind,
                   const char *request, struct error *err);
// What the engine needs for one of the prompts, but for a listener.
struct engine_request reply_job(const struct reply *reply, int input);
void reply_free(struct reply *reply);
