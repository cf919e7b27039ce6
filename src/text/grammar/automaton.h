// Texts that must meet several conditions at once, such as a pattern and a length. Whether a start can
// still be finished is then no local matter, so the whole automaton over characters is built in advance.
#pragma once

#include "text/grammar/spelling.h"

struct automaton_edge {
    term_id characters;
    struct automaton_node *target;
};

struct automaton_node {
    int32_t serial, edge_count;
    struct automaton_edge *edges;
    // [n], for n up to the automaton's `min`: the length of the shortest ending of n characters or more,
    // or GRAMMAR_UNBOUNDED.
    int32_t *shortest;
    term_id loop;     // the characters that lead back here, or NO_TEXT
    term_id anything; // any character, if no text at all leads to a dead end; or NO_TEXT
};

// The texts of `id`, a term of whole characters, that have from `min` to `max` of them.
term_id automaton_build(struct terms *terms, term_id id, int32_t min, int32_t max, enum spelling spelling);
// What is left of a TERM_RUN after one of its node's edges.
term_id automaton_cross(struct terms *terms, const struct term *run, const struct automaton_edge *edge);
