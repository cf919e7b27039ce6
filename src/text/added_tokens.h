// Added tokens: strings that become one id before the rest of the text is split into words.
#pragma once

#include "base/arena.h"
#include "text/bpe.h"

struct added_token {
    struct span content;
    int32_t id;
    bool special;
    bool lstrip, rstrip; // takes the white space before, or after, with it
    bool single_word;    // not where a word character touches it
    bool normalized;     // looked for after NFC instead of before
    bool is_control;     // see tokenizer_encode
};

// Zero-initialise to start.
struct added_tokens {
    struct buffer sorted; // of struct added_token, by content
    struct arena contents;
    bool starts_with[2][256]; // by `normalized` and first byte
};

struct added_match {
    size_t start, end; // with any white space that the token takes
    int32_t id;
};

// Copies the token, replacing any with the same content, and works out `is_control`.
bool added_tokens_put(struct added_tokens *added, struct added_token token, struct error *err);
const struct added_token *added_tokens_find(const struct added_tokens *added, struct span content);
// Finds the leftmost, then longest, token at or after `from` whose `normalized` is as given.
bool added_tokens_search(const struct added_tokens *added, bool normalized, struct span text,
                         const char *trusted, size_t from, struct added_match *match);
void added_tokens_free(struct added_tokens *added);
