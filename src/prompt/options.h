// The options that say how a picture or a video is sized and sampled. A content part's override
// mm_processor_kwargs, which override the caller's defaults, which override the checkpoint's.
#pragma once

#include "prompt/prompt.h"

struct pixel_range {
    int64_t min, max; // areas; 0 for unset
};

// Zero or NULL is unset.
struct media_options {
    struct pixel_range pixels; // min_pixels and max_pixels: of one picture or frame
    struct pixel_range size;   // transformers' `size`: in place of the checkpoint's range, whatever it counts
    int64_t total_pixels;      // of a clip, counting each temporal patch once
    int64_t max_frames, num_frames;
    int64_t dpi;
    double fps;
    const json_t *pages; // a page number or a selection; borrowed
};

// Reads one member of mm_processor_kwargs or of a content part. An unknown key is an error.
bool options_read(struct media_options *options, const char *key, const json_t *value, struct error *err);
// Checks that `options`, which one object gave, agree, and fills their gaps from `outer`.
bool options_inherit(struct media_options *options, const struct media_options *outer, struct error *err);

// `outer` with the bounds that `inner` sets. A bound of `outer` that contradicts them gives way.
struct pixel_range pixel_range_override(struct pixel_range outer, struct pixel_range inner);
