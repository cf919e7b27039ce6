// What several layers need on top of Jansson.
#pragma once

#include <jansson.h>

#include "base/error.h"

// Reads a file that holds one JSON object. The caller owns the reference.
json_t *json_read_object(const char *path, struct error *err);

// The member, or NULL when it is absent or null, or when `object` is no object.
static inline json_t *json_member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}
