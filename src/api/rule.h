// What a request field or an option may hold.
#pragma once

#include "base/json.h"

enum rule_type {
    RULE_ANY,
    RULE_BOOLEAN,
    RULE_INTEGER,
    RULE_NUMBER,
    RULE_STRING,
    RULE_OBJECT,
};

struct rule {
    enum rule_type type;
    double min, max;       // of a number, inclusive
    const char *choices;   // a JSON array of the values that are valid; NULL for any of the type
    const char *supported; // likewise, those that this version acts on
};

// Errors start with `name`.
bool rule_check(const struct rule *rule, const char *name, const json_t *value, struct error *err);
bool rule_is_string(const json_t *value, const char *text);
// A value that passed RULE_INTEGER, which admits 2.0 as well as 2.
int64_t rule_integer(const json_t *value);
