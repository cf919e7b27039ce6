#include "text/grammar/regex.h"

#include <string.h>

#include "text/grammar/regex_parser.h"

static const struct {
    const char *opening, *feature;
} REFUSED_GROUPS[] = {
    {"?<=", "lookbehind"},     {"?<!", "lookbehind"},         {"?P=", "a backreference"},
    {"?>", "an atomic group"}, {"?(", "a conditional group"}, {"?#", "a comment"},
};

bool regex_take(struct regex_parser *parser, const char *text) {
    size_t length = strlen(text);
    bool found = parser->size - parser->at >= length && !memcmp(parser->text + parser->at, text, length);
    parser->at += found ? length : 0;
    return found;
}

static bool comes_next(const struct regex_parser *parser, const char *bytes) {
    return parser->at < parser->size && parser->text[parser->at] && strchr(bytes, parser->text[parser->at]);
}

term_id regex_malformed(struct regex_parser *parser, const char *problem) {
    return terms_fail(parser->terms, ERROR_INVALID, "%s, at byte %zu of the regex", problem, parser->at);
}

term_id regex_refuse(struct regex_parser *parser, const char *feature) {
    return terms_fail(parser->terms, ERROR_UNSUPPORTED, "%s is not supported, at byte %zu of the regex",
                      feature, parser->at);
}

static term_id look_ahead(struct terms *terms, term_id rest) {
    return term_intern(terms, (struct term_key){TERM_LOOK_AHEAD, .a = rest}, NULL);
}

// `id`, then `rest`, with each look ahead turned into a condition on all that follows it.
static term_id close_with(struct terms *terms, term_id id, term_id rest) {
    const struct term *term = term_at(terms, id);
    size_t mark = terms_mark(terms);
    if (!term->has_look_ahead || !terms_spend(terms, 1))
        return term_then(terms, id, rest);
    switch (term->key.kind) {
    case TERM_LOOK_AHEAD:
        return term_both(terms, term->key.a, rest);
    case TERM_REPEAT: // at most once
        return term_or(terms, rest, close_with(terms, term->key.a, rest));
    case TERM_EITHER:
        for (int32_t i = 0; i < term->key.count; i++)
            terms_push(terms, close_with(terms, term->list[i], rest));
        return terms_pop_either(terms, mark);
    default:
        for (; term->key.kind == TERM_SEQUENCE; term = term_at(terms, id)) {
            terms_push(terms, term->key.a);
            id = term->key.b;
        }
        rest = close_with(terms, id, rest);
        while (terms_mark(terms) > mark)
            rest = close_with(terms, terms_pop(terms), rest);
        return rest;
    }
}

static term_id any_text(const struct regex_parser *parser) {
    return spell_any(parser->terms, 0, GRAMMAR_UNBOUNDED, parser->spelling);
}

static term_id read_alternatives(struct regex_parser *parser);

static term_id read_group_body(struct regex_parser *parser) {
    if (parser->depth == GRAMMAR_MAX_DEPTH)
        return terms_fail(parser->terms, ERROR_INVALID, "groups nest more than %d deep", GRAMMAR_MAX_DEPTH);
    parser->depth++;
    term_id body = read_alternatives(parser);
    parser->depth--;
    return regex_take(parser, ")") ? body : regex_malformed(parser, "a group is not closed");
}

static term_id read_look_ahead(struct regex_parser *parser, bool negative) {
    bool after_text = parser->after_text;
    parser->negated ^= negative;
    term_id rest = close_with(parser->terms, read_group_body(parser), any_text(parser));
    parser->negated ^= negative;
    parser->after_text = after_text;
    return look_ahead(parser->terms, negative ? term_not(parser->terms, rest) : rest);
}

// Follows the opening parenthesis.
static term_id read_group(struct regex_parser *parser) {
    for (size_t i = 0; i < COUNT_OF(REFUSED_GROUPS); i++)
        if (regex_take(parser, REFUSED_GROUPS[i].opening))
            return regex_refuse(parser, REFUSED_GROUPS[i].feature);
    if (regex_take(parser, "?=") || regex_take(parser, "?!"))
        return read_look_ahead(parser, parser->text[parser->at - 1] == '!');
    if (regex_take(parser, "?P<") || regex_take(parser, "?<")) {
        while (parser->at < parser->size && !comes_next(parser, ">)"))
            parser->at++;
        if (!regex_take(parser, ">"))
            return regex_malformed(parser, "a group's name is not closed");
    } else if (!regex_take(parser, "?:") && regex_take(parser, "?")) {
        return regex_refuse(parser, "an inline flag, other than (?i), (?s), (?a) or (?u) at the start,");
    }
    return read_group_body(parser);
}

static term_id read_atom(struct regex_parser *parser) {
    struct terms *terms = parser->terms;
    if (regex_take(parser, "("))
        return read_group(parser);
    if (regex_take(parser, "^") || regex_take(parser, "\\A")) {
        parser->start_anchors++;
        if (parser->after_text)
            return regex_refuse(parser, "a start anchor after other text");
        return parser->at_start ? EMPTY_TEXT : NO_TEXT;
    }
    if (regex_take(parser, "\\Z") || regex_take(parser, "\\z"))
        return look_ahead(terms, EMPTY_TEXT);
    // Python's $ also matches before a last line break. No text here relies on that, or trips over it.
    if (regex_take(parser, "$"))
        return look_ahead(terms, term_repeat(terms, spell_plain(terms, "\n"), 0, parser->negated));
    parser->after_text = true;
    return regex_read_character(parser);
}

// Leaves `count` as it is when no digit comes next.
static void read_count(struct regex_parser *parser, int32_t *count) {
    for (int64_t value = 0; comes_next(parser, "0123456789"); *count = (int32_t)value) {
        value = value * 10 + parser->text[parser->at++] - '0';
        if (value >= GRAMMAR_UNBOUNDED)
            value = regex_malformed(parser, "a count is too large");
    }
}

// A brace that starts no count is a literal.
static bool read_quantifier(struct regex_parser *parser, int32_t *min, int32_t *max) {
    size_t start = parser->at;
    if (comes_next(parser, "*+?")) {
        char sign = parser->text[parser->at++];
        *min = sign == '+';
        *max = sign == '?' ? 1 : GRAMMAR_UNBOUNDED;
        return true;
    }
    if (regex_take(parser, "{") && !comes_next(parser, "}")) {
        *min = 0;
        read_count(parser, min);
        *max = regex_take(parser, ",") ? GRAMMAR_UNBOUNDED : *min;
        read_count(parser, max);
        if (regex_take(parser, "}"))
            return true;
    }
    parser->at = start;
    return false;
}

static term_id read_piece(struct regex_parser *parser) {
    int32_t min, max;
    if (read_quantifier(parser, &min, &max))
        return regex_malformed(parser, "nothing to repeat");
    int start_anchors = parser->start_anchors;
    term_id atom = read_atom(parser);
    if (!read_quantifier(parser, &min, &max))
        return atom;
    if (min > max)
        return regex_malformed(parser, "a count's minimum is above its maximum");
    if (regex_take(parser, "+"))
        return regex_refuse(parser, "a possessive quantifier");
    if (max > 1 && (parser->start_anchors != start_anchors || term_at(parser->terms, atom)->has_look_ahead))
        return regex_refuse(parser, "an anchor or lookahead inside a repetition");
    regex_take(parser, "?"); // a lazy repetition matches the same texts
    return term_repeat(parser->terms, atom, min, max);
}

static term_id read_alternatives(struct regex_parser *parser) {
    struct terms *terms = parser->terms;
    size_t alternatives = terms_mark(terms);
    bool before = parser->after_text, after = before;
    do {
        parser->after_text = before;
        size_t pieces = terms_mark(terms);
        while (terms_spend(terms, 8) && parser->at < parser->size && !comes_next(parser, "|)"))
            terms_push(terms, read_piece(parser));
        terms_push(terms, terms_pop_sequence(terms, pieces));
        after |= parser->after_text;
    } while (!terms_failed(terms) && regex_take(parser, "|"));
    parser->after_text = after;
    return terms_pop_either(terms, alternatives);
}

static void read_flags(struct regex_parser *parser) {
    struct regex_parser flagged = *parser;
    if (!regex_take(&flagged, "(?"))
        return;
    while (comes_next(&flagged, "isau")) {
        char flag = flagged.text[flagged.at++];
        flagged.ignore_case |= flag == 'i';
        flagged.dot_all |= flag == 's';
        flagged.ascii |= flag == 'a';
    }
    if (regex_take(&flagged, ")"))
        *parser = flagged;
    if (parser->ascii && parser->ignore_case)
        regex_refuse(parser, "the flag i together with a");
}

static term_id read_pattern(struct regex_parser parser, bool at_start, term_id rest) {
    parser.at_start = at_start;
    read_flags(&parser);
    term_id id = read_alternatives(&parser);
    if (parser.at < parser.size)
        return regex_malformed(&parser, "a parenthesis closes no group");
    return close_with(parser.terms, id, rest);
}

term_id regex_compile(struct terms *terms, const char *pattern, size_t size, enum regex_dialect dialect) {
    struct regex_parser parser = {.terms = terms, .text = pattern, .size = size, .dialect = dialect};
    if (dialect == REGEX_PYTHON)
        return read_pattern(parser, true, EMPTY_TEXT);
    parser.spelling = SPELL_QUOTED;
    term_id at_start = read_pattern(parser, true, any_text(&parser));
    term_id later = read_pattern(parser, false, any_text(&parser));
    return term_or(terms, at_start,
                   term_then(terms, spell_any(terms, 1, GRAMMAR_UNBOUNDED, SPELL_QUOTED), later));
}
