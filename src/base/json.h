// What several layers need on top of Jansson.
#pragma once

#include <jansson.h>
#include <string.h>

#include "base/error.h"

// Reads a file that holds one JSON_OBJECT or JSON_ARRAY. The caller owns the reference.
json_t *json_read_file(const char *path, json_type type, struct error *err);

static inline json_t *json_read_object(const char *path, struct error *err) {
    return json_read_file(path, JSON_OBJECT, err);
}

// The member, or NULL when it is absent or null, or when `object` is no object.
static inline json_t *json_member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static inline bool json_string_is(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

// These two build JSON without a check at each step: they consume both arguments and return the
// container, or NULL once anything has failed.
json_t *with_member(json_t *object, const char *key, json_t *value);
json_t *with_item(json_t *array, json_t *value);
