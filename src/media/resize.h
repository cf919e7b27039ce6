// The size that a picture should get, and the one resampling that takes it there.
#pragma once

#include "media/image.h"

struct extent {
    int height, width;
};

struct resize_limits {
    int factor;                     // both sides become multiples of it
    int64_t min_pixels, max_pixels; // areas
};

// transformers' `smart_resize` for images, which Qwen2-VL and Qwen2.5-VL also apply to each frame
// of a video. Fails on an aspect ratio above 200; errors do not name the source.
bool resize_fit_image(struct extent *out, struct extent in, const struct resize_limits *limits,
                      struct error *err);
// The same for Qwen3-VL video, where the limits cover frames * height * width, with `frames`
// rounded up to a multiple of `temporal_patch`.
bool resize_fit_video(struct extent *out, struct extent in, int frames, int temporal_patch,
                      const struct resize_limits *limits, struct error *err);

// Antialiased bicubic, to Pillow's exact pixels. `out` is [size.height][size.width][3].
bool resize_bicubic(uint8_t *out, struct extent size, const struct image *image, struct error *err);
