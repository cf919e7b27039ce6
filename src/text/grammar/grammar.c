#include "text/grammar/grammar.h"

#include <stdlib.h>
#include <string.h>

#include "text/grammar/automaton.h"
#include "text/grammar/masks.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema.h"
#include "text/unicode.h"

struct grammar {
    struct terms terms;
    struct masks masks;
    term_id root;
    int32_t *stop_tokens; // those that a mask has room for
    size_t stop_count;
};

struct grammar_matcher {
    struct grammar *grammar;
    term_id state;
    uint32_t mask[];
};

struct grammar *grammar_create(struct grammar_vocabulary *vocabulary, struct error *err) {
    const struct trie *trie = vocabulary_trie(vocabulary, err);
    if (!trie)
        return NULL;
    struct grammar *grammar = calloc(1, sizeof *grammar);
    if (!grammar || !terms_init(&grammar->terms, &trie->spellable)) {
        grammar_destroy(grammar);
        (void)fail_memory(err);
        return NULL;
    }
    grammar->masks = (struct masks){.terms = &grammar->terms, .trie = trie};
    return grammar;
}

void grammar_destroy(struct grammar *grammar) {
    if (!grammar)
        return;
    masks_free(&grammar->masks);
    terms_free(&grammar->terms);
    free(grammar);
}

static bool accepts_text(struct terms *terms, const char *text) {
    return !terms_failed(terms) && utf8_check(text, strlen(text), &terms->err);
}

// For a rule that was begun before any failure.
static grammar_rule finish_field(struct terms *terms, term_id rule, const char *field) {
    if (!term_has_text(term_at(terms, rule)))
        (void)terms_fail(terms, ERROR_INVALID, "nothing that the model can write satisfies it");
    if (terms_failed(terms))
        error_prefix(&terms->err, "%s", field);
    return rule;
}

grammar_rule grammar_text(struct grammar *grammar, const char *text) {
    return accepts_text(&grammar->terms, text) ? spell_plain(&grammar->terms, text) : NO_TEXT;
}

grammar_rule grammar_json(struct grammar *grammar, const json_t *schema, const char *field) {
    struct terms *terms = &grammar->terms;
    return terms_failed(terms) ? NO_TEXT : finish_field(terms, schema_compile(terms, schema), field);
}

grammar_rule grammar_json_object(struct grammar *grammar) {
    json_t *schema = json_pack("{ss}", "type", "object");
    grammar_rule rule =
        schema ? grammar_json(grammar, schema, "json_object") : terms_fail_memory(&grammar->terms);
    json_decref(schema);
    return rule;
}

grammar_rule grammar_regex(struct grammar *grammar, const char *pattern, const char *field) {
    struct terms *terms = &grammar->terms;
    if (terms_failed(terms))
        return NO_TEXT;
    term_id rule =
        accepts_text(terms, pattern) ? regex_compile(terms, pattern, strlen(pattern), REGEX_PYTHON) : NO_TEXT;
    return finish_field(terms, automaton_build(terms, rule, 0, GRAMMAR_UNBOUNDED, SPELL_PLAIN), field);
}

grammar_rule grammar_either(struct grammar *grammar, const grammar_rule *rules, size_t count) {
    size_t mark = terms_mark(&grammar->terms);
    for (size_t i = 0; i < count; i++)
        terms_push(&grammar->terms, rules[i]);
    return terms_pop_either(&grammar->terms, mark);
}

grammar_rule grammar_sequence(struct grammar *grammar, const grammar_rule *rules, size_t count) {
    return term_sequence(&grammar->terms, rules, count);
}

grammar_rule grammar_repeat(struct grammar *grammar, grammar_rule rule, int32_t min, int32_t max) {
    return term_repeat(&grammar->terms, rule, min, max);
}

static bool report_failure(const struct terms *terms, struct error *err) {
    *err = terms->err;
    return false;
}

bool grammar_compile(struct grammar *grammar, grammar_rule root, const int32_t *stop_tokens,
                     size_t stop_count, struct error *err) {
    struct terms *terms = &grammar->terms;
    grammar->stop_tokens = terms_alloc(terms, stop_count, sizeof *stop_tokens);
    if (!grammar->stop_tokens)
        return report_failure(terms, err);
    if (!term_has_text(term_at(terms, root)))
        return fail(err, ERROR_INVALID, "nothing that the model can write satisfies the constraint");
    for (size_t i = 0; i < stop_count; i++)
        if (stop_tokens[i] >= 0 && stop_tokens[i] < tokenizer_size(grammar->masks.trie->tokenizer))
            grammar->stop_tokens[grammar->stop_count++] = stop_tokens[i];
    grammar->root = root;
    return grammar->stop_count ||
           fail(err, ERROR_INVALID, "a constrained reply needs a stop token to end with");
}

struct grammar_matcher *grammar_matcher_create(struct grammar *grammar, struct error *err) {
    struct grammar_matcher *matcher =
        malloc(sizeof *matcher + (size_t)grammar->masks.trie->mask_words * sizeof(uint32_t));
    if (!matcher) {
        (void)fail_memory(err);
        return NULL;
    }
    matcher->grammar = grammar;
    matcher->state = grammar->root;
    return matcher;
}

void grammar_matcher_destroy(struct grammar_matcher *matcher) {
    free(matcher);
}

bool grammar_matcher_may_end(const struct grammar_matcher *matcher) {
    return term_at(&matcher->grammar->terms, matcher->state)->nullable;
}

static bool fail_matching(const struct grammar *grammar, struct error *err) {
    report_failure(&grammar->terms, err);
    return fail_within(err, "the reply's schema or regex");
}

static bool fill_mask(struct grammar_matcher *matcher, struct error *err) {
    struct grammar *grammar = matcher->grammar;
    const uint32_t *text_tokens = masks_find(&grammar->masks, matcher->state);
    if (!text_tokens)
        return fail_matching(grammar, err);
    size_t words = (size_t)grammar->masks.trie->mask_words;
    memcpy(matcher->mask, text_tokens, words * sizeof *text_tokens);
    for (size_t i = 0; i < grammar->stop_count; i++)
        mask_put(matcher->mask, grammar->stop_tokens[i], grammar_matcher_may_end(matcher));
    for (size_t i = 0; i < words; i++)
        if (matcher->mask[i])
            return true;
    return fail(err, ERROR_INVALID, "the constrained reply needs a token that is one of its stop tokens");
}

const uint32_t *grammar_matcher_mask(struct grammar_matcher *matcher, struct error *err) {
    return fill_mask(matcher, err) ? matcher->mask : NULL;
}

static term_id state_after(const struct grammar_matcher *matcher, int32_t token) {
    struct grammar *grammar = matcher->grammar;
    for (size_t i = 0; i < grammar->stop_count; i++)
        if (grammar->stop_tokens[i] == token)
            return grammar_matcher_may_end(matcher) ? EMPTY_TEXT : NO_TEXT;
    return masks_advance(&grammar->masks, matcher->state, token);
}

bool grammar_matcher_advance(struct grammar_matcher *matcher, int32_t token, struct error *err) {
    term_id state = state_after(matcher, token);
    if (terms_failed(&matcher->grammar->terms))
        return fail_matching(matcher->grammar, err);
    if (state == NO_TEXT)
        return fail(err, ERROR_INVALID, "the reply's schema or regex does not allow token %d here", token);
    matcher->state = state;
    return true;
}
