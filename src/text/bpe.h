// The vocabulary and merges of a byte-level BPE model, and the merging itself.
//
// Files spell a token in an alphabet of 256 printable characters, one for each byte. Here a token is
// its bytes. Zero-initialise, add the tokens, call bpe_index_tokens, add the merges, and call
// bpe_index_merges.
#pragma once

#include "base/buffer.h"
#include "base/error.h"

enum {
    BPE_MAX_TOKENS = 1 << 22
};

// Not terminated, and not owned.
struct span {
    const char *data;
    size_t size;
};

// Open addressing over the indices of an array. A slot holds an index plus one, or zero.
struct hash_index {
    uint32_t *slots;
    size_t mask;
};

struct bpe {
    struct buffer bytes;  // of all the tokens, end to end
    struct buffer tokens; // where each id's are
    struct buffer merges; // by rank
    struct hash_index by_bytes, by_pair;
    int32_t byte_ids[256];
    bool ignore_merges; // a word that is in the vocabulary is one token, whatever the merges say
};

// Gives `id` its bytes. It is an error when the id already has others.
bool bpe_add_token(struct bpe *bpe, struct span spelling, int64_t id, struct error *err);
// Words are made only of the tokens that were added before this call.
bool bpe_index_tokens(struct bpe *bpe, struct error *err);
bool bpe_add_merge(struct bpe *bpe, struct span left, struct span right, struct error *err);
bool bpe_index_merges(struct bpe *bpe, struct error *err);
void bpe_free(struct bpe *bpe);

int32_t bpe_size(const struct bpe *bpe);
// Empty for an id that names no token.
struct span bpe_bytes(const struct bpe *bpe, int32_t id);
// The indexed token with these bytes, or -1.
int32_t bpe_find(const struct bpe *bpe, struct span bytes);
// The token after the last merge's, if one more merge could have made it; otherwise -1. That is the
// sign of a list of merges that was cut short.
int32_t bpe_next_unmerged(const struct bpe *bpe);

// Appends the word's int32_t ids, in O(n log n). `scratch` is reused from word to word. Running out
// of memory sets `ids->failed`.
void bpe_encode_word(const struct bpe *bpe, struct span word, struct buffer *scratch, struct buffer *ids);
