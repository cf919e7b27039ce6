// A term is a set of texts. Rules and matcher states are both terms: a state is what may still follow.
// Equal terms have one id, so a state that comes round again finds its transitions and its mask.
#pragma once

#include "base/arena.h"
#include "text/grammar/grammar.h"

typedef int32_t term_id;

enum {
    NO_TEXT = 0,    // the empty set, and what every constructor returns after a failure
    EMPTY_TEXT = 1, // the set of ""
    TERMS_PER_CHUNK = 512,
};

struct byte_set {
    uint64_t words[4];
};

static inline bool byte_set_has(const struct byte_set *set, int byte) {
    return set->words[byte >> 6] >> (byte & 63) & 1;
}

static inline void byte_set_add(struct byte_set *set, int byte) {
    set->words[byte >> 6] |= (uint64_t)1 << (byte & 63);
}

static inline void byte_set_merge(struct byte_set *set, const struct byte_set *other) {
    for (int i = 0; i < 4; i++)
        set->words[i] |= other->words[i];
}

enum term_kind {
    TERM_CONSTANT,   // NO_TEXT and EMPTY_TEXT
    TERM_BYTE,       // one of `first`
    TERM_CHARACTER,  // one of the ranges in `list`, in the spelling `a`; `body` has its bytes
    TERM_SEQUENCE,   // a, then b
    TERM_EITHER,     // one of `list`
    TERM_REPEAT,     // a, from min to max times
    TERM_RULE,       // `body`, which may contain this term
    TERM_RUN,        // min to max characters that take an automaton from `node` to its end
    TERM_BOTH,       // in a and in b. This and the next have no bytes: automaton_build removes them.
    TERM_NOT,        // not in a
    TERM_LOOK_AHEAD, // the rest of the text is in a. It never leaves the regex parser.
};

struct term_key {
    int32_t kind, a, b, min, max, count; // `count` is the length of `list`
};

struct term {
    struct term_key key;
    // The bytes that start a text which can be finished. This is exact, so no state is a dead end.
    struct byte_set first;
    bool nullable, has_filter, has_look_ahead; // holds "", a BOTH or NOT, a LOOK_AHEAD
    uint32_t hash;
    term_id body;
    struct automaton_node *found; // scratch for automaton_build; NULL outside it
    union {
        const int32_t *list;
        const struct automaton_node *node;
    };
    term_id *next;  // cached by masks.c: the state after each byte, or NO_TEXT if not yet known
    uint32_t *mask; // likewise
};

struct terms {
    struct term *chunks[GRAMMAR_MAX_TERMS / TERMS_PER_CHUNK];
    int32_t count, serial; // `serial` numbers rules and automaton nodes
    term_id *table;
    size_t table_size;
    struct arena arena;
    struct buffer stack;       // of term_id
    struct byte_set spellable; // the bytes that are tokens; texts that need another are left out
    int64_t steps_left;
    struct error err; // the first failure
};

bool terms_init(struct terms *terms, const struct byte_set *spellable);
void terms_free(struct terms *terms);

static inline bool terms_failed(const struct terms *terms) {
    return terms->err.kind != ERROR_NONE;
}

// Records a failure unless there is one already. As an expression it is NO_TEXT, or false.
#define terms_fail(terms, ...)                                                                               \
    (terms_failed(terms) ? (void)0 : error_set(&(terms)->err, __VA_ARGS__), NO_TEXT)
#define terms_fail_memory(terms) terms_fail(terms, ERROR_MEMORY, "out of memory")

// Counts work against the limit. False after any failure.
bool terms_spend(struct terms *terms, int64_t steps);
// Zeroed memory that lasts as long as the terms, or NULL after a failure.
void *terms_alloc(struct terms *terms, size_t count, size_t size);

// A term never moves.
static inline struct term *term_at(const struct terms *terms, term_id id) {
    return &terms->chunks[(uint32_t)id / TERMS_PER_CHUNK][(uint32_t)id % TERMS_PER_CHUNK];
}

static inline bool term_has_text(const struct term *term) {
    const uint64_t *words = term->first.words;
    return term->nullable || words[0] | words[1] | words[2] | words[3];
}

// Finds or adds a term. A new one has the id that terms->count had.
term_id term_intern(struct terms *terms, struct term_key key, const int32_t *list);
// Gives a rule or a character its body.
void term_define(struct terms *terms, term_id id, term_id body);
// Brings `first` up to date in the terms from `start` on, once rules that contain themselves are defined.
void terms_settle(struct terms *terms, term_id start);

term_id term_byte(struct terms *terms, struct byte_set set);
term_id term_rule(struct terms *terms);
term_id term_then(struct terms *terms, term_id a, term_id b);
term_id term_or(struct terms *terms, term_id a, term_id b);
term_id term_repeat(struct terms *terms, term_id a, int32_t min, int32_t max);
term_id term_both(struct terms *terms, term_id a, term_id b);
term_id term_not(struct terms *terms, term_id a);
term_id term_sequence(struct terms *terms, const term_id *parts, size_t count);
#define TERM_SEQUENCE_OF(terms, ...)                                                                         \
    term_sequence(terms, (term_id[]){__VA_ARGS__}, sizeof((term_id[]){__VA_ARGS__}) / sizeof(term_id))

// What is left of a repetition's bound after `count` rounds.
static inline int32_t bound_after(int32_t bound, int32_t count) {
    return bound == GRAMMAR_UNBOUNDED ? bound : MAX(bound - count, 0);
}

// For lists of unknown length: take a mark, push the terms, and pop them as one.
size_t terms_mark(const struct terms *terms);
void terms_push(struct terms *terms, term_id id);
term_id terms_pop(struct terms *terms);
term_id terms_pop_sequence(struct terms *terms, size_t mark);
term_id terms_pop_either(struct terms *terms, size_t mark);
