#include "cli/window.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    // Enough to keep the engine full while one long reply holds up the lines behind it.
    JOBS_PER_SEQUENCE = 4,
    // A prompt keeps its pixels, 3 to 6 KB a token, so long prompts narrow the window. A GPU's larger
    // steps widen it again.
    LEAST_PROMPT_TOKENS = 1 << 16,
    STEPS_OF_PROMPT_TOKENS = 32,
};

// A job that has been read and not yet written. With neither `request` nor `kept`, it has failed.
struct slot {
    struct job job;
    char stamp[65];
    qvl_request *request;
    char *kept; // the earlier run's line
};

struct window {
    qvl_engine *engine;
    struct jobs *jobs;
    struct results *results;
    struct tally *tally;

    struct slot *slots; // a ring
    size_t capacity, first, count;
    int64_t prompt_tokens, max_prompt_tokens;
    double fraction_written;
    int wake_pipe[2];
};

static void wake(void *user) {
    const struct window *window = user;
    ssize_t written = write(window->wake_pipe[1], "", 1);
    (void)written; // a full pipe wakes the loop just as well
}

static void drop_first(struct window *window) {
    struct slot *slot = &window->slots[window->first];
    if (slot->request)
        window->prompt_tokens -= qvl_request_prompt_tokens(slot->request);
    qvl_request_close(slot->request);
    job_free(&slot->job);
    free(slot->kept);
    window->first = (window->first + 1) % window->capacity;
    window->count--;
}

// ---- In

static bool admit(struct window *window, struct job job) {
    struct slot *slot = &window->slots[(window->first + window->count++) % window->capacity];
    *slot = (struct slot){.job = job};
    if (results_are_resumable(window->results)) {
        qvl_error err;
        if (job.request && !qvl_fingerprint_request(window->engine, job.request, slot->stamp, &err))
            return console_fail_with(&err);
        if (!results_recall(window->results, slot->stamp, &slot->kept))
            return false;
    }
    if (job.request && !slot->kept)
        slot->request = job.submit(window->engine, job.request, &slot->job.error);
    free(slot->job.request);
    slot->job.request = NULL;
    if (slot->request) {
        window->prompt_tokens += qvl_request_prompt_tokens(slot->request);
        qvl_request_watch(slot->request, wake, window);
    }
    return true;
}

static enum next admit_next(struct window *window) {
    struct job job;
    enum next next = jobs_next(window->jobs, window->engine, &job);
    if ((next == NEXT_READY && !admit(window, job)) ||
        (next == NEXT_END && !results_end_input(window->results)))
        return NEXT_FAILED;
    return next;
}

// ---- Out

static bool count_reply(struct tally *tally, const char *text, bool kept) {
    json_t *reply = json_loads(text, JSON_ALLOW_NUL, NULL), *choices = json_object_get(reply, "choices");
    if (!reply)
        return console_fail_memory();
    json_int_t prompt = 0, completion = 0;
    json_unpack(reply, "{s{sI sI}}", "usage", "prompt_tokens", &prompt, "completion_tokens", &completion);
    bool truncated = false;
    for (size_t i = 0; i < json_array_size(choices); i++) {
        const char *finish = json_string_value(json_object_get(json_array_get(choices, i), "finish_reason"));
        truncated = truncated || (finish && strcmp(finish, "length") == 0);
    }
    json_decref(reply);
    tally->replies++;
    tally->kept += kept;
    tally->truncated += truncated && completion > 0; // a request that only scores is not cut short
    tally->prompt_tokens += kept ? 0 : prompt;
    tally->completion_tokens += kept ? 0 : completion;
    return true;
}

// Joins the job's labels and `object` as text, which leaves the library's digits as they are.
static bool write_labelled(struct window *window, const struct slot *slot, const char *object) {
    if (json_object_size(slot->job.labels) == 0)
        return results_write(window->results, slot->stamp, "", object);
    char *head = json_dumps(slot->job.labels, JSON_COMPACT);
    if (!head)
        return console_fail_memory();
    head[strlen(head) - 1] = ',';
    bool ok = results_write(window->results, slot->stamp, head, object + 1);
    free(head);
    return ok;
}

static bool write_failure(struct window *window, const struct slot *slot) {
    const struct job *job = &slot->job;
    const char *file = json_string_value(json_object_get(job->labels, "file"));
    char message[PATH_MAX + sizeof job->error.message + 32];
    if (job->line > 0)
        snprintf(message, sizeof message, "%s: line %lld: %s", window->jobs->records.name,
                 (long long)job->line, job->error.message);
    else if (file && !strstr(job->error.message, file))
        snprintf(message, sizeof message, "%s: %s", file, job->error.message);
    else
        snprintf(message, sizeof message, "%s", job->error.message);
    console_fail("%s", message);
    window->tally->failures++;

    json_t *failure = json_pack("{s{so ss}}", "error", "message", message_label(message), "code",
                                qvl_status_name(job->error.status));
    char *text = json_dumps(failure, JSON_COMPACT);
    bool ok = text ? write_labelled(window, slot, text) : console_fail_memory();
    free(text);
    json_decref(failure);
    return ok;
}

// `within` is how far the first job has come.
static void show_progress(const struct window *window, double within) {
    double end = window->slots[window->first].job.fraction, start = window->fraction_written;
    char detail[48];
    snprintf(detail, sizeof detail, " (%lld written)", (long long)window->results->written);
    if (end > 0)
        console_progress("Answering", start + (end - start) * within, detail);
}

// The first job's last event, or QVL_EVENT_NONE while it runs.
static qvl_event poll_first(struct window *window, const char **reply) {
    struct slot *slot = &window->slots[window->first];
    *reply = slot->kept;
    if (!slot->request)
        return slot->kept ? QVL_EVENT_REPLY : QVL_EVENT_ERROR;
    qvl_event event;
    while ((event = qvl_request_next(slot->request, 0, reply, &slot->job.error)) == QVL_EVENT_PROGRESS) {
        json_t *progress = json_loads(*reply, 0, NULL);
        show_progress(window, json_number_value(json_object_get(progress, "fraction")));
        json_decref(progress);
    }
    return event;
}

static bool write_finished(struct window *window) {
    const char *reply;
    for (qvl_event event; window->count > 0 && (event = poll_first(window, &reply)) != QVL_EVENT_NONE;) {
        const struct slot *slot = &window->slots[window->first];
        bool ok = event == QVL_EVENT_ERROR ? write_failure(window, slot)
                  : slot->kept             ? results_write(window->results, slot->stamp, "", reply)
                                           : write_labelled(window, slot, reply);
        if (!ok || (event == QVL_EVENT_REPLY && !count_reply(window->tally, reply, slot->kept != NULL)))
            return false;
        if (slot->request)
            show_progress(window, 1);
        window->fraction_written = slot->job.fraction;
        drop_first(window);
    }
    return true;
}

// ---- The loop

static bool sleep_until_woken(const struct window *window, bool wants_input) {
    struct pollfd sources[] = {
        {.fd = window->wake_pipe[0], .events = POLLIN},
        {.fd = wants_input ? window->jobs->records.fd : -1, .events = POLLIN},
    };
    qvl_error err;
    if (window->count == 0 && !qvl_check_health(window->engine, &err)) // rather than wait for more to refuse
        return console_fail_with(&err);
    if (poll(sources, COUNT_OF(sources), CONSOLE_HEALTH_MS) < 0 && errno != EINTR)
        return console_fail_errno("cannot wait for replies");
    char bytes[256];
    while (read(window->wake_pipe[0], bytes, sizeof bytes) > 0)
        continue;
    return true;
}

static bool pump(struct window *window) {
    enum next input = NEXT_READY;
    for (;;) {
        if (!write_finished(window))
            return false;
        if (input == NEXT_END && window->count == 0)
            return true;
        bool wants_input = input != NEXT_END && window->count < window->capacity &&
                           window->prompt_tokens < window->max_prompt_tokens;
        if (wants_input) {
            input = admit_next(window);
            if (input == NEXT_FAILED)
                return false;
            if (input != NEXT_WAIT)
                continue;
        }
        if (!sleep_until_woken(window, wants_input))
            return false;
    }
}

// Leaves the capacity 0 on failure.
static void choose_size(struct window *window) {
    char *text = qvl_describe(window->engine, NULL);
    json_t *description = text ? json_loads(text, 0, NULL) : NULL;
    json_int_t sequences = 0, step_tokens = 0, replicas = 0;
    json_unpack(description, "{s{sI sI sI}}", "plan", "max_num_seqs", &sequences, "max_num_batched_tokens",
                &step_tokens, "data_parallel_size", &replicas);
    json_decref(description);
    qvl_free(text);
    window->capacity = (size_t)(replicas * sequences) * JOBS_PER_SEQUENCE;
    int64_t tokens = step_tokens * STEPS_OF_PROMPT_TOKENS;
    window->max_prompt_tokens = replicas * (tokens > LEAST_PROMPT_TOKENS ? tokens : LEAST_PROMPT_TOKENS);
}

bool window_run(qvl_engine *engine, struct jobs *jobs, struct results *results, struct tally *tally) {
    struct window window = {.engine = engine, .jobs = jobs, .results = results, .tally = tally};
    choose_size(&window);
    if (pipe2(window.wake_pipe, O_NONBLOCK | O_CLOEXEC) != 0)
        return console_fail_errno("cannot make a pipe");
    window.slots = window.capacity > 0 ? calloc(window.capacity, sizeof *window.slots) : NULL;
    bool ok = window.slots ? pump(&window) : console_fail_memory();
    while (window.count > 0)
        drop_first(&window);
    console_end_progress();
    free(window.slots);
    close(window.wake_pipe[0]);
    close(window.wake_pipe[1]);
    return ok;
}
