// A decoded picture. Every one that leaves this layer is upright, with transparency over white.
#pragma once

#include <stddef.h>

#include "base/error.h"

enum {
    IMAGE_MAX_PIXELS = 1 << 28, // above a 200-megapixel phone photo
    IMAGE_MAX_SIDE = 1 << 18,
};

struct image {
    int height, width;
    uint8_t *rgb; // [height][width][3], from malloc
};

static inline size_t image_bytes(const struct image *image) {
    return (size_t)image->height * (size_t)image->width * 3;
}

// Refuses a size that is empty or past the limits.
bool image_check_size(int64_t height, int64_t width, struct error *err);
// Checks the size and allocates room for `channels` bytes a pixel, which the caller fills.
bool image_create(struct image *image, int64_t height, int64_t width, int channels, struct error *err);
// Zeroes the struct; accepts a zeroed one.
void image_free(struct image *image);

// For decoders: turn an image that was created with four channels into RGB, as Pillow rounds it.
void image_flatten_rgba(struct image *image);
void image_flatten_cmyk(struct image *image, bool inverted);
// Makes upright a picture that is stored with this EXIF orientation. Values outside 2 to 8 do nothing.
bool image_orient(struct image *image, int orientation, struct error *err);
