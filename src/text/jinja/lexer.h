// Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on.
#pragma once

#include "text/jinja/value.h"

enum token_kind {
    TOKEN_END,
    TOKEN_DATA, // the text between tags
    TOKEN_NAME,
    TOKEN_LITERAL,
    TOKEN_SYMBOL, // operators, brackets, and the delimiters {{ }} {% %}
};

struct token {
    enum token_kind kind;
    int line;
    struct text spelling;
    struct value value; // of data and literals
    const struct token *next;
};

// The tokens live in the run's arena, with a copy of the source. The last is TOKEN_END.
const struct token *lex_template(struct run *run, const char *source, size_t size);
