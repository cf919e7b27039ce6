// Another program that reads one source: ffmpeg, ffprobe or Poppler's tools. There is no shell, and
// the program never sees a file name: the source is its standard input, which it can seek.
#pragma once

#include <sys/types.h>

#include "media/image.h"
#include "media/source.h"

#define PROCESS_INPUT "/dev/stdin"

struct process {
    const char *program;
    pid_t pid;
    int output_fd, log_fd; // -1 once they have ended
    double seconds_left;   // spent only while we wait for it
    int timeout_seconds;
    bool exited_well; // set by process_finish
    char log[4096];   // the start of its standard error
    // May be set right after process_start. The log then keeps only these lines, once each, so that
    // a flood of harmless ones cannot hide them.
    bool (*line_matters)(const char *line);
};

// `argv` ends with NULL, and its first string outlives the process. `package` is what to install
// when the program is missing. After success, call process_finish.
bool process_start(struct process *process, const char *const *argv, const char *package,
                   const struct source *source, int timeout_seconds, struct error *err);
// Reads `size` bytes of its output; `*count` is smaller only at the end. Fails when time runs out.
bool process_read(struct process *process, void *out, size_t size, size_t *count, struct error *err);
// Appends the rest of its output to `out`.
bool process_read_all(struct process *process, size_t max_bytes, struct buffer *out, struct error *err);
// Reads one binary PPM or PAM picture, with alpha over white. `image->rgb` is NULL if the output ends
// first. The caller frees the image even on failure.
bool process_read_image(struct process *process, struct image *image, struct error *err);
// With `ok`, waits for the program's end, dropping any further output; without, kills it. Reaps it
// either way. Returns whether all went well on our side: the caller judges `exited_well` and `log`.
bool process_finish(struct process *process, bool ok, struct error *err);
