// Constrained decoding: which tokens keep a reply within a JSON Schema, a regex, or rules made of those.
//
//     struct grammar *grammar = grammar_create(vocabulary, err);
//     grammar_rule parts[] = {grammar_text(grammar, "x = "), grammar_json(grammar, schema, "schema")};
//     grammar_compile(grammar, grammar_sequence(grammar, parts, 2), stop_tokens, stop_count, err);
//     struct grammar_matcher *matcher = grammar_matcher_create(grammar, err);
//
// Any number of threads may share a vocabulary. A grammar remembers what its matchers work out, so it and
// all of them belong to one thread at a time.
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

enum {
    GRAMMAR_UNBOUNDED = INT32_MAX,
    GRAMMAR_MAX_DEPTH = 200,        // groups in groups; schemas in schemas, through $ref too
    GRAMMAR_MAX_JOINT_SCHEMAS = 32, // that apply to one value, through allOf and the like
    GRAMMAR_MAX_TERMS = 1 << 20,    // rules and states, those found while matching included
    GRAMMAR_MAX_COMPILE_STEPS = 6 << 20,
    GRAMMAR_MAX_AUTOMATON_STATES = 1 << 14, // of one string or number that has several conditions
    GRAMMAR_MAX_TOKEN_STEPS = 2 << 20,      // to find the new states of one mask
    GRAMMAR_MAX_CACHE_BYTES = 16 << 20,     // past this, masks and transitions are forgotten
    GRAMMAR_MAX_INDENT = 64,                // spaces or tabs after a line break in JSON
};

struct grammar_vocabulary;
struct grammar;
struct grammar_matcher;

// Costs nothing: the first grammar_create builds the index. The tokenizer must outlive the vocabulary, the
// vocabulary its grammars, and a grammar its matchers. Each destroy accepts NULL.
struct grammar_vocabulary *grammar_vocabulary_create(const struct tokenizer *tokenizer, struct error *err);
void grammar_vocabulary_destroy(struct grammar_vocabulary *vocabulary);

struct grammar *grammar_create(struct grammar_vocabulary *vocabulary, struct error *err);
void grammar_destroy(struct grammar *grammar);

// A set of texts. A rule may be used many times. Failure is sticky, and grammar_compile reports the first.
// No argument is kept. `field` starts the messages about a schema or pattern: "response_format.schema".
typedef int32_t grammar_rule;

// Exactly this UTF-8 text.
grammar_rule grammar_text(struct grammar *grammar, const char *text);
// One JSON value, with no white space around it. `schema` is the root of its own $refs.
grammar_rule grammar_json(struct grammar *grammar, const json_t *schema, const char *field);
// Any JSON object.
grammar_rule grammar_json_object(struct grammar *grammar);
// What Python's re.fullmatch accepts.
grammar_rule grammar_regex(struct grammar *grammar, const char *pattern, const char *field);
grammar_rule grammar_either(struct grammar *grammar, const grammar_rule *rules, size_t count);
grammar_rule grammar_sequence(struct grammar *grammar, const grammar_rule *rules, size_t count);
// `max` may be GRAMMAR_UNBOUNDED.
grammar_rule grammar_repeat(struct grammar *grammar, grammar_rule rule, int32_t min, int32_t max);

// Makes `root` the whole reply. Call it once, last. It needs a stop token below tokenizer_size.
bool grammar_compile(struct grammar *grammar, grammar_rule root, const int32_t *stop_tokens,
                     size_t stop_count, struct error *err);

// One reply's place in a compiled grammar.
struct grammar_matcher *grammar_matcher_create(struct grammar *grammar, struct error *err);
void grammar_matcher_destroy(struct grammar_matcher *matcher);
// The tokens that may come next, as engine_listener.allowed_tokens returns them: never none, stop tokens
// exactly where the text may end, and no other special token. It lasts until this matcher's next call.
// NULL when memory or a limit runs out, and then the reply must fail.
const uint32_t *grammar_matcher_mask(struct grammar_matcher *matcher, struct error *err);
// Takes a token, a stop token too. One that the mask forbids is an error and leaves the matcher as it was.
bool grammar_matcher_advance(struct grammar_matcher *matcher, int32_t token, struct error *err);
bool grammar_matcher_may_end(const struct grammar_matcher *matcher);
