#include "checkpoint/settings.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_QUOTED_BYTES = 120
};

void settings_reject(const struct settings *s, enum error_kind kind, const char *key, const char *reason,
                     ...) {
    if (s->err->kind != ERROR_NONE)
        return;
    char text[512];
    va_list args;
    va_start(args, reason);
    vsnprintf(text, sizeof text, reason, args);
    va_end(args);
    char *value =
        json_dumps(json_member(s->object, key), JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    error_set(s->err, kind, "%s: %s%s is %.*s%s, but %s", s->path, s->prefix, key, MAX_QUOTED_BYTES,
              value ? value : "not set", value && strlen(value) > MAX_QUOTED_BYTES ? "..." : "", text);
    free(value);
}

struct settings settings_section(const struct settings *s, const char *key) {
    struct settings section = {.object = json_member(s->object, key), .path = s->path, .err = s->err};
    snprintf(section.prefix, sizeof section.prefix, "%.40s%.20s.", s->prefix, key);
    if (section.object && !json_is_object(section.object))
        settings_reject(s, ERROR_INVALID, key, "it must be an object");
    return section;
}

bool settings_has(const struct settings *s, const char *key) {
    return json_member(s->object, key) != NULL;
}

bool settings_is_null(const struct settings *s, const char *key) {
    return json_is_null(json_object_get(s->object, key));
}

const char *settings_spelling(const struct settings *s, const char *key, const char *other_key) {
    return !settings_has(s, key) && settings_has(s, other_key) ? other_key : key;
}

bool settings_flag(const struct settings *s, const char *key, bool fallback) {
    const json_t *value = json_member(s->object, key);
    if (json_is_boolean(value))
        return json_is_true(value);
    if (value)
        settings_reject(s, ERROR_INVALID, key, "it must be true or false");
    return fallback;
}

const char *settings_string(const struct settings *s, const char *key, const char *fallback) {
    const json_t *value = json_member(s->object, key);
    if (json_is_string(value))
        return json_string_value(value);
    if (value)
        settings_reject(s, ERROR_INVALID, key, "it must be a string");
    return fallback;
}

static bool is_number_within(const json_t *value, double min, double max) {
    return json_is_number(value) && json_number_value(value) >= min && json_number_value(value) <= max;
}

// Python arithmetic leaves whole numbers such as 1003520.0 in saved configs.
static bool is_integer_within(const json_t *value, int64_t min, int64_t max) {
    return is_number_within(value, (double)min, (double)max) &&
           json_number_value(value) == floor(json_number_value(value));
}

double settings_number(const struct settings *s, const char *key, double fallback, double min, double max) {
    const json_t *value = json_member(s->object, key);
    if (is_number_within(value, min, max))
        return json_number_value(value);
    if (value)
        settings_reject(s, ERROR_INVALID, key, "it must be a number from %g to %g", min, max);
    return fallback;
}

int64_t settings_integer(const struct settings *s, const char *key, int64_t fallback, int64_t min,
                         int64_t max) {
    const json_t *value = json_member(s->object, key);
    if (is_integer_within(value, min, max))
        return (int64_t)json_number_value(value);
    if (value || fallback < min || fallback > max)
        settings_reject(s, ERROR_INVALID, key, "it must be an integer from %" PRId64 " to %" PRId64, min,
                        max);
    return fallback;
}

int settings_size(const struct settings *s, const char *key, int fallback) {
    return (int)settings_integer(s, key, fallback, 1, SETTINGS_MAX_SIZE);
}

int settings_list(const struct settings *s, const char *key, int *values, int capacity, int fallback_count,
                  int max) {
    const json_t *list = json_member(s->object, key);
    if (!list)
        return fallback_count;
    size_t count = json_is_array(list) ? json_array_size(list) : 1;
    for (size_t i = 0; i < count; i++) {
        const json_t *value = json_is_array(list) ? json_array_get(list, i) : list;
        if (i == (size_t)capacity || !is_integer_within(value, 0, max)) {
            settings_reject(s, ERROR_INVALID, key, "it must list at most %d integers from 0 to %d", capacity,
                            max);
            return fallback_count;
        }
        values[i] = (int)json_number_value(value);
    }
    return (int)count;
}
