// The text tokens as a trie of their bytes.
#pragma once

#include "text/grammar/terms.h"

// Nodes are in breadth-first order from the root, 0, so a node's children lie side by side.
struct trie {
    const struct tokenizer *tokenizer;
    int32_t node_count, mask_words;
    int32_t *children;         // [node_count + 1]: those of n are from children[n] up to children[n + 1]
    uint8_t *bytes;            // [node_count]: the byte that leads to the node
    int32_t *tokens;           // [node_count]: the token that ends there, or -1
    struct buffer twins;       // pairs of int32_t: a token, and the one in the trie with the same bytes
    struct byte_set spellable; // the bytes that are tokens by themselves
};

// Builds the trie on the first call.
const struct trie *vocabulary_trie(struct grammar_vocabulary *vocabulary, struct error *err);
// The bytes of a token that is in the trie. Any other has none.
const char *trie_token_bytes(const struct trie *trie, int32_t token, size_t *size);
