// What every run of ffmpeg or ffprobe shares.
#pragma once

#include "media/process.h"

// `program` reads the source as one of `demuxers` (names apart by commas) and can open nothing
// else. `before` and `after` are the options around its input, and end with NULL.
bool ffmpeg_start(struct process *process, const char *program, const struct source *source,
                  const char *demuxers, const char *const *before, const char *const *after,
                  int timeout_seconds, struct error *err);
// As process_finish, but fails on anything that the program logged: it conceals damage and carries
// on. `noun` is "image" or "video".
bool ffmpeg_finish(struct process *process, bool ok, const char *noun, struct error *err);

// The end of a filter chain, and the options after it, for pictures that process_read_image takes.
#define FFMPEG_TO_RGB "format=rgb24|rgba"
#define FFMPEG_PICTURE_OUTPUT                                                                                \
    "-an", "-sn", "-dn", "-vsync", "passthrough", "-c:v", "pam", "-f", "image2pipe", "-"
