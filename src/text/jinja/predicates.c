// Jinja's tests: what may follow `is`.
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

#define KIND(name) (1 << VALUE_##name)

enum {
    NUMBERS = KIND(BOOL) | KIND(INT) | KIND(FLOAT),
    // Jinja calls anything a sequence that has a length and takes a subscript.
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT),
};

// The variant is a set of kinds.
static struct value has_kind(const struct call *call) {
    return value_bool(call->variant & (1 << call->self.kind));
}

static struct value is_constant(const struct call *call) {
    return value_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static struct value other_operand(const struct call *call) {
    if (call->arg[0].kind == VALUE_ABSENT)
        run_fail(call->run, "a test is missing its argument");
    return call->arg[0];
}

static struct value compares(const struct call *call) {
    enum operator_kind op = (enum operator_kind)call->variant;
    return value_bool(apply_comparison(call->run, op, call->self, other_operand(call)));
}

static struct value leaves_remainder(const struct call *call, struct value divisor) {
    struct value remainder = apply_arithmetic(call->run, OP_MODULO, call->self, divisor);
    return value_bool(value_real(remainder) == call->variant);
}

static struct value has_parity(const struct call *call) {
    return leaves_remainder(call, value_int(2));
}

static struct value is_divisible(const struct call *call) {
    return leaves_remainder(call, other_operand(call));
}

// Identity, for the values that Python has only one of.
static struct value is_same(const struct call *call) {
    struct value other = other_operand(call);
    if (other.kind != VALUE_NONE && other.kind != VALUE_BOOL)
        run_refuse(call->run, "sameas supports only none, true and false");
    return value_bool(call->self.kind == other.kind && value_equal(call->run, call->self, other));
}

const struct builtin TESTS[] = {
    {"defined", has_kind, ~KIND(UNDEFINED), {0}},
    {"undefined", has_kind, KIND(UNDEFINED), {0}},
    {"none", has_kind, KIND(NONE), {0}},
    {"boolean", has_kind, KIND(BOOL), {0}},
    {"integer", has_kind, KIND(INT), {0}},
    {"float", has_kind, KIND(FLOAT), {0}},
    {"number", has_kind, NUMBERS, {0}},
    {"string", has_kind, KIND(STRING), {0}},
    {"mapping", has_kind, KIND(DICT), {0}},
    {"sequence", has_kind, SEQUENCES, {0}},
    {"iterable", has_kind, SEQUENCES | KIND(GENERATOR), {0}},
    {"callable", has_kind, KIND(UNDEFINED) | KIND(MACRO) | KIND(FUNCTION), {0}},
    {"true", is_constant, 1, {0}},
    {"false", is_constant, 0, {0}},
    {"odd", has_parity, 1, {0}},
    {"even", has_parity, 0, {0}},
    {"divisibleby", is_divisible, 0, {"num"}},
    {"sameas", is_same, 0, {"other"}},
    {"in", compares, OP_IN, {"seq"}},
    {"==", compares, OP_EQUAL, {"other"}},
    {"eq", compares, OP_EQUAL, {"other"}},
    {"equalto", compares, OP_EQUAL, {"other"}},
    {"!=", compares, OP_NOT_EQUAL, {"other"}},
    {"ne", compares, OP_NOT_EQUAL, {"other"}},
    {"<", compares, OP_LESS, {"other"}},
    {"lt", compares, OP_LESS, {"other"}},
    {"lessthan", compares, OP_LESS, {"other"}},
    {"<=", compares, OP_LESS_EQUAL, {"other"}},
    {"le", compares, OP_LESS_EQUAL, {"other"}},
    {">", compares, OP_GREATER, {"other"}},
    {"gt", compares, OP_GREATER, {"other"}},
    {"greaterthan", compares, OP_GREATER, {"other"}},
    {">=", compares, OP_GREATER_EQUAL, {"other"}},
    {"ge", compares, OP_GREATER_EQUAL, {"other"}},
    {0},
};
