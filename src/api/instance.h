// One opened model: all that stands between JSON and the engine's tokens. Once it is open only
// its engine, adapters and metrics change. It lasts until the caller and every request have let go of it.
#pragma once

#include <limits.h>
#include <stdatomic.h>

#include "api/adapters.h"
#include "api/metrics.h"
#include "api/options.h"
#include "api/schema.h"
#include "engine/engine.h"
#include "media/source.h"
#include "prompt/prompt.h"
#include "text/grammar/grammar.h"

enum {
    INSTANCE_MAX_EOS = CONFIG_MAX_EOS + 1
};

struct qvl_engine {
    atomic_int references;
    qvl_options options;
    struct reporter reporter; // passes valid UTF-8 on to options.callbacks

    char folder[PATH_MAX];
    char name[PATH_MAX]; // in replies
    struct model_config config;
    json_t *labels; // a classifier's names; otherwise empty
    struct tokenizer *tokenizer;
    struct template *template; // NULL when the checkpoint has none
    bool has_thinking_switch;
    struct grammar_vocabulary *vocabulary;
    struct buffer media_hosts;
    struct source_policy sources;
    struct prompt_context prompts;  // points into this struct
    int64_t interactive_max_pixels; // the limit for someone who is waiting; 0 where the usual one will do
    struct engine_options engine_options;
    struct engine_plan plan;

    // Only with weights.
    int64_t created;
    struct adapters *adapters;
    struct metrics *metrics;
    struct engine *engine; // NULL again after qvl_close
};

// Opens everything but the weights.
qvl_engine *instance_open_metadata(const qvl_options *options, qvl_error *err);
// For one that is to train. Does nothing with a single rank.
bool instance_start_ranks(qvl_engine *instance, struct error *err);
// schema_parse, with the options' template variables under a conversation's own.
json_t *instance_parse_request(const qvl_engine *instance, const char *text, enum request_kind kind,
                               struct error *err);
// `prompts`, with the pixel limits that an adapter was trained at wherever the options set none.
struct prompt_context instance_prompts(const qvl_engine *instance, struct pixel_defaults adapter);
// Writes the tokens that end a reply, and returns their number.
int instance_list_eos(const qvl_engine *instance, int32_t tokens[INSTANCE_MAX_EOS]);
void instance_retain(qvl_engine *instance);
void instance_release(qvl_engine *instance);
