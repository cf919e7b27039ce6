// The fields of a request. Those that describe the prompt are checked where it is built.
#pragma once

#include "api/rule.h"

enum {
    SCHEMA_MAX_CHOICES = 1024,
    SCHEMA_MAX_DEPTH = 256, // of arrays and objects within each other
};

enum request_kind {
    REQUEST_CHAT = 1,
    REQUEST_COMPLETION = 2,
    REQUEST_TOKENIZE = 4, // takes the fields of the two above as well
    REQUEST_DETOKENIZE = 8,
    REQUEST_EMBEDDING = 16,
    REQUEST_RERANK = 32,
    REQUEST_CLASSIFY = 64,
    REQUEST_POOLING = REQUEST_EMBEDDING | REQUEST_RERANK | REQUEST_CLASSIFY,
};

// Parses a request and checks each field by itself. The caller owns the reference.
json_t *schema_parse(const char *text, enum request_kind kind, struct error *err);
// That of a field of chat requests, or NULL when there is no such field.
const struct rule *schema_rule(const char *field);
