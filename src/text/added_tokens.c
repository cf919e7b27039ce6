#include "text/added_tokens.h"

#include <string.h>

#include "text/unicode.h"

enum {
    MAX_TOKENS = 1 << 16,
    MAX_CONTENT_BYTES = 1024,
};

static const char *const CONTROL_TOKENS[] = {
    "<|endoftext|>",       "<|im_start|>",      "<|im_end|>",    "<|vision_start|>",  "<|vision_end|>",
    "<|vision_pad|>",      "<|image_pad|>",     "<|video_pad|>", "<|begin_of_text|>", "<|end_of_text|>",
    "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>",    "<|eom_id|>",
};

// Tokens that share their first bytes.
struct range {
    struct added_token *first;
    size_t count;
};

static struct range all_tokens(const struct added_tokens *added) {
    return (struct range){(struct added_token *)added->sorted.data,
                          added->sorted.size / sizeof(struct added_token)};
}

// How many of the tokens, which share `depth` bytes, end there or go on with less than `byte`.
static size_t count_below(struct range range, size_t depth, int byte) {
    size_t low = 0, high = range.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        struct span content = range.first[middle].content;
        if (content.size == depth || (uint8_t)content.data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct range narrow(struct range range, size_t depth, char byte) {
    size_t low = count_below(range, depth, (uint8_t)byte),
           high = count_below(range, depth, (uint8_t)byte + 1);
    return (struct range){range.first + low, high - low};
}

// The tokens that begin with `prefix`. When there are none, `first` is where one would go.
static struct range with_prefix(const struct added_tokens *added, struct span prefix) {
    struct range range = all_tokens(added);
    for (size_t depth = 0; depth < prefix.size && range.count; depth++)
        range = narrow(range, depth, prefix.data[depth]);
    return range;
}

const struct added_token *added_tokens_find(const struct added_tokens *added, struct span content) {
    struct range range = with_prefix(added, content);
    return range.count && range.first->content.size == content.size ? range.first : NULL;
}

bool added_tokens_put(struct added_tokens *added, struct added_token token, struct error *err) {
    size_t count = all_tokens(added).count;
    if (token.content.size == 0 || token.content.size > MAX_CONTENT_BYTES)
        return fail(err, ERROR_INVALID, "added token %d must have 1 to %d bytes", token.id,
                    MAX_CONTENT_BYTES);
    if (count == MAX_TOKENS)
        return fail(err, ERROR_INVALID, "there are more than %d added tokens", MAX_TOKENS);
    token.content.data = arena_copy_string(&added->contents, token.content.data, token.content.size);
    if (!token.content.data)
        return fail_memory(err);
    for (size_t i = 0; i < COUNT_OF(CONTROL_TOKENS); i++)
        token.is_control |= strcmp(token.content.data, CONTROL_TOKENS[i]) == 0;
    token.normalized &= !token.is_control; // trust flags describe the bytes as they were before NFC

    size_t at = count ? (size_t)(with_prefix(added, token.content).first - all_tokens(added).first) : 0;
    if (!added_tokens_find(added, token.content)) {
        if (!buffer_extend(&added->sorted, sizeof token))
            return fail_memory(err);
        struct added_token *place = all_tokens(added).first + at;
        memmove(place + 1, place, (count - at) * sizeof token);
    }
    all_tokens(added).first[at] = token;
    added->starts_with[token.normalized][(uint8_t)token.content.data[0]] = true;
    return true;
}

static const struct added_token *longest_at(const struct added_tokens *added, bool normalized,
                                            struct span text, const char *trusted, size_t at) {
    const struct added_token *longest = NULL;
    struct range range = all_tokens(added);
    bool all_trusted = true;
    for (size_t depth = 0; at + depth < text.size && range.count; depth++) {
        range = narrow(range, depth, text.data[at + depth]);
        all_trusted = all_trusted && (!trusted || trusted[at + depth]);
        const struct added_token *token = range.first;
        if (range.count && token->content.size == depth + 1 && token->normalized == normalized &&
            (all_trusted || !token->is_control))
            longest = token;
    }
    return longest;
}

static bool touches_word(struct span text, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(utf8_previous(text.data, &start))) ||
           (end < text.size && unicode_is_word(utf8_next(text.data, text.size, &end)));
}

bool added_tokens_search(const struct added_tokens *added, bool normalized, struct span text,
                         const char *trusted, size_t from, struct added_match *match) {
    for (size_t start = from; start < text.size; start++) {
        if (!added->starts_with[normalized][(uint8_t)text.data[start]])
            continue;
        const struct added_token *token = longest_at(added, normalized, text, trusted, start);
        if (!token)
            continue;
        size_t end = start + token->content.size;
        if (token->single_word && touches_word(text, start, end)) {
            start = end - 1;
            continue;
        }
        for (size_t at = start;
             token->lstrip && at > from && unicode_is_space(utf8_previous(text.data, &at));)
            start = at;
        for (size_t at = end;
             token->rstrip && at < text.size && unicode_is_space(utf8_next(text.data, text.size, &at));)
            end = at;
        *match = (struct added_match){start, end, token->id};
        return true;
    }
    return false;
}

void added_tokens_free(struct added_tokens *added) {
    buffer_free(&added->sorted);
    arena_free(&added->contents);
}
