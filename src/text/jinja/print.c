#include "text/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "text/unicode.h"

enum {
    NUMBER_BYTES = 40
};

// Finds the fewest digits that read back as `real`, which is digits × 10^exponent. No decimal point is
// read back, so the locale has no say.
static uint64_t shortest_digits(double real, int *exponent) {
    for (int decimals = 0;; decimals++) {
        char text[NUMBER_BYTES], *at = text;
        snprintf(text, sizeof text, "%.*e", decimals, real);
        uint64_t nearest = 0;
        for (; *at != 'e'; at++)
            if (*at >= '0' && *at <= '9')
                nearest = 10 * nearest + (uint64_t)(*at - '0');
        *exponent = (int)strtol(at + 1, NULL, 10) - decimals;
        // Doubles lie twice as far apart above a power of two, so there the next one up may do instead.
        for (uint64_t digits = nearest; digits <= nearest + 1; digits++) {
            snprintf(text, sizeof text, "%" PRIu64 "e%d", digits, *exponent);
            if (strtod(text, NULL) == real || decimals == 17)
                return digits;
        }
    }
}

static void write_float(struct writer *writer, double real, const char *infinity, const char *nan) {
    static const char ZEROS[] = "0000000000000000";
    if (signbit(real) && !isnan(real))
        write_string(writer, "-");
    if (!isfinite(real)) {
        write_string(writer, isnan(real) ? nan : infinity);
        return;
    }
    run_steps(writer->run, 64);
    int exponent;
    char digits[NUMBER_BYTES];
    int count = snprintf(digits, sizeof digits, "%" PRIu64, shortest_digits(fabs(real), &exponent));
    int point = count + exponent; // digits before the decimal point
    if (point > 16 || point < -3)
        write_format(writer, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        write_format(writer, "0.%.*s%s", -point, ZEROS, digits);
    else if (point >= count)
        write_format(writer, "%s%.*s.0", digits, point - count, ZEROS);
    else
        write_format(writer, "%.*s.%s", point, digits, digits + point);
}

// Writes a backslash escape if `character` is in `plain`, whose letters are in `escaped`.
static bool write_short_escape(struct writer *writer, int32_t character, const char *plain,
                               const char *escaped) {
    const char *found = character > 0 && character < 0x80 ? strchr(plain, character) : NULL;
    if (found)
        write_format(writer, "\\%c", escaped[found - plain]);
    return found;
}

static bool is_printable(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void write_string_repr(struct writer *writer, struct text text) {
    bool double_quoted = memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size);
    write_string(writer, double_quoted ? "\"" : "'");
    for (size_t at = 0; at < text.size;) {
        size_t start = at;
        int32_t character = utf8_next(text.data, text.size, &at);
        if (write_short_escape(writer, character, double_quoted ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'"))
            continue;
        if (is_printable(character))
            write_text(writer, text_slice(text, start, at));
        else if (character < 0x100)
            write_format(writer, "\\x%02x", character);
        else
            write_format(writer, character < 0x10000 ? "\\u%04x" : "\\U%08x", character);
    }
    write_string(writer, double_quoted ? "\"" : "'");
}

static void write_items(struct writer *writer, struct value container, const char *open, const char *close) {
    run_enter(writer->run);
    write_string(writer, open);
    for (size_t i = 0; i < container.list->count; i++) {
        struct value item = container.list->items[i];
        if (i > 0)
            write_string(writer, i % 2 && !value_is_sequence(container) ? ": " : ", ");
        if (item.kind == VALUE_STRING)
            write_string_repr(writer, item.text);
        else if (item.kind == VALUE_UNDEFINED)
            write_string(writer, value_type(item));
        else
            write_value(writer, item);
    }
    write_string(writer, close);
    run_leave(writer->run);
}

void write_value(struct writer *writer, struct value value) {
    run_steps(writer->run, 1);
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
        break;
    case VALUE_NONE:
        write_string(writer, "None");
        break;
    case VALUE_BOOL:
        write_string(writer, value.integer ? "True" : "False");
        break;
    case VALUE_INT:
        write_format(writer, "%" PRId64, value.integer);
        break;
    case VALUE_FLOAT:
        write_float(writer, value.real, "inf", "nan");
        break;
    case VALUE_STRING:
        write_text(writer, value.text);
        break;
    case VALUE_LIST:
        write_items(writer, value, "[", "]");
        break;
    case VALUE_TUPLE:
        write_items(writer, value, "(", value.list->count == 1 ? ",)" : ")");
        break;
    case VALUE_DICT:
        write_items(writer, value, "{", "}");
        break;
    default:
        run_refuse(writer->run, "printing a %s is not supported", value_type(value));
    }
}

struct text value_to_text(struct run *run, struct value value) {
    if (value.kind == VALUE_STRING)
        return value.text;
    struct writer writer = {.run = run};
    write_value(&writer, value);
    return writer_text(&writer);
}

static void write_json_string(struct writer *writer, struct text text, bool ensure_ascii) {
    write_string(writer, "\"");
    for (size_t at = 0; at < text.size;) {
        size_t start = at;
        int32_t character = utf8_next(text.data, text.size, &at);
        if (write_short_escape(writer, character, "\"\\\n\r\t\b\f", "\"\\nrtbf"))
            continue;
        if (character >= ' ' && (character < 0x7F || !ensure_ascii))
            write_text(writer, text_slice(text, start, at));
        else if (character < 0x10000)
            write_format(writer, "\\u%04x", character);
        else
            write_format(writer, "\\u%04x\\u%04x", 0xD7C0 + (character >> 10), 0xDC00 + (character & 0x3FF));
    }
    write_string(writer, "\"");
}

static void write_json(struct writer *writer, struct value value, const struct json_style *style, int level);

static void write_json_break(struct writer *writer, const struct json_style *style, int level) {
    if (!style->indent)
        return;
    run_steps(writer->run, (size_t)level);
    write_string(writer, "\n");
    for (int i = 0; i < level; i++)
        write_text(writer, *style->indent);
}

static void write_json_key(struct writer *writer, struct value key, const struct json_style *style) {
    if (key.kind > VALUE_STRING)
        run_fail(writer->run, "a %s cannot be a key in JSON", value_type(key));
    struct text name = key.kind == VALUE_STRING ? key.text : value_to_json(writer->run, key, style);
    write_json_string(writer, name, style->ensure_ascii);
    write_text(writer, style->key_separator);
}

static void write_json_container(struct writer *writer, struct value value, const struct json_style *style,
                                 int level) {
    struct run *run = writer->run;
    bool is_dict = value.kind == VALUE_DICT;
    const struct list *items = is_dict ? dict_items(run, value.list).list : value.list;
    if (is_dict && style->sort_keys)
        items = list_sorted(run, items, value_iterate(run, value), false).list;
    write_string(writer, is_dict ? "{" : "[");
    for (size_t i = 0; i < items->count; i++) {
        struct value item = items->items[i];
        if (i > 0)
            write_text(writer, style->item_separator);
        write_json_break(writer, style, level + 1);
        if (is_dict)
            write_json_key(writer, item.list->items[0], style);
        write_json(writer, is_dict ? item.list->items[1] : item, style, level + 1);
    }
    if (items->count)
        write_json_break(writer, style, level);
    write_string(writer, is_dict ? "}" : "]");
}

static void write_json(struct writer *writer, struct value value, const struct json_style *style, int level) {
    run_enter(writer->run);
    if (value.kind == VALUE_NONE)
        write_string(writer, "null");
    else if (value.kind == VALUE_BOOL)
        write_string(writer, value.integer ? "true" : "false");
    else if (value.kind == VALUE_INT)
        write_value(writer, value);
    else if (value.kind == VALUE_FLOAT)
        write_float(writer, value.real, "Infinity", "NaN");
    else if (value.kind == VALUE_STRING)
        write_json_string(writer, value.text, style->ensure_ascii);
    else if (value_is_sequence(value) || value.kind == VALUE_DICT)
        write_json_container(writer, value, style, level);
    else
        value_mismatch(writer->run, value, "a value that JSON can hold");
    run_leave(writer->run);
}

struct text value_to_json(struct run *run, struct value value, const struct json_style *style) {
    struct writer writer = {.run = run};
    write_json(&writer, value, style, 0);
    return writer_text(&writer);
}

struct text join_values(struct run *run, const struct list *items, struct text separator) {
    struct writer writer = {.run = run};
    for (size_t i = 0; i < items->count; i++) {
        if (i > 0)
            write_text(&writer, separator);
        write_value(&writer, items->items[i]);
    }
    return writer_text(&writer);
}

struct text indentation(struct run *run, struct value width) {
    if (width.kind == VALUE_STRING)
        return width.text;
    int64_t spaces = expect_integer(run, width);
    size_t size = (size_t)MAX(spaces, 0);
    return (struct text){.data = memset(run_alloc(run, size, 1), ' ', size), .size = size};
}
