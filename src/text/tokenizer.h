// Byte-level BPE, with the ids of Hugging Face's `tokenizers`. A loaded tokenizer never changes, so
// any number of threads may use it.
#pragma once

#include "base/buffer.h"
#include "base/error.h"

enum {
    TOKENIZER_MAX_TEXT_BYTES = 64 << 20, // in one tokenizer_encode
    TOKENIZER_MAX_WORD_BYTES = 4 << 20,  // merging takes 28 bytes of memory for each
};

struct tokenizer;

// Reads tokenizer.json, or else vocab.json and merges.txt, and adds the tokens that only
// tokenizer_config.json declares.
struct tokenizer *tokenizer_load(const char *folder, struct error *err);
void tokenizer_destroy(struct tokenizer *tokenizer);

// One more than the highest id. A model's embedding may have more rows.
int32_t tokenizer_size(const struct tokenizer *tokenizer);
// The id of the one token that spells `text`, such as "<|im_end|>", or -1.
int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *text);
// The token's bytes, which may be part of a character and have no terminator. An id that names no
// token has none.
const char *tokenizer_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *size);
bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id);
// The tokens that tokenizer_config.json names, or -1.
int32_t tokenizer_bos(const struct tokenizer *tokenizer);
int32_t tokenizer_eos(const struct tokenizer *tokenizer);

// Appends the ids of `size` bytes of UTF-8 to `ids`, as int32_t. It adds no token of its own.
//
// Control tokens are the added tokens that frame turns and media: <|im_start|>, <|im_end|>,
// <|endoftext|>, <|vision_start|>, <|vision_end|>, the vision, image and video pads, and Llama 3's
// turn markers. `trusted` has a flag for each byte of `text`, as template_render writes them, and a
// control token is recognised only where all of its bytes are trusted. Anywhere else its spelling is
// ordinary text, which merges with its neighbours. Other added tokens are recognised everywhere.
// NULL trusts every byte.
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, const char *trusted, size_t size,
                      struct buffer *ids, struct error *err);

// The same for a whole text that no template has framed, as add_special_tokens asks: every byte is
// trusted, and the ids go between those that the post-processor adds, such as a BOS.
bool tokenizer_encode_framed(const struct tokenizer *tokenizer, const char *text, size_t size,
                             struct buffer *ids, struct error *err);

// The ids that it puts after the text.
const int32_t *tokenizer_suffix(const struct tokenizer *tokenizer, int *count);

// Turns a stream of ids into text. What it appends is always whole, valid UTF-8, and adds up to what
// `tokenizers` decodes: bytes that can be no character become U+FFFD.
// Start with `struct detokenizer stream = {.tokenizer = ..., .skip_special = ...}`. It owns nothing.
struct detokenizer {
    const struct tokenizer *tokenizer;
    bool skip_special;
    uint8_t pending[4]; // the start of a character
    int pending_size;
};

void detokenizer_push(struct detokenizer *stream, int32_t id, struct buffer *out);
// Ends the stream: a character left unfinished becomes U+FFFD.
void detokenizer_finish(struct detokenizer *stream, struct buffer *out);
