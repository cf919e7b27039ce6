// UTF-8 helpers. Apart from utf8_check, all take text that is known to be valid.
#pragma once

#include "base/buffer.h"
#include "base/error.h"

// Fails with the offset of the first byte that is no part of a character.
bool utf8_check(const char *text, size_t size, struct error *err);

static inline bool utf8_is_continuation(char byte) {
    return ((uint8_t)byte & 0xC0) == 0x80;
}

// Return the character that starts, or ends, at `*at`, and step over it.
int32_t utf8_next(const char *text, size_t size, size_t *at);
int32_t utf8_previous(const char *text, size_t *at);

// Unicode's White_Space property.
bool unicode_is_space(int32_t character);
// A letter, mark, digit or connector: `\w`.
bool unicode_is_word(int32_t character);

// False when the text is plainly in Normalization Form C already.
bool nfc_may_change(const char *text, size_t size);
// Appends the text in that form. Running out of memory sets `out->failed`.
void nfc_append(struct buffer *out, const char *text, size_t size);
