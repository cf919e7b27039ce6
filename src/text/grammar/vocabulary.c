#include "text/grammar/vocabulary.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_TOKEN_BYTES = 1024, // the depth to which a walk recurses; longer tokens are never allowed
};

struct grammar_vocabulary {
    pthread_mutex_t lock;
    struct trie trie; // empty until node_count is set
};

struct entry {
    const uint8_t *bytes;
    int32_t size, token;
    int32_t node; // where its bytes have led so far
};

const char *trie_token_bytes(const struct trie *trie, int32_t token, size_t *size) {
    const char *bytes = tokenizer_bytes(trie->tokenizer, token, size);
    if (*size > MAX_TOKEN_BYTES || tokenizer_is_special(trie->tokenizer, token))
        *size = 0;
    return bytes;
}

static int compare_entries(const void *left, const void *right) {
    const struct entry *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, (size_t)MIN(a->size, b->size));
    return order ? order : a->size - b->size;
}

static size_t list_entries(const struct trie *trie, struct entry *entries) {
    size_t count = 0, size;
    for (int32_t token = 0; token < tokenizer_size(trie->tokenizer); token++) {
        const char *bytes = trie_token_bytes(trie, token, &size);
        if (size)
            entries[count++] = (struct entry){(const uint8_t *)bytes, (int32_t)size, token, 0};
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    return count;
}

// Each entry adds the bytes that it does not share with the one before.
static size_t count_nodes(const struct entry *entries, size_t count) {
    size_t nodes = 1;
    for (size_t i = 0; i < count; i++) {
        int32_t shared = 0, most = i ? MIN(entries[i - 1].size, entries[i].size) : 0;
        while (shared < most && entries[i - 1].bytes[shared] == entries[i].bytes[shared])
            shared++;
        nodes += (size_t)(entries[i].size - shared);
    }
    return nodes;
}

// Adds the nodes of one depth, and keeps the entries that go deeper. For now children[n + 1] counts those of
// n.
static size_t add_level(struct trie *trie, struct entry *entries, size_t count, int32_t depth) {
    size_t kept = 0;
    int32_t parent = -1, node = 0;
    for (size_t i = 0; i < count; i++) {
        struct entry entry = entries[i];
        if (entry.node != parent || entry.bytes[depth] != trie->bytes[node]) {
            parent = entry.node;
            node = trie->node_count++;
            trie->children[parent + 1]++;
            trie->bytes[node] = entry.bytes[depth];
            trie->tokens[node] = -1;
        }
        entry.node = node;
        if (entry.size > depth + 1)
            entries[kept++] = entry;
        else if (trie->tokens[node] < 0)
            trie->tokens[node] = entry.token;
        else
            buffer_append(&trie->twins, (int32_t[]){entry.token, trie->tokens[node]}, 2 * sizeof(int32_t));
        if (entry.size == 1)
            byte_set_add(&trie->spellable, entry.bytes[0]);
    }
    return kept;
}

static void clear_trie(struct trie *trie) {
    free(trie->children);
    free(trie->bytes);
    free(trie->tokens);
    buffer_free(&trie->twins);
    *trie = (struct trie){.tokenizer = trie->tokenizer};
}

static bool fill_trie(struct trie *trie, struct entry *entries) {
    size_t count = list_entries(trie, entries), nodes = count_nodes(entries, count);
    trie->children = calloc(nodes + 1, sizeof *trie->children);
    trie->bytes = calloc(nodes, sizeof *trie->bytes);
    trie->tokens = calloc(nodes, sizeof *trie->tokens);
    if (!trie->children || !trie->bytes || !trie->tokens)
        return false;
    trie->mask_words = (int32_t)ceil_div(tokenizer_size(trie->tokenizer), 32);
    trie->node_count = trie->children[0] = 1;
    for (int32_t depth = 0; count; depth++)
        count = add_level(trie, entries, count, depth);
    for (size_t node = 0; node < nodes; node++)
        trie->children[node + 1] += trie->children[node];
    return !trie->twins.failed;
}

static bool build_trie(struct trie *trie, struct error *err) {
    struct entry *entries = calloc((size_t)tokenizer_size(trie->tokenizer), sizeof *entries);
    bool ok = entries && fill_trie(trie, entries);
    free(entries);
    if (!ok)
        clear_trie(trie);
    return ok || fail_memory(err);
}

const struct trie *vocabulary_trie(struct grammar_vocabulary *vocabulary, struct error *err) {
    pthread_mutex_lock(&vocabulary->lock);
    bool ok = vocabulary->trie.node_count || build_trie(&vocabulary->trie, err);
    pthread_mutex_unlock(&vocabulary->lock);
    return ok ? &vocabulary->trie : NULL;
}

struct grammar_vocabulary *grammar_vocabulary_create(const struct tokenizer *tokenizer, struct error *err) {
    struct grammar_vocabulary *vocabulary = calloc(1, sizeof *vocabulary);
    if (!vocabulary || pthread_mutex_init(&vocabulary->lock, NULL)) {
        free(vocabulary);
        (void)fail_memory(err);
        return NULL;
    }
    vocabulary->trie.tokenizer = tokenizer;
    return vocabulary;
}

void grammar_vocabulary_destroy(struct grammar_vocabulary *vocabulary) {
    if (!vocabulary)
        return;
    clear_trie(&vocabulary->trie);
    pthread_mutex_destroy(&vocabulary->lock);
    free(vocabulary);
}
