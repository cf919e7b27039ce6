// The methods of strings, and the filters that work on a value's text.
#include <utf8proc.h>

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/unicode.h"

enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,
};

static struct value identity(const struct call *call) {
    return call->self;
}

static struct value strip(const struct call *call) {
    bool has_characters = value_is_given(call->arg[0]);
    struct text characters = has_characters ? expect_string(call->run, call->arg[0]) : text_from("");
    return value_string(text_strip(call->run, call->self.text, (enum strip_side)call->variant,
                                   has_characters ? &characters : NULL));
}

// One character for one: the few that Python expands, such as ß to SS, are not expanded.
static struct value change_case(const struct call *call) {
    struct text text = call->self.text;
    struct writer writer = {.run = call->run};
    for (size_t at = 0; at < text.size;) {
        size_t start = at;
        int32_t character = utf8_next(text.data, text.size, &at);
        bool upper = call->variant == CASE_UPPER || (call->variant == CASE_CAPITALIZED && start == 0);
        write_character(&writer, upper ? utf8proc_toupper(character) : utf8proc_tolower(character));
        if (text.trusted)
            writer.trusted[writer.size - 1] = text.trusted[start];
    }
    return value_string(writer_text(&writer));
}

// startswith, and endswith as variant 1. Either takes a string or a tuple of them.
static struct value has_affix(const struct call *call) {
    struct text text = call->self.text;
    bool several = call->arg[0].kind == VALUE_TUPLE;
    const struct value *affixes = several ? call->arg[0].list->items : call->arg;
    for (size_t i = 0; i < (several ? call->arg[0].list->count : 1); i++) {
        struct text affix = expect_string(call->run, affixes[i]);
        run_steps(call->run, 1);
        if (affix.size > text.size)
            continue;
        size_t start = call->variant ? text.size - affix.size : 0;
        if (text_compare(call->run, text_slice(text, start, start + affix.size), affix) == 0)
            return value_bool(true);
    }
    return value_bool(false);
}

static struct value split_at_spaces(struct run *run, struct text text, int64_t limit) {
    struct value words = value_container(run, VALUE_LIST);
    run_scan(run, text.size);
    for (int64_t cuts = 0; (text = text_strip(run, text, STRIP_LEFT, NULL)).size; cuts++) {
        size_t end = cuts == limit ? text.size : 0;
        for (size_t at = end; at < text.size && !is_python_space(utf8_next(text.data, text.size, &at));)
            end = at;
        list_push(run, words.list, value_string(text_slice(text, 0, end)));
        text = text_slice(text, end, text.size);
    }
    return words;
}

// Makes at most `limit` cuts, or all if that is negative. An empty separator matches round each character.
static struct value split_at(struct run *run, struct text text, struct text separator, int64_t limit) {
    struct value parts = value_container(run, VALUE_LIST);
    size_t start = 0, from = 0;
    for (int64_t cuts = 0; cuts != limit && from <= text.size; cuts++) {
        size_t at = text_find(run, text, separator, from);
        if (at == TEXT_NOT_FOUND)
            break;
        list_push(run, parts.list, value_string(text_slice(text, start, at)));
        from = start = at + separator.size;
        if (separator.size == 0)
            from = at < text.size ? text_next(text, at) : at + 1;
    }
    list_push(run, parts.list, value_string(text_slice(text, start, text.size)));
    return parts;
}

static struct value split(const struct call *call) {
    int64_t limit = integer_or(call->run, call->arg[1], -1);
    if (!value_is_given(call->arg[0]))
        return split_at_spaces(call->run, call->self.text, limit);
    struct text separator = expect_string(call->run, call->arg[0]);
    if (separator.size == 0)
        run_fail(call->run, "split's separator is empty");
    return split_at(call->run, call->self.text, separator, limit);
}

static struct value join(const struct call *call) {
    return value_string(join_values(call->run, value_iterate(call->run, call->arg[0]), call->self.text));
}

static struct value replace(const struct call *call) {
    struct run *run = call->run;
    struct value parts =
        split_at(run, call->self.text, expect_string(run, call->arg[0]), integer_or(run, call->arg[2], -1));
    return value_string(join_values(run, parts.list, expect_string(run, call->arg[1])));
}

static struct value count(const struct call *call) {
    struct value parts = split_at(call->run, call->self.text, expect_string(call->run, call->arg[0]), -1);
    return value_int((int64_t)parts.list->count - 1);
}

static struct value find(const struct call *call) {
    struct text text = call->self.text;
    size_t at = text_find(call->run, text, expect_string(call->run, call->arg[0]), 0);
    return value_int(at == TEXT_NOT_FOUND ? -1 : text_count_characters(call->run, text_slice(text, 0, at)));
}

static struct value indent(const struct call *call) {
    struct run *run = call->run;
    struct text margin = indentation(run, call->arg[0].kind == VALUE_ABSENT ? value_int(4) : call->arg[0]);
    const struct list *lines = split_at(run, call->self.text, text_from("\n"), -1).list;
    struct writer writer = {.run = run};
    for (size_t i = 0; i < lines->count; i++) {
        struct text line = lines->items[i].text;
        if (i > 0)
            write_string(&writer, "\n");
        if (i == 0 ? value_truth(call->arg[1]) : line.size || value_truth(call->arg[2]))
            write_text(&writer, margin);
        write_text(&writer, line);
    }
    return value_string(writer_text(&writer));
}

const struct builtin STRING_METHODS[] = {
    {"capitalize", change_case, CASE_CAPITALIZED, {0}},
    {"count", count, 0, {"sub"}},
    {"endswith", has_affix, 1, {"suffix"}},
    {"find", find, 0, {"sub"}},
    {"join", join, 0, {"iterable"}},
    {"lower", change_case, CASE_LOWER, {0}},
    {"lstrip", strip, STRIP_LEFT, {"chars"}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"rstrip", strip, STRIP_RIGHT, {"chars"}},
    {"split", split, 0, {"sep", "maxsplit"}},
    {"startswith", has_affix, 0, {"prefix"}},
    {"strip", strip, STRIP_BOTH, {"chars"}},
    {"upper", change_case, CASE_UPPER, {0}},
    {0},
};

const struct builtin STRING_FILTERS[] = {
    {"capitalize", change_case, CASE_CAPITALIZED, {0}},
    {"indent", indent, 0, {"width", "first", "blank"}},
    {"lower", change_case, CASE_LOWER, {0}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"safe", identity, 0, {0}},
    {"string", identity, 0, {0}},
    {"trim", strip, STRIP_BOTH, {"chars"}},
    {"upper", change_case, CASE_UPPER, {0}},
    {0},
};
