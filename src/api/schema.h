// The fields of a request. Those that describe the prompt are checked where it is built.
#pragma once

#include "api/rule.h"

enum {
    SCHEMA_MAX_CHOICES = 1024,
};

// Parses a request and checks each field by itself. The caller owns the reference.
json_t *schema_parse(const char *text, struct error *err);
// NULL when there is no such field.
const struct rule *schema_rule(const char *field);
