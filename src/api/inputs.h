// A request's prompts: the one of a chat request, or those of the other kinds.
#pragma once

#include "api/scores.h"
#include "prompt/prompt.h"

enum {
    INPUTS_MAX = 4096,
    INPUTS_MAX_TOKENS = 1 << 23, // of all of them together
};

struct input {
    struct prompt prompt;
    json_t *text;         // a completions prompt that came as a string, or NULL
    struct scores scores; // of rows 1 onwards, as the engine reports them
};

// Zero-initialise to start, and free even after a failure.
struct inputs {
    struct input *items;
    int count;
    int64_t tokens;
    json_t *media; // the reply's `media`
};

bool inputs_of_chat(struct inputs *inputs, const struct prompt_context *context, const json_t *body,
                    struct error *err);
bool inputs_of_completion(struct inputs *inputs, const struct prompt_context *context, const json_t *body,
                          struct error *err);
// In their place: make room, and then build each from a chat request, or a completions request of one prompt.
bool inputs_allocate(struct inputs *inputs, size_t count, struct error *err);
bool inputs_build(struct inputs *inputs, int index, const struct prompt_context *context, json_t *request,
                  struct error *err);
void inputs_free(struct inputs *inputs);

// These return a new reference, or NULL.
json_t *input_ids(const struct input *input);
json_t *input_list_ids(const int32_t *ids, size_t count);
// Follows the request's add_special_tokens.
json_t *input_encode(const struct tokenizer *tokenizer, const json_t *request, const json_t *text,
                     struct error *err);
