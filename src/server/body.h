// A JSON body as it arrives. A glance at each piece tells, before anything parses it, whether its tree
// would be too large and how slow its media may be. It is no check of syntax.
#pragma once

#include <stddef.h>

#include "server/problem.h"
#include "server/workers.h"

enum {
    MEDIA_PICTURE = 1,
    MEDIA_VIDEO = 2,
};

// Zero-initialise to start.
struct body {
    char *text; // NUL-terminated, or NULL while empty
    size_t size, capacity;

    size_t string_start; // just past the last opening quote
    bool in_string, escaped;
    int64_t depth, values;
    bool follows_type; // the last key was "type", and its value has not ended
    int key_media;     // of the key whose value is being read. It counts once that holds a string
    int64_t key_depth;
    int media;
    bool has_url;
};

// On failure the body stays as long as it was, and is of no further use.
bool body_append(struct body *body, const char *data, size_t size, struct problem *problem);
// Leaves it empty.
void body_free(struct body *body);
enum lane body_choose_lane(const struct body *body);
