#include "text/jinja/value.h"

#include <string.h>

struct value value_container(struct run *run, enum value_kind kind) {
    return (struct value){.kind = kind, .list = run_alloc(run, 1, sizeof(struct list))};
}

static struct value string_from_json(const char *data, size_t size) {
    return value_string((struct text){.data = data, .size = size});
}

static struct value container_from_json(struct run *run, json_t *json) {
    run_enter(run);
    struct value result = value_container(run, json_is_array(json) ? VALUE_LIST : VALUE_DICT);
    for (size_t i = 0; i < json_array_size(json); i++)
        list_push(run, result.list, value_from_json(run, json_array_get(json, i)));
    const char *key;
    json_t *member;
    json_object_foreach(json, key, member) {
        list_push(run, result.list, value_string(text_from(key)));
        list_push(run, result.list, value_from_json(run, member));
    }
    run_leave(run);
    return result;
}

struct value value_from_json(struct run *run, const json_t *json) {
    if (json_is_array(json) || json_is_object(json))
        return container_from_json(run, (json_t *)json);
    if (json_is_string(json))
        return string_from_json(json_string_value(json), json_string_length(json));
    if (json_is_integer(json))
        return value_int(json_integer_value(json));
    if (json_is_real(json))
        return value_float(json_real_value(json));
    return json_is_boolean(json) ? value_bool(json_is_true(json)) : value_none();
}

void list_push(struct run *run, struct list *list, struct value item) {
    run_steps(run, 1);
    if (list->count == list->capacity) {
        list->capacity = MAX(2 * list->capacity, (size_t)4);
        struct value *items = run_alloc(run, list->capacity, sizeof *items);
        if (list->count)
            memcpy(items, list->items, list->count * sizeof *items);
        list->items = items;
    }
    list->items[list->count++] = item;
}

struct value *dict_find(struct run *run, const struct list *dict, struct value key) {
    for (size_t i = 0; i < dict->count; i += 2)
        if (value_equal(run, dict->items[i], key))
            return &dict->items[i + 1];
    return NULL;
}

void dict_set(struct run *run, struct list *dict, struct value key, struct value value) {
    struct value *place = dict_find(run, dict, key);
    if (place) {
        *place = value;
    } else {
        list_push(run, dict, key);
        list_push(run, dict, value);
    }
}

struct value dict_items(struct run *run, const struct list *dict) {
    struct value pairs = value_container(run, VALUE_LIST);
    for (size_t i = 0; i < dict->count; i += 2) {
        struct value pair = value_container(run, VALUE_TUPLE);
        *pair.list = (struct list){.items = &dict->items[i], .count = 2, .capacity = 2};
        list_push(run, pairs.list, pair);
    }
    return pairs;
}

const char *value_type(struct value value) {
    static const char *const NAMES[] = {
        [VALUE_ABSENT] = "nothing",
        [VALUE_UNDEFINED] = "Undefined",
        [VALUE_NONE] = "None",
        [VALUE_BOOL] = "bool",
        [VALUE_INT] = "int",
        [VALUE_FLOAT] = "float",
        [VALUE_STRING] = "str",
        [VALUE_LIST] = "list",
        [VALUE_TUPLE] = "tuple",
        [VALUE_DICT] = "dict",
        [VALUE_GENERATOR] = "generator",
        [VALUE_NAMESPACE] = "Namespace",
        [VALUE_LOOP] = "loop",
        [VALUE_MACRO] = "Macro",
        [VALUE_FUNCTION] = "function",
    };
    return NAMES[value.kind];
}

void value_mismatch(struct run *run, struct value value, const char *wanted) {
    if (value.kind == VALUE_UNDEFINED)
        run_fail(run, "'%.*s' is undefined", TEXT_FORMAT(value.text));
    run_fail(run, "expected %s, not %s", wanted, value_type(value));
}

struct text expect_string(struct run *run, struct value value) {
    if (value.kind != VALUE_STRING)
        value_mismatch(run, value, "a string");
    return value.text;
}

int64_t expect_integer(struct run *run, struct value value) {
    if (!value_is_integer(value))
        value_mismatch(run, value, "an integer");
    return value.integer;
}

int64_t integer_or(struct run *run, struct value argument, int64_t fallback) {
    return value_is_given(argument) ? expect_integer(run, argument) : fallback;
}

bool value_truth(struct value value) {
    if (value_is_number(value))
        return value_real(value) != 0;
    if (value.kind == VALUE_STRING)
        return value.text.size > 0;
    if (value_is_sequence(value) || value.kind == VALUE_DICT)
        return value.list->count > 0;
    return value.kind > VALUE_NONE;
}

// How many items at the start of two sequences are equal.
static size_t shared_items(struct run *run, const struct list *a, const struct list *b) {
    run_enter(run);
    size_t count = 0;
    while (count < MIN(a->count, b->count) && value_equal(run, a->items[count], b->items[count]))
        count++;
    run_leave(run);
    return count;
}

static bool dict_within(struct run *run, const struct list *a, const struct list *b) {
    run_enter(run);
    bool within = true;
    for (size_t i = 0; within && i < a->count; i += 2) {
        const struct value *other = dict_find(run, b, a->items[i]);
        within = other && value_equal(run, a->items[i + 1], *other);
    }
    run_leave(run);
    return within;
}

bool value_equal(struct run *run, struct value a, struct value b) {
    run_steps(run, 1);
    if (value_is_number(a) && value_is_number(b))
        return value_is_integer(a) && value_is_integer(b) ? a.integer == b.integer
                                                          : value_real(a) == value_real(b);
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case VALUE_STRING:
        return a.text.size == b.text.size && text_compare(run, a.text, b.text) == 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
        return a.list->count == b.list->count && shared_items(run, a.list, b.list) == a.list->count;
    case VALUE_DICT:
        return a.list->count == b.list->count && dict_within(run, a.list, b.list);
    case VALUE_GENERATOR:
    case VALUE_NAMESPACE:
        return a.list == b.list;
    case VALUE_LOOP:
        return a.loop.items == b.loop.items;
    case VALUE_MACRO:
        return a.macro.node == b.macro.node;
    case VALUE_FUNCTION:
        return a.function.builtin == b.function.builtin && a.function.self == b.function.self;
    default:
        return true;
    }
}

int value_compare(struct run *run, struct value a, struct value b) {
    run_steps(run, 1);
    if (value_is_integer(a) && value_is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (value_is_number(a) && value_is_number(b))
        return (value_real(a) > value_real(b)) - (value_real(a) < value_real(b));
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING)
        return text_compare(run, a.text, b.text);
    if (!value_is_sequence(a) || a.kind != b.kind)
        run_fail(run, "cannot order %s and %s", value_type(a), value_type(b));
    size_t at = shared_items(run, a.list, b.list);
    if (at == MIN(a.list->count, b.list->count))
        return (a.list->count > at) - (b.list->count > at);
    run_enter(run);
    int order = value_compare(run, a.list->items[at], b.list->items[at]);
    run_leave(run);
    return order;
}

bool value_is_iterable(struct value value) {
    return value.kind == VALUE_UNDEFINED || (value.kind >= VALUE_STRING && value.kind <= VALUE_DICT);
}

const struct list *value_iterate(struct run *run, struct value value) {
    if (!value_is_iterable(value))
        value_mismatch(run, value, "something to iterate over");
    if (value_is_sequence(value) || value.kind == VALUE_GENERATOR)
        return value.list;
    struct list *items = run_alloc(run, 1, sizeof *items);
    for (size_t i = 0; value.kind == VALUE_DICT && i < value.list->count; i += 2)
        list_push(run, items, value.list->items[i]);
    for (size_t at = 0, next; value.kind == VALUE_STRING && at < value.text.size; at = next) {
        next = text_next(value.text, at);
        list_push(run, items, value_string(text_slice(value.text, at, next)));
    }
    return items;
}

// A merge sort of indices, since qsort is not stable and a comparison may jump out of it.
struct value list_sorted(struct run *run, const struct list *items, const struct list *keys, bool reverse) {
    size_t count = items->count;
    size_t *order = run_alloc(run, count, sizeof *order), *merged = run_alloc(run, count, sizeof *merged);
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count), end = MIN(middle + width, count);
            for (size_t left = start, right = middle, out = start; out < end; out++) {
                bool take_left = right == end;
                if (left < middle && right < end) {
                    int sign = value_compare(run, keys->items[order[left]], keys->items[order[right]]);
                    take_left = reverse ? sign >= 0 : sign <= 0;
                }
                merged[out] = order[take_left ? left++ : right++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    struct value sorted = value_container(run, VALUE_LIST);
    for (size_t i = 0; i < count; i++)
        list_push(run, sorted.list, items->items[order[i]]);
    return sorted;
}
