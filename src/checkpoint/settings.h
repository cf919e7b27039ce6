// Typed reads from one object of a config file.
//
// Failure is sticky: the first fault is kept in `err`, which must start as ERROR_NONE, and a read
// that fails returns its fallback. So a reader runs straight through and its caller checks once.
// A key that is null counts as absent.
#pragma once

#include "base/json.h"

enum {
    SETTINGS_MAX_SIZE = (1 << 24) - 1
};

struct settings {
    const json_t *object; // borrowed; NULL reads as empty
    const char *path;     // of the file
    char prefix[64];      // the keys that lead to the object, such as "text_config."
    struct error *err;
};

struct settings settings_section(const struct settings *s, const char *key);
bool settings_has(const struct settings *s, const char *key);
bool settings_is_null(const struct settings *s, const char *key);
// `key` unless only `other_key` is present.
const char *settings_spelling(const struct settings *s, const char *key, const char *other_key);

bool settings_flag(const struct settings *s, const char *key, bool fallback);
const char *settings_string(const struct settings *s, const char *key, const char *fallback);
double settings_number(const struct settings *s, const char *key, double fallback, double min, double max);
int64_t settings_integer(const struct settings *s, const char *key, int64_t fallback, int64_t min,
                         int64_t max);
// An integer from 1 to SETTINGS_MAX_SIZE.
int settings_size(const struct settings *s, const char *key, int fallback);
// Overwrites `values` with integers from 0 to `max` and returns their count. A lone integer is a list of one.
int settings_list(const struct settings *s, const char *key, int *values, int capacity, int fallback_count,
                  int max);

// Records "FILE: KEY is VALUE, but REASON".
void settings_reject(const struct settings *s, enum error_kind kind, const char *key, const char *reason, ...)
    PRINTF_LIKE(4, 5);
