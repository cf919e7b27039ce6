#include "text/grammar/terms.h"

#include <stdlib.h>
#include <string.h>

bool terms_spend(struct terms *terms, int64_t steps) {
    terms->steps_left -= steps;
    if (terms->steps_left < 0)
        return terms_fail(terms, ERROR_INVALID, "too complex: it is past the limit on work; simplify it");
    return !terms_failed(terms);
}

void *terms_alloc(struct terms *terms, size_t count, size_t size) {
    if (!terms_spend(terms, (int64_t)(count * size / 8)))
        return NULL;
    void *memory = arena_alloc(&terms->arena, count, size);
    if (!memory)
        (void)terms_fail_memory(terms);
    return memory;
}

// Works out what a term's parts imply. The result only grows as rules are defined.
static void describe(const struct terms *terms, struct term *term) {
    const struct term_key *key = &term->key;
    const term_id pair[] = {key->a, key->b}, *parts = pair;
    int32_t count = 1;
    switch ((enum term_kind)key->kind) {
    case TERM_CONSTANT:
    case TERM_BYTE:
    case TERM_RUN:
        return;
    case TERM_CHARACTER:
    case TERM_RULE:
        term->first = term_at(terms, term->body)->first;
        return;
    case TERM_LOOK_AHEAD:
        term->has_look_ahead = true;
        return;
    case TERM_NOT:
        term->has_filter = true;
        term->nullable = !term_at(terms, key->a)->nullable;
        return;
    case TERM_BOTH:
        term->has_filter = true;
        term->nullable = term_at(terms, key->a)->nullable && term_at(terms, key->b)->nullable;
        return;
    case TERM_REPEAT:
        term->nullable = key->min == 0;
        term->first = term_at(terms, key->a)->first;
        break;
    case TERM_SEQUENCE: {
        const struct term *a = term_at(terms, key->a), *b = term_at(terms, key->b);
        term->nullable = a->nullable && b->nullable;
        if (term_has_text(b))
            term->first = a->first;
        if (a->nullable)
            byte_set_merge(&term->first, &b->first);
        count = 2;
        break;
    }
    case TERM_EITHER:
        parts = term->list;
        count = key->count;
        for (int32_t i = 0; i < count; i++) {
            term->nullable |= term_at(terms, parts[i])->nullable;
            byte_set_merge(&term->first, &term_at(terms, parts[i])->first);
        }
        break;
    }
    for (int32_t i = 0; i < count; i++) {
        term->has_filter |= term_at(terms, parts[i])->has_filter;
        term->has_look_ahead |= term_at(terms, parts[i])->has_look_ahead;
    }
}

void term_define(struct terms *terms, term_id id, term_id body) {
    if (terms_failed(terms))
        return;
    term_at(terms, id)->body = body;
    describe(terms, term_at(terms, id));
}

void terms_settle(struct terms *terms, term_id start) {
    for (bool changed = true; changed && terms_spend(terms, terms->count - start);) {
        changed = false;
        for (term_id id = start; id < terms->count; id++) {
            struct term *term = term_at(terms, id);
            struct byte_set before = term->first;
            describe(terms, term);
            changed |= memcmp(&before, &term->first, sizeof before) != 0;
        }
    }
}

static uint32_t hash_term(const struct term_key *key, const int32_t *list) {
    const int32_t fields[] = {key->kind, key->a, key->b, key->min, key->max};
    const uint64_t odd = 0x9E3779B97F4A7C15u;
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        hash = (hash + (uint32_t)fields[i]) * odd;
    for (int32_t i = 0; i < key->count; i++)
        hash = (hash + (uint32_t)list[i]) * odd;
    return (uint32_t)((hash ^ hash >> 32) * odd >> 32);
}

static bool grow_table(struct terms *terms) {
    size_t size = MAX(terms->table_size * 4, (size_t)4096);
    term_id *table = calloc(size, sizeof *table);
    if (!table)
        return terms_fail_memory(terms);
    for (term_id id = EMPTY_TEXT + 1; id < terms->count; id++) {
        size_t slot = term_at(terms, id)->hash & (size - 1);
        while (table[slot])
            slot = (slot + 1) & (size - 1);
        table[slot] = id;
    }
    free(terms->table);
    terms->table = table;
    terms->table_size = size;
    return true;
}

static struct term *append_term(struct terms *terms) {
    if (terms->count == GRAMMAR_MAX_TERMS) {
        (void)terms_fail(terms, ERROR_INVALID, "too complex: it is past the limit of %d rules and states",
                         GRAMMAR_MAX_TERMS);
        return NULL;
    }
    struct term **chunk = &terms->chunks[terms->count / TERMS_PER_CHUNK];
    if (!*chunk && !(*chunk = arena_alloc(&terms->arena, TERMS_PER_CHUNK, sizeof **chunk))) {
        (void)terms_fail_memory(terms);
        return NULL;
    }
    return term_at(terms, terms->count++);
}

term_id term_intern(struct terms *terms, struct term_key key, const int32_t *list) {
    if (!terms_spend(terms, 2 + key.count / 8) ||
        ((size_t)terms->count * 2 > terms->table_size && !grow_table(terms)))
        return NO_TEXT;
    uint32_t hash = hash_term(&key, list);
    size_t slot = hash & (terms->table_size - 1), list_bytes = (size_t)key.count * sizeof *list;
    for (; terms->table[slot]; slot = (slot + 1) & (terms->table_size - 1)) {
        const struct term *term = term_at(terms, terms->table[slot]);
        if (term->hash == hash && !memcmp(&term->key, &key, sizeof key) &&
            (!key.count || !memcmp(term->list, list, list_bytes)))
            return terms->table[slot];
    }
    int32_t *copy = key.count ? terms_alloc(terms, (size_t)key.count, sizeof *copy) : NULL;
    struct term *term = terms_failed(terms) ? NULL : append_term(terms);
    if (!term)
        return NO_TEXT;
    *term = (struct term){.key = key, .hash = hash, .list = copy ? memcpy(copy, list, list_bytes) : NULL};
    describe(terms, term);
    return terms->table[slot] = terms->count - 1;
}

bool terms_init(struct terms *terms, const struct byte_set *spellable) {
    terms->spellable = *spellable;
    terms->steps_left = GRAMMAR_MAX_COMPILE_STEPS;
    for (term_id id = NO_TEXT; id <= EMPTY_TEXT; id++) {
        struct term *term = append_term(terms);
        if (!term)
            return false;
        term->nullable = id == EMPTY_TEXT;
    }
    return grow_table(terms);
}

void terms_free(struct terms *terms) {
    free(terms->table);
    arena_free(&terms->arena);
    buffer_free(&terms->stack);
}

term_id term_byte(struct terms *terms, struct byte_set set) {
    for (int i = 0; i < 4; i++)
        set.words[i] &= terms->spellable.words[i];
    int32_t list[sizeof set / sizeof(int32_t)];
    memcpy(list, &set, sizeof set);
    term_id id = term_intern(terms, (struct term_key){TERM_BYTE, .count = COUNT_OF(list)}, list);
    if (id != NO_TEXT)
        term_at(terms, id)->first = set;
    return id;
}

term_id term_rule(struct terms *terms) {
    return term_intern(terms, (struct term_key){TERM_RULE, .a = terms->serial++}, NULL);
}

term_id term_then(struct terms *terms, term_id a, term_id b) {
    if (a == NO_TEXT || b == EMPTY_TEXT)
        return a;
    if (b == NO_TEXT || a == EMPTY_TEXT)
        return b;
    return term_intern(terms, (struct term_key){TERM_SEQUENCE, .a = a, .b = b}, NULL);
}

term_id term_or(struct terms *terms, term_id a, term_id b) {
    size_t mark = terms_mark(terms);
    terms_push(terms, a);
    terms_push(terms, b);
    return terms_pop_either(terms, mark);
}

term_id term_repeat(struct terms *terms, term_id a, int32_t min, int32_t max) {
    if (min > max)
        return NO_TEXT;
    if (max == 0 || a == EMPTY_TEXT || (a == NO_TEXT && min == 0))
        return EMPTY_TEXT;
    if (term_at(terms, a)->nullable)
        min = 0;
    if (a == NO_TEXT || (min == 1 && max == 1))
        return a;
    return term_intern(terms, (struct term_key){TERM_REPEAT, .a = a, .min = min, .max = max}, NULL);
}

term_id term_both(struct terms *terms, term_id a, term_id b) {
    term_id low = MIN(a, b), high = MAX(a, b);
    if (low == NO_TEXT || low == high)
        return low;
    if (low == EMPTY_TEXT)
        return term_at(terms, high)->nullable ? EMPTY_TEXT : NO_TEXT;
    return term_intern(terms, (struct term_key){TERM_BOTH, .a = low, .b = high}, NULL);
}

term_id term_not(struct terms *terms, term_id a) {
    return term_intern(terms, (struct term_key){TERM_NOT, .a = a}, NULL);
}

// Sequences lean right, so that stepping through one needs no recursion.
term_id term_sequence(struct terms *terms, const term_id *parts, size_t count) {
    term_id rest = EMPTY_TEXT;
    while (count)
        rest = term_then(terms, parts[--count], rest);
    return rest;
}

size_t terms_mark(const struct terms *terms) {
    return terms->stack.size / sizeof(term_id);
}

void terms_push(struct terms *terms, term_id id) {
    buffer_append(&terms->stack, &id, sizeof id);
    if (terms->stack.failed)
        (void)terms_fail_memory(terms);
}

term_id terms_pop(struct terms *terms) {
    size_t top = terms_mark(terms) - 1;
    terms->stack.size -= sizeof(term_id);
    return ((const term_id *)terms->stack.data)[top];
}

term_id terms_pop_sequence(struct terms *terms, size_t mark) {
    term_id rest = EMPTY_TEXT;
    while (terms_mark(terms) > mark)
        rest = term_then(terms, terms_pop(terms), rest);
    return rest;
}
