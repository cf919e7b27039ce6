// What `tools`, `tool_choice` and `parallel_tool_calls` ask of a reply.
#pragma once

#include "text/grammar/grammar.h"

// It borrows from the request.
struct tools {
    const json_t *list;
    int max_calls;      // 0 when calls are not looked for
    bool is_forced;     // the reply is calls and nothing else
    const json_t *only; // the name that tool_choice gives, or NULL
};

bool tools_read(struct tools *tools, const json_t *body, struct error *err);
// Whether a tool says "strict": true, and so is held to its parameters even when no call is forced.
bool tools_are_strict(const struct tools *tools);
// One call, as Qwen's templates write it.
bool tools_call_rule(grammar_rule *rule, struct grammar *grammar, const struct tools *tools,
                     struct error *err);
