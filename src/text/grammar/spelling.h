// Characters as terms, which spell them in bytes. Surrogates have no spelling.
#pragma once

#include "text/grammar/charset.h"
#include "text/grammar/terms.h"

enum spelling {
    SPELL_PLAIN,   // UTF-8
    SPELL_QUOTED,  // inside a JSON string, with an escape only where JSON needs one
    SPELL_ESCAPED, // inside a JSON string, in every way that JSON has; only for spell_any
};

// One character of the set, which this frees.
term_id spell_set(struct terms *terms, struct buffer *set, enum spelling spelling);
term_id spell_range(struct terms *terms, int32_t first, int32_t last, enum spelling spelling);
// From `min` to `max` characters of any kind.
term_id spell_any(struct terms *terms, int32_t min, int32_t max, enum spelling spelling);
// Exactly this valid UTF-8.
term_id spell_text(struct terms *terms, const char *text, size_t size, enum spelling spelling);
term_id spell_plain(struct terms *terms, const char *text);
