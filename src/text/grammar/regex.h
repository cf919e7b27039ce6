// Regular expressions as terms of whole characters.
#pragma once

#include "text/grammar/terms.h"

enum regex_dialect {
    REGEX_PYTHON, // re.fullmatch, over plain text
    // A JSON Schema `pattern`: found anywhere inside a JSON string. Validators differ on whether \d, \w and
    // \s reach beyond ASCII, so this holds only the texts that they all accept.
    REGEX_SCHEMA,
};

// `pattern` is valid UTF-8. The result may have a filter, which automaton_build removes.
term_id regex_compile(struct terms *terms, const char *pattern, size_t size, enum regex_dialect dialect);
