// Which tokens a state allows, found by walking the trie and the states together.
#pragma once

#include "text/grammar/vocabulary.h"

enum {
    MASKS_MAX_RUN_TABLES = 16,
};

struct masks {
    struct terms *terms;
    const struct trie *trie;
    struct arena cache; // each term's `next` and `mask`
    struct run_table *tables[MASKS_MAX_RUN_TABLES];
};

static inline bool mask_has(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static inline void mask_put(uint32_t *mask, int32_t token, bool allowed) {
    mask[token / 32] = (mask[token / 32] & ~(1u << token % 32)) | (uint32_t)allowed << token % 32;
}

// The text tokens that may follow, until the next call. NULL once the terms have failed.
const uint32_t *masks_find(struct masks *masks, term_id state);
// The state after a token, or NO_TEXT.
term_id masks_advance(struct masks *masks, term_id state, int32_t token);
void masks_free(struct masks *masks);
