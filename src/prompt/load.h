// Reads the media that a request names into items.
#pragma once

#include "media/source.h"
#include "prompt/items.h"

// `value` is a content part or an entry of `images` or `videos`. It adds one item, or one for each
// page of a document. Errors name `field`.
bool load_media(struct items *items, enum media_kind kind, const json_t *value, const char *field,
                struct error *err);

// Whether this is a member of content parts that clients send and that cannot change the answer.
bool part_ignores_member(const char *key);

// One picture or video as a request spells it.
struct media_request {
    const char *field;
    const json_t *source; // a reference, or an array of frames
    bool is_base64;       // the reference may lack its "data:" head
    struct media_options options;
};

// Reads a reference, or an object that holds one and options, which it leaves to be inherited.
bool media_request_read(struct media_request *request, enum media_kind kind, const json_t *value,
                        struct error *err);
bool media_request_open(const struct media_request *request, const struct source_policy *policy,
                        struct source *source, struct error *err);

bool load_pictures(struct items *items, const struct media_request *request, struct error *err);
bool load_video(struct items *items, const struct media_request *request, struct error *err);
