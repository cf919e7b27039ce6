// Content parts that many prompts of one request hold, such as a reranking's query. Each is loaded once, and
// later prompts borrow the first one's pixels.
#pragma once

#include "prompt/items.h"

// Set `parts` and `field`, and zero the rest, to start.
struct repeats {
    const json_t *parts; // an array; a prompt's part is one of them only if it is the very same value
    const char *field;   // what errors and descriptions call them
    struct buffer loaded;
};

// load_media, but for a part that has been loaded before. `repeats` may be NULL.
bool repeats_load(struct repeats *repeats, struct items *items, enum media_kind kind, const json_t *part,
                  const char *field, struct error *err);
void repeats_free(struct repeats *repeats);
