// How a request wants its reply made: its fields, over the engine's options, over the checkpoint's
// generation_config.json.
#pragma once

#include "api/instance.h"
#include "base/arena.h"

enum {
    PARAMS_MAX_STOPS = 64,
    PARAMS_MAX_STOP_BYTES = 1024,
    PARAMS_MAX_STOP_TOKENS = 1024,
};

struct params {
    struct engine_request job; // all but its prompt and listener
    const char *stops[PARAMS_MAX_STOPS];
    int stop_count;
    int eos_count; // job.stop_tokens starts with the model's own, and goes on with the request's
    bool include_stop, skip_special_tokens, return_token_ids;
    bool stream, stream_usage;
    struct arena arena; // holds all that the members point to
};

// `body` comes from schema_parse. Free `params` even on failure.
bool params_read(struct params *params, const qvl_engine *instance, const json_t *body, struct error *err);
void params_free(struct params *params);
