#include "text/tokenizer.h"

#include <string.h>

#include "text/tokenizer_parts.h"
#include "text/unicode.h"

int32_t tokenizer_size(const struct tokenizer *tokenizer) {
    return bpe_size(&tokenizer->bpe);
}

int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *text) {
    struct span bytes = {text, strlen(text)};
    const struct added_token *added = added_tokens_find(&tokenizer->added, bytes);
    return added ? added->id : bpe_find(&tokenizer->bpe, bytes);
}

const char *tokenizer_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *size) {
    struct span bytes = bpe_bytes(&tokenizer->bpe, id);
    *size = bytes.size;
    return bytes.data;
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id) {
    return id >= 0 && id < tokenizer_size(tokenizer) && tokenizer->special[id];
}

int32_t tokenizer_bos(const struct tokenizer *tokenizer) {
    return tokenizer->bos;
}

int32_t tokenizer_eos(const struct tokenizer *tokenizer) {
    return tokenizer->eos;
}

// The state of one tokenizer_encode.
struct encoder {
    const struct tokenizer *tokenizer;
    pcre2_match_data *match;
    struct buffer normal, scratch;
    struct buffer *ids;
    struct error *err;
};

static struct span slice(struct span text, size_t start, size_t end) {
    return (struct span){text.data + start, end - start};
}

// Splits `text` by the patterns from `stage` on, and merges each word.
static bool encode_words(struct encoder *encoder, struct span text, int stage) {
    const struct tokenizer *tokenizer = encoder->tokenizer;
    if (text.size && stage == tokenizer->pipeline.pattern_count) {
        if (text.size > TOKENIZER_MAX_WORD_BYTES)
            return fail(encoder->err, ERROR_INVALID,
                        "the text has one word of %zu bytes, and the limit is %d", text.size,
                        TOKENIZER_MAX_WORD_BYTES);
        bpe_encode_word(&tokenizer->bpe, text, &encoder->scratch, encoder->ids);
        return true;
    }
    for (size_t at = 0; at < text.size;) {
        int status = pcre2_match(tokenizer->pipeline.patterns[stage], (PCRE2_SPTR)text.data, text.size, at,
                                 PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, encoder->match, NULL);
        if (status == PCRE2_ERROR_NOMATCH)
            return encode_words(encoder, slice(text, at, text.size), stage + 1);
        if (status < 0) {
            PCRE2_UCHAR why[256];
            pcre2_get_error_message(status, why, sizeof why);
            return fail(encoder->err, ERROR_INVALID, "the tokenizer's pattern cannot split this text: %s",
                        why);
        }
        const size_t *bounds = pcre2_get_ovector_pointer(encoder->match);
        size_t start = bounds[0], end = bounds[1];
        if (!encode_words(encoder, slice(text, at, start), stage + 1) ||
            !encode_words(encoder, slice(text, start, end), stage + 1))
            return false;
        at = end;
    }
    return true;
}

static struct span normalize(struct encoder *encoder, struct span text) {
    if (!encoder->tokenizer->pipeline.nfc || !nfc_may_change(text.data, text.size))
        return text;
    buffer_truncate(&encoder->normal, 0);
    nfc_append(&encoder->normal, text.data, text.size);
    return (struct span){buffer_string(&encoder->normal), encoder->normal.size};
}

// Added tokens are taken out in two rounds: from the text as given, and from what is left once it is
// normalised.
static bool encode_round(struct encoder *encoder, struct span text, const char *trusted, bool normalized) {
    for (size_t at = 0; at < text.size;) {
        struct added_match match = {.start = text.size, .end = text.size};
        bool found = added_tokens_search(&encoder->tokenizer->added, normalized, text, trusted, at, &match);
        struct span before = slice(text, at, match.start);
        if (normalized ? !encode_words(encoder, before, 0)
                       : !encode_round(encoder, normalize(encoder, before), NULL, true))
            return false;
        if (found)
            buffer_append(encoder->ids, &match.id, sizeof match.id);
        at = match.end;
    }
    return true;
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, const char *trusted, size_t size,
                      struct buffer *ids, struct error *err) {
    if (size > TOKENIZER_MAX_TEXT_BYTES)
        return fail(err, ERROR_INVALID, "the text has %zu bytes, and the limit is %d", size,
                    TOKENIZER_MAX_TEXT_BYTES);
    if (!utf8_check(text, size, err))
        return false;
    struct encoder encoder = {
        .tokenizer = tokenizer, .match = pcre2_match_data_create(1, NULL), .ids = ids, .err = err};
    if (!encoder.match)
        return fail_memory(err);
    bool ok = encode_round(&encoder, (struct span){text, size}, trusted, false);
    if (ids->failed || encoder.normal.failed)
        ok = fail_memory(err);
    pcre2_match_data_free(encoder.match);
    buffer_free(&encoder.normal);
    buffer_free(&encoder.scratch);
    return ok;
}

bool tokenizer_encode_framed(const struct tokenizer *tokenizer, const char *text, size_t size,
                             struct buffer *ids, struct error *err) {
    const struct affix *prefix = &tokenizer->pipeline.prefix, *suffix = &tokenizer->pipeline.suffix;
    buffer_append(ids, prefix->ids, (size_t)prefix->count * sizeof *prefix->ids);
    if (!tokenizer_encode(tokenizer, text, NULL, size, ids, err))
        return false;
    buffer_append(ids, suffix->ids, (size_t)suffix->count * sizeof *suffix->ids);
    return !ids->failed || fail_memory(err);
}

const int32_t *tokenizer_suffix(const struct tokenizer *tokenizer, int *count) {
    *count = tokenizer->pipeline.suffix.count;
    return tokenizer->pipeline.suffix.ids;
}
