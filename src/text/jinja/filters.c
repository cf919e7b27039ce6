// The filters that work on single values.
#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/number.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

static struct value filter_abs(const struct call *call) {
    bool negative = value_is_number(call->self) && signbit(value_real(call->self));
    return apply_sign(call->run, negative ? OP_SUBTRACT : OP_ADD, call->self);
}

static struct value filter_default(const struct call *call) {
    if (call->self.kind != VALUE_UNDEFINED && (value_truth(call->self) || !value_truth(call->arg[1])))
        return call->self;
    return call->arg[0].kind == VALUE_ABSENT ? value_string(text_from("")) : call->arg[0];
}

// int and float; the variant is the kind to make.
static struct value filter_number(const struct call *call) {
    struct value number = call->self;
    if (number.kind == VALUE_STRING)
        number = parse_number(call->run, number.text, call->variant == VALUE_FLOAT);
    if (number.kind == VALUE_UNDEFINED)
        value_mismatch(call->run, number, "a number");
    if (!value_is_number(number) && call->arg[0].kind != VALUE_ABSENT)
        return call->arg[0];
    if (!value_is_number(number))
        number = value_int(0);
    if (call->variant == VALUE_FLOAT)
        return value_float(value_real(number));
    if (number.kind == VALUE_FLOAT && !(fabs(number.real) < 0x1p63))
        refuse_big_integer(call->run);
    return value_int(number.kind == VALUE_FLOAT ? (int64_t)number.real : number.integer);
}

static struct value filter_length(const struct call *call) {
    struct value self = call->self;
    if (self.kind == VALUE_STRING)
        return value_int(text_count_characters(call->run, self.text));
    if (!value_is_iterable(self) || self.kind == VALUE_GENERATOR)
        value_mismatch(call->run, self, "something with a length");
    return value_int((int64_t)value_iterate(call->run, self)->count);
}

static struct value filter_tojson(const struct call *call) {
    struct run *run = call->run;
    bool indented = value_is_given(call->arg[1]);
    struct text margin = indented ? indentation(run, call->arg[1]) : text_from("");
    struct json_style style = {
        .ensure_ascii = value_truth(call->arg[0]),
        .sort_keys = value_truth(call->arg[3]),
        .indent = indented ? &margin : NULL,
        .item_separator = text_from(indented ? "," : ", "),
        .key_separator = text_from(": "),
    };
    if (value_is_given(call->arg[2])) {
        const struct list *separators = value_iterate(run, call->arg[2]);
        if (separators->count != 2)
            run_fail(run, "tojson takes two separators");
        style.item_separator = expect_string(run, separators->items[0]);
        style.key_separator = expect_string(run, separators->items[1]);
    }
    return value_string(value_to_json(run, call->self, &style));
}

const struct builtin VALUE_FILTERS[] = {
    {"abs", filter_abs, 0, {0}},
    {"count", filter_length, 0, {0}},
    {"d", filter_default, 0, {"default_value", "boolean"}},
    {"default", filter_default, 0, {"default_value", "boolean"}},
    {"float", filter_number, VALUE_FLOAT, {"default"}},
    {"int", filter_number, VALUE_INT, {"default"}},
    {"length", filter_length, 0, {0}},
    {"tojson", filter_tojson, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {0},
};
