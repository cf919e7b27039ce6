// Reduces a request's messages, in any of their spellings, to the one that chat templates read.
#pragma once

#include "prompt/items.h"

// `images` or `videos` beside the messages or the token ids.
struct side_media {
    const char *key;     // as the request spells it
    const json_t *value; // an array of entries, or the one entry
    bool is_list;
    size_t count;
};

bool side_media_read(struct side_media *side, const json_t *request, enum media_kind kind, struct error *err);
bool side_media_load(const struct side_media *side, size_t index, struct items *items, enum media_kind kind,
                     struct error *err);

// Returns new messages, one for each of the request's, and loads their media into `items`. Each has
// a known role and a content: a string, or an array of {"type": "text", "text": ...},
// {"type": "image"} and {"type": "video"}, with a part for each item.
json_t *messages_read(const json_t *request, struct items *items, struct error *err);
