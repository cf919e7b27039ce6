#include "cli/results.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/console.h"

bool results_exist(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) && info.st_size > 0;
}

// The length of the next line with its newline; 0 at the end, and for a last line that is torn.
static size_t read_whole_line(FILE *file, char **line, size_t *capacity) {
    ssize_t length = getline(line, capacity, file);
    return length > 0 && (*line)[length - 1] == '\n' ? (size_t)length : 0;
}

static bool promote_partial(const struct results *results, FILE *partial) {
    return (fflush(partial) == 0 && !ferror(partial) && fsync(fileno(partial)) == 0 &&
            rename(results->partial_path, results->path) == 0) ||
           console_fail_errno("cannot write %s", results->name);
}

// Gives `partial` the lines of `earlier` that it had not reached.
static bool complete_partial(FILE *partial, FILE *earlier) {
    char *line = NULL;
    size_t capacity = 0, length;
    int64_t lines = 0;
    off_t size = 0;
    for (; (length = read_whole_line(partial, &line, &capacity)) > 0; lines++)
        size += (off_t)length;
    bool ok = feof(partial) && ftruncate(fileno(partial), size) == 0 && fseeko(partial, size, SEEK_SET) == 0;
    while (ok && (length = read_whole_line(earlier, &line, &capacity)) > 0)
        if (lines-- <= 0)
            ok = fwrite(line, 1, length, partial) == length;
    free(line);
    return ok && feof(earlier);
}

static bool recover_partial(const struct results *results) {
    FILE *partial = fopen(results->partial_path, "r+e");
    if (!partial)
        return errno == ENOENT || console_fail_errno("%s", results->partial_path);
    FILE *earlier = fopen(results->path, "re");
    bool ok = (earlier && complete_partial(partial, earlier)) ||
              console_fail_errno("cannot complete %s", results->partial_path);
    ok = ok && promote_partial(results, partial);
    if (earlier)
        fclose(earlier);
    fclose(partial);
    return ok;
}

static bool start_partial(struct results *results) {
    struct stat info;
    results->earlier = fopen(results->path, "re");
    if (!results->earlier || fstat(fileno(results->earlier), &info) != 0)
        return console_fail_errno("%s", results->name);
    fclose(results->out);
    results->out = fopen(results->partial_path, "we");
    if (!results->out)
        return console_fail_errno("%s", results->partial_path);
    results->is_partial = true;
    (void)fchmod(fileno(results->out), info.st_mode); // not every file system keeps modes
    return true;
}

bool results_open(struct results *results, const char *path, const char *input) {
    *results = (struct results){.name = "standard output", .out = stdout};
    if (!path)
        return true;
    results->name = path;
    results->out = fopen(path, "ae");
    struct stat info;
    if (!results->out || fstat(fileno(results->out), &info) != 0)
        return console_fail_errno("cannot write %s", path);
    if (!S_ISREG(info.st_mode))
        return true;

    snprintf(results->input, sizeof results->input, "%s", input);
    if (!realpath(path, results->path))
        return console_fail_errno("%s", path);
    if (snprintf(results->partial_path, PATH_MAX, "%s.resume.new", results->path) >= PATH_MAX)
        return console_fail("%s: the name is too long", path);
    return state_open(&results->state, path, info.st_size > 0, input);
}

bool results_begin(struct results *results, const char *fingerprint) {
    if (!results_are_resumable(results))
        return true;
    // One that was left beside a removed output answers some other run.
    if (!results->state.header && unlink(results->partial_path) != 0 && errno != ENOENT)
        return console_fail_errno("%s", results->partial_path);
    if (!state_begin(&results->state, results->input, fingerprint))
        return false;
    return !results->state.header || (recover_partial(results) && start_partial(results));
}

// Leaves the output as this run found it.
static bool refuse(struct results *results, const char *reason) {
    unlink(results->partial_path);
    return state_refuse(&results->state, reason);
}

static bool promote_if_caught_up(struct results *results) {
    if (!results->is_partial || results->earlier || results->written < results->recalled)
        return true;
    results->is_partial = false;
    return promote_partial(results, results->out);
}

// Sets `*line` to the earlier run's next line, or to NULL.
static bool read_earlier(struct results *results, char **line) {
    *line = NULL;
    if (!results->earlier)
        return true;
    size_t capacity = 0, length = read_whole_line(results->earlier, line, &capacity);
    if (length > 0) {
        (*line)[length - 1] = '\0';
        results->recalled++;
        return true;
    }
    bool ok = feof(results->earlier) || console_fail_errno("%s", results->name);
    free(*line);
    *line = NULL;
    fclose(results->earlier);
    results->earlier = NULL;
    return ok && promote_if_caught_up(results);
}

static bool is_reply(const char *line) {
    json_t *value = json_loads(line, JSON_ALLOW_NUL, NULL);
    bool answered = json_is_object(json_object_get(value, "usage"));
    json_decref(value);
    return answered;
}

bool results_recall(struct results *results, const char *stamp, char **reply) {
    if (!read_earlier(results, reply))
        return false;
    bool answered = *reply && is_reply(*reply);
    if (answered && state_has_stamp(&results->state, results->recalled - 1, stamp))
        return true; // NOLINT(clang-analyzer-unix.Malloc): the caller frees *reply
    free(*reply);
    *reply = NULL;
    if (!answered)
        return true;
    char reason[128];
    snprintf(reason, sizeof reason,
             "the request that its line %lld answers, or a file that it names, has changed",
             (long long)results->recalled);
    return refuse(results, reason);
}

bool results_end_input(struct results *results) {
    char *line;
    bool ok = read_earlier(results, &line);
    bool has_more = line != NULL;
    free(line);
    return has_more ? refuse(results, "the input has changed: it has fewer requests than before") : ok;
}

bool results_write(struct results *results, const char *stamp, const char *head, const char *tail) {
    if (results_are_resumable(results) && !state_write_stamp(&results->state, results->written, stamp))
        return false;
    if (results->out == stdout && isatty(STDOUT_FILENO))
        console_wipe();
    if (fprintf(results->out, "%s%s\n", head, tail) < 0 || fflush(results->out) != 0)
        return console_fail_errno("cannot write %s", results->name);
    results->written++;
    return promote_if_caught_up(results);
}

bool results_close(struct results *results) {
    bool ok = true;
    if (results->out && results->out != stdout) {
        bool reported = ferror(results->out);
        ok = fclose(results->out) == 0 || reported || console_fail_errno("cannot write %s", results->name);
    }
    if (results->earlier)
        fclose(results->earlier);
    state_close(&results->state);
    return ok;
}
