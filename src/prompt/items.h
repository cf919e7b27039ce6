// A request's pictures and videos, decoded and resized, from loading until they enter the table.
#pragma once

#include "media/resize.h"
#include "prompt/options.h"

enum media_kind {
    MEDIA_IMAGE,
    MEDIA_VIDEO,
    MEDIA_KINDS,
};

enum {
    FIELD_BYTES = 96 // of a field's name, such as "messages[1].content[0]"
};

static inline const char *media_kind_name(enum media_kind kind) {
    return kind == MEDIA_IMAGE ? "image" : "video";
}

struct item {
    struct prompt_media media;
    struct token_grid grid;
    json_t *description; // its entry in the reply's `media`

    // An item's rows lie in spans, which are runs of pads: one for each temporal patch of a video
    // that has timestamps between them, and otherwise one in all.
    int spans;
    int64_t span_tokens;

    double *times;            // [frames] seconds; NULL for a picture
    double seconds_per_patch; // between a video's temporal patches
};

// Set `context`, `tally` and `options`, and zero the rest, to start.
struct items {
    const struct prompt_context *context;
    struct media_tally *tally;
    struct media_options options;     // the request's
    struct buffer lists[MEDIA_KINDS]; // of struct item, in the request's order
    int64_t tokens;                   // of all the items
};

static inline int items_count(const struct items *items, enum media_kind kind) {
    return (int)(items->lists[kind].size / sizeof(struct item));
}

static inline struct item *items_at(const struct items *items, enum media_kind kind, int index) {
    return (struct item *)items->lists[kind].data + index;
}

// What a loader knows of an item before it fills the pixels.
struct item_plan {
    enum media_kind kind;
    const char *field, *source; // names
    struct extent original, resized;
    int frames;
    const char *advice; // how to make it take fewer tokens
};

// Counts an item against the limits of the prompt and the request, as items_add does.
bool items_charge(struct items *items, const struct item_plan *plan, struct error *err);
// Appends an item with room for its pixels and times, unless it would take the prompt past its
// limit. The pointer lasts until the next call.
struct item *items_add(struct items *items, const struct item_plan *plan, struct error *err);
void item_free(struct item *item);
void items_free(struct items *items);

bool item_set_frame(struct item *item, int frame, const struct image *image, struct error *err);
// Adds a member to the description, taking over `value`.
bool item_describe(struct item *item, const char *key, json_t *value, struct error *err);
// Computes the digest, once every frame is set.
bool item_finish(struct item *item, struct error *err);

// The id that stands for a row of this kind, or -1 in a text-only model.
int32_t items_pad(const struct items *items, enum media_kind kind);
// The kind whose pad this is, or MEDIA_KINDS.
enum media_kind items_kind_of_pad(const struct items *items, int32_t id);
// Whether videos are written as timestamps and spans.
bool items_have_timestamps(const struct items *items);
// Appends what stands for such a video, with one pad for each span.
void items_write_timestamps(const struct items *items, const struct item *video, struct buffer *text);
// Appends the spelling of a token.
void write_token(const struct tokenizer *tokenizer, int32_t id, struct buffer *text);
