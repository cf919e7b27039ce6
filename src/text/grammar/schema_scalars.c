#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/automaton.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema_parts.h"

#define INTEGER "-?(0|[1-9][0-9]*)"
#define DECIMAL INTEGER "([.][0-9]+)?"
#define NOT_MINUS_ZERO "(?!-[0.]*$)"

static const struct bound {
    const char *keyword;
    bool upper, exclusive;
} BOUNDS[] = {
    {"minimum", false, false},
    {"maximum", true, false},
    {"exclusiveMinimum", false, true},
    {"exclusiveMaximum", true, true},
};

term_id schema_quote(struct schema_reader *reader, term_id text) {
    term_id quote = spell_plain(reader->terms, "\"");
    return TERM_SEQUENCE_OF(reader->terms, quote, text, quote);
}

term_id schema_pattern(struct schema_reader *reader, const struct place *place, const char *pattern,
                       size_t size) {
    if (terms_failed(reader->terms))
        return NO_TEXT;
    term_id id = regex_compile(reader->terms, pattern, size, REGEX_SCHEMA);
    return terms_failed(reader->terms) ? schema_locate(reader, place, NULL) : id;
}

// `*text` is -1 before the first condition.
static void add_pattern(struct schema_reader *reader, const struct place *place, const char *pattern,
                        size_t size, term_id *text) {
    term_id id = schema_pattern(reader, place, pattern, size);
    *text = *text < 0 ? id : term_both(reader->terms, *text, id);
}

static void add_patterns(struct schema_reader *reader, const struct place *place, term_id *text,
                         int32_t *max) {
    const struct place *pattern = place_member(reader, place, "pattern");
    const struct place *format = place_member(reader, place, "format");
    if (pattern->json)
        add_pattern(reader, pattern, json_string_value(pattern->json), json_string_length(pattern->json),
                    text);
    if (!format->json)
        return;
    const char *name = json_string_value(format->json);
    const struct format *known = format_find(name);
    if (known && known->pattern) {
        add_pattern(reader, format, known->pattern, strlen(known->pattern), text);
        *max = MIN(*max, known->max_length);
    }
    // Zod names formats of its own, and defines each by the pattern beside it.
    if (!known && !pattern->json)
        (void)schema_fail(reader, format, NULL, ERROR_UNSUPPORTED,
                          "qvl cannot enforce the format \"%.60s\"; remove it, or add a pattern", name);
}

term_id schema_string(struct schema_reader *reader, const struct demand *demand) {
    int32_t min, max;
    demand_counts(demand, "minLength", "maxLength", &min, &max);
    term_id text = -1;
    for (int i = 0; i < demand->count; i++)
        add_patterns(reader, demand->places[i], &text, &max);
    if (terms_failed(reader->terms))
        return NO_TEXT;
    if (text < 0)
        return spell_any(reader->terms, min, max, SPELL_ESCAPED);
    text = automaton_build(reader->terms, text, min, max, SPELL_QUOTED);
    return terms_failed(reader->terms) ? schema_locate(reader, demand->places[demand->count - 1], NULL)
                                       : text;
}

static void real_text(struct terms *terms, double value, char text[NUMBER_TEXT_SIZE]) {
    value = value == 0 ? 0 : value; // never -0
    int places = value ? MAX(0, (int)-log10(fabs(value)) - 1) : 0;
    do
        snprintf(text, NUMBER_TEXT_SIZE, "%.*f", places++, value);
    while (terms_spend(terms, 8 + (int64_t)strlen(text) / 4) && strtod(text, NULL) != value);
    // The locale chooses the point.
    char *point = text + strspn(text, "-0123456789"), *fraction = point + strcspn(point, "0123456789");
    if (*point) {
        *point = '.';
        memmove(point + 1, fraction, strlen(fraction) + 1);
    }
}

void number_text(struct terms *terms, const json_t *number, char text[NUMBER_TEXT_SIZE]) {
    if (json_is_integer(number))
        snprintf(text, NUMBER_TEXT_SIZE, "%" JSON_INTEGER_FORMAT, json_integer_value(number));
    else
        real_text(terms, json_real_value(number), text);
}

// Of the decimals without a sign, those above `bound`. What it says of other texts does not matter.
static term_id magnitudes_above(struct terms *terms, const char *bound, bool or_equal) {
    term_id any = spell_any(terms, 0, GRAMMAR_UNBOUNDED, SPELL_PLAIN);
    term_id digit = spell_range(terms, '0', '9', SPELL_PLAIN),
            nonzero = spell_range(terms, '1', '9', SPELL_PLAIN);
    int32_t whole = (int32_t)strcspn(bound, ".");
    term_id rest = or_equal ? any : TERM_SEQUENCE_OF(terms, any, nonzero, any);
    for (int32_t i = (int32_t)strlen(bound); i-- > 0;) {
        rest = term_then(terms, spell_range(terms, bound[i], bound[i], SPELL_PLAIN), rest);
        if (i == whole)
            continue;
        int32_t owed = MAX(whole - i - 1, 0);
        term_id higher = spell_range(terms, bound[i] + 1, '9', SPELL_PLAIN);
        rest =
            term_or(terms, rest, TERM_SEQUENCE_OF(terms, higher, term_repeat(terms, digit, owed, owed), any));
    }
    return term_or(terms, rest, term_then(terms, term_repeat(terms, digit, whole + 1, whole + 1), any));
}

static term_id numbers_above(struct terms *terms, const char *bound, bool or_equal) {
    if (*bound != '-')
        return term_both(terms, magnitudes_above(terms, bound, or_equal),
                         term_then(terms, spell_range(terms, '0', '9', SPELL_PLAIN),
                                   spell_any(terms, 0, GRAMMAR_UNBOUNDED, SPELL_PLAIN)));
    return term_not(terms,
                    term_then(terms, spell_plain(terms, "-"), magnitudes_above(terms, bound + 1, !or_equal)));
}

static term_id numbers_within(struct terms *terms, const json_t *limit, struct bound bound, bool integer) {
    char text[NUMBER_TEXT_SIZE];
    double value = json_number_value(limit);
    // A reader rounds 0.99999999999999999 to 1, so the last fraction below a bound is the double next to it.
    if (bound.exclusive && !integer && fabs(value) < 0x1p53) {
        real_text(terms, nextafter(value, bound.upper ? -INFINITY : INFINITY), text);
        bound.exclusive = false;
    } else {
        number_text(terms, limit, text);
    }
    if (bound.upper)
        return term_not(terms, numbers_above(terms, text, bound.exclusive));
    return numbers_above(terms, text, !bound.exclusive);
}

static term_id number_syntax(struct terms *terms, const char *pattern) {
    return regex_compile(terms, pattern, strlen(pattern), REGEX_PYTHON);
}

term_id schema_number(struct schema_reader *reader, const struct demand *demand, bool integer) {
    struct terms *terms = reader->terms;
    term_id numbers = -1;
    for (int i = 0; i < demand->count; i++) {
        for (size_t j = 0; j < COUNT_OF(BOUNDS); j++) {
            const json_t *limit = json_member(demand->places[i]->json, BOUNDS[j].keyword);
            if (limit && numbers < 0)
                numbers = number_syntax(terms, integer ? NOT_MINUS_ZERO INTEGER : NOT_MINUS_ZERO DECIMAL);
            if (limit)
                numbers = term_both(terms, numbers, numbers_within(terms, limit, BOUNDS[j], integer));
        }
    }
    if (numbers < 0)
        return number_syntax(terms, integer ? INTEGER : DECIMAL "([eE][-+]?[0-9]{1,2})?");
    return automaton_build(terms, numbers, 0, GRAMMAR_UNBOUNDED, SPELL_PLAIN);
}
