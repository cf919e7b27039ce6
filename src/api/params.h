// How a request wants its reply made: its fields, over the engine's options, over the checkpoint's
// generation_config.json.
#pragma once

#include "api/instance.h"
#include "api/schema.h"
#include "base/arena.h"

enum {
    PARAMS_MAX_STOPS = 64,
    PARAMS_MAX_STOP_BYTES = 1024,
    PARAMS_MAX_STOP_TOKENS = 1024,
    PARAMS_COMPLETION_TOKENS = 16, // OpenAI's default max_tokens for completions
};

struct params {
    enum request_kind kind;
    struct engine_request job; // its sampling, choices, max_tokens and counts of log-probabilities
    bool has_seed;
    int prompt_logprobs; // as asked; `echo` may make the job's greater

    const char *stops[PARAMS_MAX_STOPS];
    int stop_count;
    const int32_t *stop_tokens; // the model's own `eos_count`, and then the request's
    int stop_token_count, eos_count;
    int64_t min_tokens;
    bool ignore_eos, include_stop;

    bool skip_special_tokens, return_token_ids, tokens_as_ids, echo;
    bool separate_reasoning, include_reasoning;
    bool stream, stream_usage, continuous_usage;
    struct arena arena; // holds all that the members point to
};

// `body` comes from schema_parse. Free `params` even on failure.
bool params_read(struct params *params, const qvl_engine *instance, enum request_kind kind,
                 const json_t *body, struct error *err);
void params_free(struct params *params);
