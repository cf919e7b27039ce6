#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/unicode.h"

static struct value loop_attribute(struct value loop, struct text name) {
    const struct list *items = loop.loop.items;
    int64_t index = (int64_t)loop.loop.index, length = (int64_t)items->count;
    const struct {
        const char *name;
        int64_t value;
    } counters[] = {{"index", index + 1},
                    {"index0", index},
                    {"length", length},
                    {"revindex", length - index},
                    {"revindex0", length - index - 1},
                    {"depth", 1},
                    {"depth0", 0}};
    for (size_t i = 0; i < COUNT_OF(counters); i++)
        if (text_is(name, counters[i].name))
            return value_int(counters[i].value);
    if (text_is(name, "first"))
        return value_bool(index == 0);
    if (text_is(name, "last"))
        return value_bool(index == length - 1);
    if (text_is(name, "previtem") && index > 0)
        return items->items[index - 1];
    if (text_is(name, "nextitem") && index < length - 1)
        return items->items[index + 1];
    return value_undefined(name);
}

static const struct builtin *find_method(struct value object, struct text name) {
    if (object.kind == VALUE_STRING)
        return builtin_find(STRING_METHODS, name);
    return object.kind == VALUE_DICT ? builtin_find(DICT_METHODS, name) : NULL;
}

struct value get_attribute(struct run *run, struct value object, struct text name) {
    if (object.kind == VALUE_UNDEFINED)
        value_mismatch(run, object, "an object");
    if (object.kind == VALUE_LOOP)
        return loop_attribute(object, name);
    const struct builtin *method = find_method(object, name);
    if (method) {
        struct value *self = run_alloc(run, 1, sizeof *self);
        *self = object;
        return (struct value){.kind = VALUE_FUNCTION, .function = {method, self}};
    }
    bool has_keys = object.kind == VALUE_DICT || object.kind == VALUE_NAMESPACE;
    const struct value *item = has_keys ? dict_find(run, object.list, value_string(name)) : NULL;
    return item ? *item : value_undefined(name);
}

// A position in a string, counted in characters, that moves either way.
struct string_cursor {
    struct text text;
    size_t offset;
    int64_t index;
};

static struct text character_at(struct string_cursor *cursor, int64_t index) {
    for (; cursor->index < index; cursor->index++)
        cursor->offset = text_next(cursor->text, cursor->offset);
    for (; cursor->index > index; cursor->index--)
        utf8_previous(cursor->text.data, &cursor->offset);
    return text_slice(cursor->text, cursor->offset, text_next(cursor->text, cursor->offset));
}

static int64_t length_of(struct run *run, struct value sequence) {
    return sequence.kind == VALUE_STRING ? text_count_characters(run, sequence.text)
                                         : (int64_t)sequence.list->count;
}

struct value get_item(struct run *run, struct value object, struct value key) {
    const struct value *item = object.kind == VALUE_DICT ? dict_find(run, object.list, key) : NULL;
    if (item)
        return *item;
    if (value_is_integer(key) && (object.kind == VALUE_STRING || value_is_sequence(object))) {
        int64_t length = length_of(run, object), index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length && object.kind == VALUE_STRING)
            return value_string(character_at(&(struct string_cursor){.text = object.text}, index));
        if (index >= 0 && index < length)
            return object.list->items[index];
    }
    if (key.kind == VALUE_STRING || object.kind == VALUE_UNDEFINED)
        return get_attribute(run, object, value_to_text(run, key));
    return value_undefined(value_to_text(run, key));
}

// Python's rule: count from the end when negative, then stay within the sequence.
static int64_t slice_bound(struct run *run, struct value bound, int64_t length, bool backwards,
                           bool is_start) {
    int64_t lowest = backwards ? -1 : 0, highest = lowest + length;
    if (!value_is_given(bound))
        return is_start != backwards ? lowest : highest;
    int64_t index = expect_integer(run, bound);
    return index < 0 ? MAX(index + length, lowest) : MIN(index, highest);
}

struct value get_slice(struct run *run, struct value object, struct value start, struct value stop,
                       struct value step) {
    if (object.kind != VALUE_STRING && !value_is_sequence(object))
        value_mismatch(run, object, "a string or a list to slice");
    int64_t length = length_of(run, object), stride = integer_or(run, step, 1);
    if (stride == 0)
        run_fail(run, "a slice's step cannot be zero");
    stride = MAX(MIN(stride, length + 1), -length - 1);
    int64_t first = slice_bound(run, start, length, stride < 0, true);
    int64_t end = slice_bound(run, stop, length, stride < 0, false);
    if (object.kind == VALUE_STRING) {
        struct writer writer = {.run = run};
        struct string_cursor cursor = {.text = object.text};
        for (int64_t i = first; stride < 0 ? i > end : i < end; i += stride)
            write_text(&writer, character_at(&cursor, i));
        return value_string(writer_text(&writer));
    }
    struct value result = value_container(run, object.kind);
    for (int64_t i = first; stride < 0 ? i > end : i < end; i += stride)
        list_push(run, result.list, object.list->items[i]);
    return result;
}
