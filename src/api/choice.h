// One of a request's `n` replies as it grows: its tokens, its text and why it ended.
#pragma once

#include "api/params.h"
#include "api/scores.h"
#include "text/tokenizer.h"

struct choice {
    struct scores tokens;
    struct detokenizer detokenizer;
    struct buffer text;

    const char *finish_reason; // "stop" or "length"; NULL while it runs
    const char *stop_string;   // the request's string that ended it, or NULL
    int32_t stop_token;        // the request's token that ended it, or -1

    // What chunks have carried so far.
    int64_t sent_tokens;
    size_t sent_bytes;
    bool sent_finish;
};

void choice_start(struct choice *choice, const struct params *params, const struct tokenizer *tokenizer);
void choice_free(struct choice *choice);

// Adds a token, which may finish the choice. False when out of memory.
bool choice_add(struct choice *choice, const struct params *params, const struct token_score *score,
                enum finish_reason finish);
// How much of the text no later token can take back: all but an ending that may grow into a stop string.
size_t choice_settled_bytes(const struct choice *choice, const struct params *params);
