#include "cli/state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "cli/console.h"

enum {
    FORMAT = 1,
    STAMP_DIGITS = 16,
    STAMP_BYTES = STAMP_DIGITS + 1,
};

bool state_refuse(const struct state *state, const char *reason) {
    return console_fail("cannot resume %s: %s. To start again, remove it or choose another output",
                        state->output, reason);
}

static bool read_header(struct state *state, const char *input) {
    char *line = NULL;
    size_t capacity = 0;
    state->stamps_offset = getline(&line, &capacity, state->file);
    state->header = state->stamps_offset > 0 ? json_loads(line, 0, NULL) : NULL;
    free(line);
    const json_t *format = json_object_get(state->header, "format");
    const char *earlier = json_string_value(json_object_get(state->header, "input"));
    if (format && json_integer_value(format) != FORMAT)
        return state_refuse(state, "another version of qvl wrote its .resume file");
    if (!format || !earlier)
        return state_refuse(state, "its .resume file is damaged");
    // A pipe has no identity, so there the stamps alone decide.
    return !*input || !*earlier || strcmp(input, earlier) == 0 ||
           state_refuse(state, "the input has changed");
}

bool state_open(struct state *state, const char *output, bool resuming, const char *input) {
    *state = (struct state){.output = output};
    if (snprintf(state->path, sizeof state->path, "%s.resume", output) >= (int)sizeof state->path)
        return console_fail("%s: the name is too long", output);
    int fd = open(state->path, O_RDWR | O_CLOEXEC | (resuming ? 0 : O_CREAT), 0666);
    if (fd < 0 && resuming && errno == ENOENT)
        return state_refuse(state, "it has no .resume file to say what its lines answer");
    if (fd < 0)
        return console_fail_errno("%s", state->path);
    state->file = fdopen(fd, "r");
    if (!state->file) {
        close(fd);
        return console_fail_memory();
    }
    // Some network file systems have no locks; only one that is held counts.
    if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return console_fail("another qvl batch is writing %s", output);
    return !resuming || read_header(state, input);
}

void state_close(struct state *state) {
    if (state->file)
        fclose(state->file);
    json_decref(state->header);
}

// The first member of `a` that `b` does not share, or NULL.
static const char *first_difference(json_t *a, const json_t *b) {
    const char *key;
    json_t *value;
    json_object_foreach(a, key, value) {
        if (!json_equal(value, json_object_get(b, key)))
            return key;
    }
    return NULL;
}

static bool check_engine(const struct state *state, json_t *engine) {
    json_t *earlier = json_object_get(state->header, "engine");
    const char *key = first_difference(engine, earlier);
    if (!key)
        key = first_difference(earlier, engine);
    if (!key)
        return true;
    if (strcmp(key, "weights") == 0)
        return state_refuse(state, "the model's weights or files have changed");
    char *value = json_dumps(json_object_get(earlier, key), JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
    char reason[256];
    snprintf(reason, sizeof reason, "the option %s has changed (it was %s)", key, value ? value : "not set");
    free(value);
    return state_refuse(state, reason);
}

static bool write_header(struct state *state, const char *input, const char *fingerprint) {
    int fd = fileno(state->file);
    if (ftruncate(fd, 0) == 0)
        state->stamps_offset =
            dprintf(fd, "{\"format\":%d,\"input\":\"%s\",\"engine\":%s}\n", FORMAT, input, fingerprint);
    return state->stamps_offset > 0 || console_fail_errno("cannot write %s", state->path);
}

bool state_begin(struct state *state, const char *input, const char *fingerprint) {
    if (!state->header)
        return write_header(state, input, fingerprint);
    json_t *engine = json_loads(fingerprint, 0, NULL);
    bool ok = engine ? check_engine(state, engine) : console_fail_memory();
    json_decref(engine);
    return ok;
}

bool state_write_stamp(const struct state *state, int64_t index, const char *stamp) {
    char line[STAMP_BYTES + 1];
    snprintf(line, sizeof line, "%-*.*s\n", STAMP_DIGITS, STAMP_DIGITS, stamp);
    errno = ENOSPC; // what a short write means
    return pwrite(fileno(state->file), line, STAMP_BYTES, state->stamps_offset + index * STAMP_BYTES) ==
               STAMP_BYTES ||
           console_fail_errno("cannot write %s", state->path);
}

bool state_has_stamp(const struct state *state, int64_t index, const char *stamp) {
    char line[STAMP_BYTES];
    return pread(fileno(state->file), line, STAMP_BYTES, state->stamps_offset + index * STAMP_BYTES) ==
               STAMP_BYTES &&
           strncmp(line, stamp, STAMP_DIGITS) == 0;
}
