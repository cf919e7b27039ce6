// The output of `qvl batch`. Functions that fail have printed why.
//
// A resumed run must replace failures in the middle of the output, so it writes OUTPUT.resume.new, copying
// the replies that it keeps, and renames that over OUTPUT once it has caught up. If it is killed before
// then, the next run completes OUTPUT.resume.new from OUTPUT. At no moment is a reply in neither file.
#pragma once

#include "cli/state.h"

struct results {
    const char *name; // for messages
    FILE *out;
    int64_t written;

    // Only when the output is a regular file.
    struct state state;
    char input[17];
    char path[PATH_MAX], partial_path[PATH_MAX];

    // Only while resuming.
    FILE *earlier;    // NULL once all of it has been read
    int64_t recalled; // its lines so far
    bool is_partial;  // `out` is OUTPUT.resume.new
};

// Whether writing to `path` would lose what it holds.
bool results_exist(const char *path);
// `path` is NULL for stdout; `input` comes from jobs_identify. Close even on failure.
bool results_open(struct results *results, const char *path, const char *input);
// Call once the model is open, before the first line.
bool results_begin(struct results *results, const char *fingerprint);
bool results_close(struct results *results);

static inline bool results_are_resumable(const struct results *results) {
    return results->state.file != NULL;
}

// For each job in turn. Sets `*reply` to the earlier run's line if that is to be kept, from malloc and
// without its newline, and otherwise to NULL. Refuses a reply to anything but `stamp`.
bool results_recall(struct results *results, const char *stamp, char **reply);
// Call when there are no more jobs: refuses an earlier run that had more.
bool results_end_input(struct results *results);
// Writes and flushes the next line: `head`, then `tail`, then a newline.
bool results_write(struct results *results, const char *stamp, const char *head, const char *tail);
