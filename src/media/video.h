// Video, and animated GIF and PNG, through ffprobe and ffmpeg. Errors name the source.
#pragma once

#include "media/image.h"
#include "media/source.h"

enum {
    VIDEO_MAX_FRAMES = 2000000,     // in the file: nine hours at 60 a second
    VIDEO_MAX_CHOSEN_FRAMES = 4096, // in one call of video_decode
};

struct video {
    const struct source *source;
    int height, width; // as a player shows it: upright, with square pixels
    int frame_count;   // at least 1
    double *times;     // [frame_count] seconds since the first frame, ascending
    double duration;   // seconds until the last frame ends; above 0
    double fps;        // the mean rate, frame_count / duration

    // For video_decode.
    int orientation;     // of the stored frames, as EXIF numbers it
    const char *decoder; // NULL for ffmpeg's own choice
};

// Reads the size and every frame's time. `source` must outlive the video. Close only after success.
bool video_open(struct video *video, const struct source *source, struct error *err);
void video_close(struct video *video);

// Takes the frame for `indices[slot]`, which lives only during the call. Returning false, with `err`
// filled, stops the decoding.
typedef bool video_sink(void *user, int slot, const struct image *frame, struct error *err);

// `indices` ascend, and may repeat. Damage can come to light after frames were handed over, so they
// count only once this has returned true.
bool video_decode(const struct video *video, const int *indices, int count, video_sink *sink, void *user,
                  struct error *err);
