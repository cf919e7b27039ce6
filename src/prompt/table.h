// A prompt is a table with a row for each token. Chunks and cache hits are slices of it, and
// nothing after admission looks for media by scanning ids.
#pragma once

#include "base/hash.h"
#include "model/pixels.h"

struct prompt_row {
    int32_t token;
    int32_t position[3]; // time, height, width; all equal for text
    int32_t media;       // index into prompt.media, or -1 for the token's own embedding
    int32_t media_row;   // which of that item's tower outputs stands here; 0 for text
};

struct prompt_media {
    struct pixels pixels;
    struct digest digest; // of the pixels and their shape
    bool is_borrowed;     // another prompt owns the pixels, and must outlast this one
};

struct prompt {
    struct prompt_row *rows;
    int64_t row_count;
    struct prompt_media *media; // in order of first use; each one's rows appear in order
    int media_count;
    int32_t next_position; // of the first generated token, on all three axes
};

// Frees the rows, the media and its own pixels, all from malloc, and zeroes the struct.
void prompt_free(struct prompt *prompt);
