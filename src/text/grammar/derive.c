#include "text/grammar/derive.h"

#include <string.h>

#include "text/grammar/automaton.h"
#include "text/unicode.h"

enum {
    MAX_RECURSION = 10 * GRAMMAR_MAX_DEPTH,
};

struct step {
    struct terms *terms;
    int32_t symbol;
    bool by_character;
    // The symbols that have passed and failed the same tests so far.
    struct byte_set alike;
    int32_t alike_end;
};

static bool may_start(struct step *step, term_id id) {
    const struct term *term = term_at(step->terms, id);
    if (step->by_character && term->key.kind != TERM_CHARACTER)
        return true;
    if (step->by_character) {
        int32_t bound = bounds_search(term->list, term->key.count, step->symbol);
        if (bound < term->key.count)
            step->alike_end = MIN(step->alike_end, term->list[bound]);
        return bound % 2;
    }
    bool starts = byte_set_has(&term->first, step->symbol);
    for (int i = 0; i < 4; i++)
        step->alike.words[i] &= starts ? term->first.words[i] : ~term->first.words[i];
    return starts;
}

static term_id derive(struct step *step, term_id id, int depth);

// Pushes each way to go on in `id` after the symbol, with `rest` behind it.
static void follow(struct step *step, term_id id, term_id rest, int depth) {
    struct terms *terms = step->terms;
    if (depth++ > MAX_RECURSION)
        (void)terms_fail(terms, ERROR_INVALID, "too complex: its rules nest too deeply");
    while (terms_spend(terms, 1) && may_start(step, id)) {
        const struct term *term = term_at(terms, id);
        struct term_key key = term->key;
        switch ((enum term_kind)key.kind) {
        case TERM_CONSTANT:
        case TERM_LOOK_AHEAD:
            return;
        case TERM_BYTE:
        case TERM_CHARACTER:
        case TERM_RULE:
            if (key.kind == (step->by_character ? TERM_CHARACTER : TERM_BYTE)) {
                terms_push(terms, rest);
                return;
            }
            id = term->body;
            break;
        case TERM_SEQUENCE:
            if (may_start(step, key.a))
                follow(step, key.a, term_then(terms, key.b, rest), depth);
            if (!term_at(terms, key.a)->nullable)
                return;
            id = key.b;
            break;
        case TERM_EITHER:
            for (int32_t i = 0; i < key.count; i++)
                follow(step, term->list[i], rest, depth);
            return;
        case TERM_REPEAT:
            id = term_repeat(terms, key.a, bound_after(key.min, 1), bound_after(key.max, 1));
            rest = term_then(terms, id, rest);
            id = key.a;
            break;
        case TERM_RUN:
            for (int32_t i = 0; i < term->node->edge_count && terms_spend(terms, 1); i++) {
                const struct automaton_edge *edge = &term->node->edges[i];
                term_id after =
                    may_start(step, edge->characters) ? automaton_cross(terms, term, edge) : NO_TEXT;
                if (after != NO_TEXT)
                    follow(step, edge->characters, term_then(terms, after, rest), depth);
            }
            return;
        case TERM_BOTH:
            id = derive(step, key.a, depth);
            terms_push(terms,
                       term_then(terms, id ? term_both(terms, id, derive(step, key.b, depth)) : id, rest));
            return;
        case TERM_NOT:
            terms_push(terms, term_then(terms, term_not(terms, derive(step, key.a, depth)), rest));
            return;
        }
    }
}

static term_id derive(struct step *step, term_id id, int depth) {
    size_t mark = terms_mark(step->terms);
    follow(step, id, EMPTY_TEXT, depth);
    return terms_pop_either(step->terms, mark);
}

term_id derive_byte(struct terms *terms, term_id id, int byte, struct byte_set *alike) {
    struct step step = {.terms = terms, .symbol = byte};
    memset(&step.alike, 0xFF, sizeof step.alike);
    id = derive(&step, id, 0);
    *alike = step.alike;
    return id;
}

term_id derive_character(struct terms *terms, term_id id, int32_t character, int32_t *alike_end) {
    struct step step = {.terms = terms, .symbol = character, .by_character = true, .alike_end = UNICODE_END};
    id = derive(&step, id, 0);
    *alike_end = step.alike_end;
    return id;
}

bool term_holds(struct terms *terms, term_id id, const char *text, size_t size) {
    int32_t alike_end;
    for (size_t at = 0; at < size && id != NO_TEXT;)
        id = derive_character(terms, id, utf8_next(text, size, &at), &alike_end);
    return term_at(terms, id)->nullable;
}
