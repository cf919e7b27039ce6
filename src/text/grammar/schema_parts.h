// What the schema_*.c files share. Through $ref, allOf and a branch of anyOf, several schemas may apply to
// one value, so everything here works on a demand: the schemas that a value must satisfy together.
#pragma once

#include "text/grammar/spelling.h"

enum {
    NUMBER_TEXT_SIZE = 400, // any double, without an exponent
};

enum value_type {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
};

// A part of the schema, and how it was reached.
struct place {
    const json_t *json;
    const struct place *parent; // NULL at the root and at the target of a $ref
    const char *key;            // in the parent, or the whole path if there is none; NULL for `index`
    size_t index;
    const struct place *via; // the schema that brought this one in for the same value
    // A judge is a branch of oneOf that must not match too. It only filters what the others would write.
    bool judges;
    unsigned types; // those that its keywords speak of
};

struct demand {
    const struct place *places[GRAMMAR_MAX_JOINT_SCHEMAS];
    uint8_t choices_made[GRAMMAR_MAX_JOINT_SCHEMAS]; // a bit each for anyOf and oneOf
    int count;
    bool impossible;
    bool judged;  // only whether any value exists matters
    bool is_name; // of a property: a string, whose term has no quotes
};

struct schema_reader {
    struct terms *terms;
    const json_t *root;
    json_t *rules;          // a demand's schemas, as bytes, to its rule
    struct buffer overlaps; // see schema.c
    term_id space, comma, colon;
    int depth;
};

// schema_demand.c

// After a failure these give a place whose `json` is NULL, as they do for an absent member.
const struct place *place_member(struct schema_reader *reader, const struct place *parent, const char *key);
const struct place *place_item(struct schema_reader *reader, const struct place *parent, size_t index);
// Puts the path, and `keyword` unless it is NULL, before the message of a failure that has just happened.
term_id schema_locate(struct schema_reader *reader, const struct place *place, const char *keyword);
#define schema_fail(reader, place, keyword, ...)                                                             \
    (terms_failed((reader)->terms)                                                                           \
         ? NO_TEXT                                                                                           \
         : (error_set(&(reader)->terms->err, __VA_ARGS__), schema_locate(reader, place, keyword)))

// Checks the schema at `place`, if there is one, and adds it with all that it refers to. `via` may be NULL.
void demand_add(struct schema_reader *reader, struct demand *demand, const struct place *place,
                const struct place *via);
// The first schema that has the keyword, or NULL.
const struct place *demand_find(const struct demand *demand, const char *keyword);
// The tightest of a pair of counts, such as minItems and maxItems.
void demand_counts(const struct demand *demand, const char *min_keyword, const char *max_keyword,
                   int32_t *min, int32_t *max);

// schema.c

term_id schema_value(struct schema_reader *reader, const struct demand *demand);

// schema_scalars.c. These terms are of whole characters.

term_id schema_quote(struct schema_reader *reader, term_id text);
// What stands between the quotes.
term_id schema_string(struct schema_reader *reader, const struct demand *demand);
// The regex `pattern`, which stands at `place`.
term_id schema_pattern(struct schema_reader *reader, const struct place *place, const char *pattern,
                       size_t size);
term_id schema_number(struct schema_reader *reader, const struct demand *demand, bool integer);
// The shortest decimal that reads back as the number.
void number_text(struct terms *terms, const json_t *number, char text[NUMBER_TEXT_SIZE]);

// schema_formats.c

struct format {
    const char *name, *pattern; // no pattern where any string will do
    int32_t max_length;
};

// NULL for an unknown one.
const struct format *format_find(const char *name);

// schema_containers.c

term_id schema_array(struct schema_reader *reader, const struct demand *demand);
term_id schema_object(struct schema_reader *reader, const struct demand *demand);
// Exactly this value, with any white space.
term_id schema_constant(struct schema_reader *reader, const json_t *value, int depth);
