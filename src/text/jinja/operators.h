// Python's operators, and Jinja's attributes and subscripts.
#pragma once

#include "text/jinja/value.h"

// Operators of equal precedence are neighbours.
enum operator_kind {
    OP_ADD,
    OP_SUBTRACT,
    OP_CONCAT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
};

const char *operator_spelling(enum operator_kind op);
// OP_ADD to OP_POWER. An integer result that does not fit 64 bits is an error.
struct value apply_arithmetic(struct run *run, enum operator_kind op, struct value a, struct value b);
// OP_EQUAL to OP_NOT_IN.
bool apply_comparison(struct run *run, enum operator_kind op, struct value a, struct value b);
struct value apply_sign(struct run *run, enum operator_kind op, struct value number);

// `object.name` prefers a method to an item, and `object[key]` an item to a method. What is neither is
// undefined.
struct value get_attribute(struct run *run, struct value object, struct text name);
struct value get_item(struct run *run, struct value object, struct value key);
struct value get_slice(struct run *run, struct value object, struct value start, struct value stop,
                       struct value step);
