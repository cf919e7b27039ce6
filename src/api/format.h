// The form that a request asks its answer to take, in whichever of three spellings: response_format,
// structured_outputs, or vLLM's older guided_json, guided_regex and guided_choice.
#pragma once

#include "text/grammar/grammar.h"

enum format_kind {
    FORMAT_FREE,
    FORMAT_JSON_OBJECT,
    FORMAT_JSON_SCHEMA,
    FORMAT_REGEX,
    FORMAT_CHOICE,
};

// It borrows from the request.
struct format {
    enum format_kind kind;
    const char *field; // for messages
    const json_t *value;
};

bool format_read(struct format *format, const json_t *body, struct error *err);
// The format must not be free.
bool format_rule(grammar_rule *rule, struct grammar *grammar, const struct format *format, struct error *err);
