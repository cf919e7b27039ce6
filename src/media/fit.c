// The arithmetic is transformers', operation for operation: another order rounds some sizes otherwise.
#include <math.h>

#include "media/resize.h"

enum {
    MAX_ASPECT_RATIO = 200,
};

static bool fit(struct extent *out, double height, double width, double frames,
                const struct resize_limits *limits, struct error *err) {
    double ratio = fmax(height, width) / fmin(height, width);
    if (ratio > MAX_ASPECT_RATIO)
        return fail(err, ERROR_INVALID, "one side is %.1f times the other; the model takes at most %d", ratio,
                    MAX_ASPECT_RATIO);
    double factor = limits->factor, min_pixels = (double)limits->min_pixels;
    double max_pixels = (double)limits->max_pixels;
    double rows = rint(height / factor), columns = rint(width / factor); // ties to even
    double area = frames * rows * columns * factor * factor;
    if (area > max_pixels) {
        double shrink = sqrt(frames * height * width / max_pixels);
        rows = fmax(1, floor(height / shrink / factor));
        columns = fmax(1, floor(width / shrink / factor));
    } else if (area < min_pixels) {
        double grow = sqrt(min_pixels / (frames * height * width));
        rows = ceil(height * grow / factor);
        columns = ceil(width * grow / factor);
    }
    // With a minimum of 0, a side below half the factor would round to nothing.
    int64_t new_height = (int64_t)fmax(1, rows) * limits->factor;
    int64_t new_width = (int64_t)fmax(1, columns) * limits->factor;
    if (!image_check_size(new_height, new_width, err))
        return fail_within(err, "after resizing");
    *out = (struct extent){(int)new_height, (int)new_width};
    return true;
}

bool resize_fit_image(struct extent *out, struct extent in, const struct resize_limits *limits,
                      struct error *err) {
    return fit(out, in.height, in.width, 1, limits, err);
}

bool resize_fit_video(struct extent *out, struct extent in, int frames, int temporal_patch,
                      const struct resize_limits *limits, struct error *err) {
    double scale = fmax(1, (double)limits->factor / MIN(in.height, in.width));
    return fit(out, trunc(in.height * scale), trunc(in.width * scale),
               (double)round_up(frames, temporal_patch), limits, err);
}
