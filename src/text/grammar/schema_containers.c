#include <string.h>

#include "text/grammar/automaton.h"
#include "text/grammar/derive.h"
#include "text/grammar/schema_parts.h"

struct object {
    const struct demand *demand;
    json_t *names; // those that may be written, in order, each with whether it is required
    int32_t required_count;
    bool open;                     // other names may follow them
    term_id any_name;              // what propertyNames allows
    const struct place *patterned; // the one schema under patternProperties, or NULL
    term_id pattern;
};

// `inside` has at least one item or member.
static term_id enclose(struct schema_reader *reader, const char *brackets, term_id inside,
                       bool may_be_empty) {
    struct terms *terms = reader->terms;
    term_id open = spell_text(terms, brackets, 1, SPELL_PLAIN), close = spell_plain(terms, brackets + 1);
    term_id rest = TERM_SEQUENCE_OF(terms, inside, reader->space, close);
    return TERM_SEQUENCE_OF(terms, open, reader->space, may_be_empty ? term_or(terms, rest, close) : rest);
}

static term_id after_comma(struct schema_reader *reader, term_id id, int32_t min, int32_t max) {
    return term_repeat(reader->terms, term_then(reader->terms, reader->comma, id), min, max);
}

static term_id member(struct schema_reader *reader, term_id name, term_id value) {
    term_id quoted = schema_quote(reader, name);
    return TERM_SEQUENCE_OF(reader->terms, quoted, reader->colon, value);
}

static term_id spell_name(struct schema_reader *reader, const char *name) {
    return spell_text(reader->terms, name, strlen(name), SPELL_QUOTED);
}

term_id schema_constant(struct schema_reader *reader, const json_t *value, int depth) {
    struct terms *terms = reader->terms;
    char text[NUMBER_TEXT_SIZE];
    if (depth > GRAMMAR_MAX_DEPTH)
        return terms_fail(terms, ERROR_INVALID, "a constant nests more than %d deep", GRAMMAR_MAX_DEPTH);
    if (json_is_string(value))
        return schema_quote(
            reader, spell_text(terms, json_string_value(value), json_string_length(value), SPELL_QUOTED));
    if (json_is_number(value)) {
        number_text(terms, value, text);
        return spell_plain(terms, text);
    }
    if (!json_is_array(value) && !json_is_object(value))
        return spell_plain(terms, json_is_null(value) ? "null" : json_is_true(value) ? "true" : "false");

    size_t mark = terms_mark(terms), count = json_array_size(value) + json_object_size(value);
    void *entry = json_object_iter((json_t *)value);
    for (size_t i = 0; i < count && !terms_failed(terms); i++) {
        term_id id = schema_constant(reader, entry ? json_object_iter_value(entry) : json_array_get(value, i),
                                     depth + 1);
        terms_push(terms, i ? reader->comma : EMPTY_TEXT);
        terms_push(terms, entry ? member(reader, spell_name(reader, json_object_iter_key(entry)), id) : id);
        entry = json_object_iter_next((json_t *)value, entry);
    }
    term_id inside = terms_pop_sequence(terms, mark);
    return enclose(reader, json_is_array(value) ? "[]" : "{}", count ? inside : NO_TEXT, !count);
}

// Drafts before 2020 list a tuple under `items`.
static bool has_old_tuple(const json_t *schema) {
    return json_is_array(json_member(schema, "items"));
}

static const char *tuple_keyword(const json_t *schema) {
    return has_old_tuple(schema) ? "items" : "prefixItems";
}

static term_id item_value(struct schema_reader *reader, const struct demand *demand, int32_t index) {
    struct demand item = {.judged = demand->judged};
    for (int i = 0; i < demand->count; i++) {
        const struct place *place = demand->places[i];
        const struct place *own =
            place_item(reader, place_member(reader, place, tuple_keyword(place->json)), (size_t)index);
        if (!own->json)
            own = place_member(reader, place, has_old_tuple(place->json) ? "additionalItems" : "items");
        demand_add(reader, &item, own, NULL);
    }
    return schema_value(reader, &item);
}

term_id schema_array(struct schema_reader *reader, const struct demand *demand) {
    struct terms *terms = reader->terms;
    int32_t min, max, tuple_size = 0;
    demand_counts(demand, "minItems", "maxItems", &min, &max);
    for (int i = 0; i < demand->count; i++) {
        const json_t *schema = demand->places[i]->json;
        tuple_size = MAX(tuple_size, (int32_t)json_array_size(json_member(schema, tuple_keyword(schema))));
    }
    if (max == 0 || min > max)
        return enclose(reader, "[]", NO_TEXT, min == 0);
    int32_t spelled = MIN(MAX(tuple_size, 1), max);
    term_id rest = after_comma(reader, max > spelled ? item_value(reader, demand, spelled) : NO_TEXT,
                               bound_after(min, spelled), bound_after(max, spelled));
    for (int32_t i = spelled - 1; i > 0 && terms_spend(terms, 1); i--)
        rest = after_comma(reader, term_then(terms, item_value(reader, demand, i), rest), i < min, 1);
    return enclose(reader, "[]", term_then(terms, item_value(reader, demand, 0), rest), min == 0);
}

// A schema that lists its properties gets no others unless it asks for them.
static bool is_open(const struct demand *demand) {
    bool lists = false, asks = false;
    for (int i = 0; i < demand->count; i++) {
        if (demand->places[i]->judges)
            continue;
        const json_t *schema = demand->places[i]->json, *others = json_member(schema, "additionalProperties");
        lists |= json_member(schema, "properties") != NULL;
        asks |= (others && !json_is_false(others)) || json_member(schema, "patternProperties");
    }
    return asks || !lists;
}

static void add_name(struct schema_reader *reader, struct object *object, const char *name, bool required) {
    if (!terms_spend(reader->terms, 4) || json_is_true(json_object_get(object->names, name)))
        return;
    if (json_object_set_new(object->names, name, json_boolean(required)))
        (void)terms_fail_memory(reader->terms);
    object->required_count += required;
}

// False when a judge requires a name that is never written.
static bool list_names(struct schema_reader *reader, struct object *object) {
    const struct demand *demand = object->demand;
    const char *name;
    json_t *value;
    for (int i = 0; i < demand->count; i++)
        if (!demand->places[i]->judges)
            json_object_foreach(json_member(demand->places[i]->json, "properties"), name, value)
                add_name(reader, object, name, false);
    for (int judges = 0; judges < 2; judges++) {
        for (int i = 0; i < demand->count; i++) {
            const struct place *place = demand->places[i];
            if (place->judges != judges)
                continue;
            // Pydantic leaves a union's tag out of `required` when it has a default, yet needs it.
            name = json_string_value(json_member(json_member(place->json, "discriminator"), "propertyName"));
            if (name && !judges && json_object_get(object->names, name))
                add_name(reader, object, name, true);
            size_t index;
            json_array_foreach(json_member(place->json, "required"), index, value) {
                if (!(name = json_string_value(value)))
                    return schema_fail(reader, place, "required", ERROR_INVALID,
                                       "must be an array of strings");
                if (judges && !object->open && !json_object_get(object->names, name))
                    return false;
                add_name(reader, object, name, true);
            }
        }
    }
    return true;
}

static void read_name_rules(struct schema_reader *reader, struct object *object) {
    struct demand names = {.judged = object->demand->judged, .is_name = true};
    for (int i = 0; i < object->demand->count; i++) {
        const struct place *place = object->demand->places[i];
        demand_add(reader, &names, place_member(reader, place, "propertyNames"), NULL);
        const struct place *patterns = place_member(reader, place, "patternProperties");
        const char *pattern;
        json_t *value;
        json_object_foreach((json_t *)patterns->json, pattern, value) {
            if (object->patterned)
                (void)schema_fail(reader, patterns, NULL, ERROR_UNSUPPORTED,
                                  "qvl cannot enforce more than one pattern on an object");
            object->patterned = place_member(reader, patterns, pattern);
            object->pattern = schema_pattern(reader, patterns, pattern, strlen(pattern));
        }
    }
    if (object->patterned && !object->patterned->json)
        object->patterned = NULL;
    object->any_name = schema_value(reader, &names);
}

// `name` is NULL for the names that are not listed, which all match the pattern if there is one.
static term_id member_value(struct schema_reader *reader, const struct object *object, const char *name) {
    if (name && !term_holds(reader->terms, object->any_name, name, strlen(name)))
        return NO_TEXT;
    struct demand value = {.judged = object->demand->judged};
    for (int i = 0; i < object->demand->count; i++) {
        const struct place *place = object->demand->places[i], *patterned = object->patterned;
        const struct place *own =
            name ? place_member(reader, place_member(reader, place, "properties"), name) : NULL;
        bool matches = patterned && patterned->parent->parent == place &&
                       (!name || term_holds(reader->terms, object->pattern, name, strlen(name)));
        if (matches)
            demand_add(reader, &value, patterned, NULL);
        if (own && own->json)
            demand_add(reader, &value, own, NULL);
        else if (!matches)
            demand_add(reader, &value, place_member(reader, place, "additionalProperties"), NULL);
    }
    return schema_value(reader, &value);
}

static term_id unlisted_member(struct schema_reader *reader, const struct object *object) {
    struct terms *terms = reader->terms;
    term_id value = member_value(reader, object, NULL), names = object->any_name;
    if (value == NO_TEXT)
        return NO_TEXT;
    size_t mark = terms_mark(terms);
    const char *name;
    json_t *required;
    json_object_foreach(object->names, name, required) terms_push(terms, spell_name(reader, name));
    term_id listed = terms_pop_either(terms, mark);
    if (listed != NO_TEXT)
        names = term_both(terms, names, term_not(terms, listed));
    if (object->patterned)
        names = term_both(terms, names, object->pattern);
    return member(reader, automaton_build(terms, names, 0, GRAMMAR_UNBOUNDED, SPELL_QUOTED), value);
}

// One or more members: the listed ones in order, then up to `unlisted_max` others.
static term_id some_members(struct schema_reader *reader, const struct object *object, int32_t unlisted_max) {
    struct terms *terms = reader->terms;
    struct listed {
        term_id id;
        bool required;
    } *listed = terms_alloc(terms, json_object_size(object->names), sizeof *listed);
    if (!listed)
        return NO_TEXT;
    size_t count = 0;
    const char *name;
    json_t *required;
    json_object_foreach(object->names, name, required) {
        if (object->demand->judged && !json_is_true(required))
            continue;
        term_id value = member_value(reader, object, name);
        if (value == NO_TEXT && json_is_true(required))
            return NO_TEXT;
        listed[count++] =
            (struct listed){member(reader, spell_name(reader, name), value), json_is_true(required)};
    }
    term_id unlisted = unlisted_max ? unlisted_member(reader, object) : NO_TEXT;
    term_id rest = after_comma(reader, unlisted, 0, unlisted_max);
    // The stack holds the ways to begin: with any member up to the first required one.
    size_t mark = terms_mark(terms);
    terms_push(terms,
               term_then(terms, unlisted, after_comma(reader, unlisted, 0, bound_after(unlisted_max, 1))));
    while (count--) {
        while (listed[count].required && terms_mark(terms) > mark)
            terms_pop(terms);
        terms_push(terms, term_then(terms, listed[count].id, rest));
        rest = term_then(terms, after_comma(reader, listed[count].id, listed[count].required, 1), rest);
    }
    return terms_pop_either(terms, mark);
}

static term_id write_object(struct schema_reader *reader, struct object *object) {
    const struct demand *demand = object->demand;
    int32_t min, max;
    demand_counts(demand, "minProperties", "maxProperties", &min, &max);
    if (!list_names(reader, object) || max < MAX(min, object->required_count))
        return NO_TEXT;
    read_name_rules(reader, object);
    if (demand->judged)
        return enclose(reader, "{}", some_members(reader, object, 0), !object->required_count);
    int32_t listed = (int32_t)json_object_size(object->names);
    if (min > MAX(object->required_count, 1))
        return schema_fail(reader, demand_find(demand, "minProperties"), "minProperties", ERROR_UNSUPPORTED,
                           "qvl cannot enforce a minimum above both 1 and the number of required properties");
    if (max < listed)
        return schema_fail(reader, demand_find(demand, "maxProperties"), "maxProperties", ERROR_UNSUPPORTED,
                           "qvl cannot enforce a maximum below the number of listed properties");
    term_id inside = some_members(reader, object, object->open ? bound_after(max, listed) : 0);
    return enclose(reader, "{}", inside, !object->required_count && !min);
}

term_id schema_object(struct schema_reader *reader, const struct demand *demand) {
    struct object object = {.demand = demand, .names = json_object(), .open = is_open(demand)};
    term_id id = object.names ? write_object(reader, &object) : terms_fail_memory(reader->terms);
    json_decref(object.names);
    return id;
}
