// A request between two threads. The engine's adds tokens to the reply; the caller's turns whatever is
// new into an event. No event is ever queued, so a slow reader costs nothing.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "api/export.h"
#include "api/render.h"
#include "base/clock.h"

// One prompt in the engine.
struct job {
    qvl_request *request;
    int input;
    int64_t id; // 0 until it is submitted
    double progress;
    bool has_token, has_ended;
};

struct qvl_request {
    atomic_int references; // the caller's, and one for each job that the engine has
    qvl_engine *instance;
    double arrival_time;

    pthread_mutex_t lock; // guards what follows; once every job has ended, only the reader touches `reply`
    pthread_cond_t changed;
    qvl_wake_callback *wake;
    void *wake_user;
    struct reply reply;
    struct job *jobs; // one for each of the reply's inputs
    int open_jobs;
    double progress;
    struct error failure;

    // The reader's own.
    double sent_progress;
    bool sent_usage;
    char *event_text;
};

static qvl_request *create(qvl_engine *instance) {
    qvl_request *request = calloc(1, sizeof *request);
    if (!request)
        return NULL;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&request->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&request->lock, NULL);
    atomic_init(&request->references, 1);
    request->arrival_time = clock_seconds();
    instance_retain(instance);
    request->instance = instance;
    return request;
}

static void release(qvl_request *request) {
    if (atomic_fetch_sub(&request->references, 1) > 1)
        return;
    reply_free(&request->reply);
    free(request->jobs);
    free(request->event_text);
    pthread_cond_destroy(&request->changed);
    pthread_mutex_destroy(&request->lock);
    instance_release(request->instance);
    free(request);
}

// ---- The engine's side

// Called with the lock held, which is what keeps `wake` from outliving qvl_request_close.
static void announce(qvl_request *request) {
    pthread_cond_signal(&request->changed);
    if (request->wake)
        request->wake(request->wake_user);
}

// The first failure is the request's. Called with the lock held.
static void fail_request(qvl_request *request, const struct error *err) {
    if (request->failure.kind == ERROR_NONE)
        request->failure = *err;
}

// Where the job's choice stands in the reply.
static int index_of(const struct job *job, int choice) {
    return job->input * job->request->reply.params.job.choices + choice;
}

static void on_progress(void *user, double fraction) {
    struct job *job = user;
    qvl_request *request = job->request;
    pthread_mutex_lock(&request->lock);
    request->progress += (fraction - job->progress) / request->reply.inputs.count;
    job->progress = fraction;
    announce(request);
    pthread_mutex_unlock(&request->lock);
}

static void on_prompt_token(void *user, int64_t row, const struct token_score *score) {
    (void)row; // they come in order
    const struct job *job = user;
    qvl_request *request = job->request;
    pthread_mutex_lock(&request->lock);
    if (!scores_append(&request->reply.inputs.items[job->input].scores, score))
        (void)fail_memory(&request->failure);
    pthread_mutex_unlock(&request->lock);
}

// A mask takes a while, and needs no lock: only this thread uses the constraint, or adds tokens.
static const uint32_t *on_allowed_tokens(void *user, int choice) {
    const struct job *job = user;
    qvl_request *request = job->request;
    int index = index_of(job, choice);
    struct error err;
    const uint32_t *mask =
        constraint_mask(request->reply.constraint, index, request->reply.choices[index].tokens.count, &err);
    if (!mask) { // the token that is now drawn will be dropped
        pthread_mutex_lock(&request->lock);
        fail_request(request, &err);
        pthread_mutex_unlock(&request->lock);
    }
    return mask;
}

static void count_token(struct job *job, struct choice *choice) {
    qvl_request *request = job->request;
    struct metrics *metrics = request->instance->metrics;
    double now = clock_seconds();
    if (!job->has_token) {
        metrics->prompt_tokens += request->reply.inputs.items[job->input].prompt.row_count;
        metrics_observe(metrics, LATENCY_FIRST_TOKEN, now - request->arrival_time);
    }
    if (choice->tokens.count > 1)
        metrics_observe(metrics, LATENCY_INTER_TOKEN, now - choice->last_token_time);
    job->has_token = true;
    choice->last_token_time = now;
    metrics->generation_tokens++;
    request->reply.completion_tokens++;
}

// Called with the lock held.
static bool add_token(struct job *job, int index, const struct token_score *score, enum finish_reason finish,
                      struct error *err) {
    struct reply *reply = &job->request->reply;
    struct choice *choice = &reply->choices[index];
    if (!choice_add(choice, &reply->params, score, finish))
        return fail_memory(err);
    count_token(job, choice);
    if (reply->constraint && choice->finish_reason)
        constraint_finish(reply->constraint, index);
    return !reply->constraint || choice->finish_reason ||
           constraint_advance(reply->constraint, index, score->chosen.token, err);
}

static bool on_token(void *user, int choice, const struct token_score *score, enum finish_reason finish) {
    struct job *job = user;
    qvl_request *request = job->request;
    int index = index_of(job, choice);
    pthread_mutex_lock(&request->lock);
    bool goes_on = request->failure.kind == ERROR_NONE &&
                   add_token(job, index, score, finish, &request->failure) &&
                   !request->reply.choices[index].finish_reason;
    if (request->reply.params.stream)
        announce(request);
    pthread_mutex_unlock(&request->lock);
    return goes_on;
}

static enum outcome outcome_of(const struct choice *choice, enum error_kind failure) {
    const char *reason = choice->finish_reason;
    if (!reason)
        return failure == ERROR_CANCELLED ? OUTCOME_ABORT : OUTCOME_ERROR;
    return strcmp(reason, "stop") == 0     ? OUTCOME_STOP
           : strcmp(reason, "length") == 0 ? OUTCOME_LENGTH
                                           : OUTCOME_ABORT;
}

// Without a failure, a choice is unfinished if it was to have no token, or else if a pause has aborted it.
// Returns whether the job ran to its end. Called with the lock held.
static bool end_choices(const struct job *job) {
    qvl_request *request = job->request;
    const struct params *params = &request->reply.params;
    const char *reason = params->job.max_tokens == 0 ? "length" : "abort";
    bool is_aborted = false;
    for (int i = 0; i < params->job.choices; i++) {
        struct choice *choice = &request->reply.choices[index_of(job, i)];
        if (!choice->finish_reason && request->failure.kind == ERROR_NONE &&
            !choice_end(choice, params, reason))
            (void)fail_memory(&request->failure);
        enum outcome outcome = outcome_of(choice, request->failure.kind);
        request->instance->metrics->outcomes[outcome]++;
        is_aborted |= outcome == OUTCOME_ABORT;
    }
    if (is_aborted && !job->has_token) // it may have only some
        scores_free(&request->reply.inputs.items[job->input].scores);
    return !is_aborted && request->failure.kind == ERROR_NONE;
}

static void on_ended(void *user, const struct error *err, int64_t cached_tokens) {
    struct job *job = user;
    qvl_request *request = job->request;
    struct metrics *metrics = request->instance->metrics;
    pthread_mutex_lock(&request->lock);
    if (err)
        fail_request(request, err);
    if (end_choices(job)) {
        metrics_observe(metrics, LATENCY_END_TO_END, clock_seconds() - request->arrival_time);
        if (!job->has_token)
            metrics->prompt_tokens += request->reply.inputs.items[job->input].prompt.row_count;
    }
    metrics->open_prompts--;
    request->reply.cached_tokens += cached_tokens;
    job->has_ended = true;
    request->open_jobs--;
    announce(request);
    pthread_mutex_unlock(&request->lock);
    release(request);
}

// ---- The caller's side

static struct engine_request describe_job(qvl_request *request, int input) {
    struct job *job = &request->jobs[input];
    *job = (struct job){.request = request, .input = input};
    struct engine_request spec = reply_job(&request->reply, input);
    spec.version = &request->reply.version;
    spec.listener = (struct engine_listener){
        .progress = on_progress,
        .prompt_token = on_prompt_token,
        .allowed_tokens = request->reply.constraint ? on_allowed_tokens : NULL,
        .token = on_token,
        .ended = on_ended,
        .user = job,
    };
    return spec;
}

// They go in together, so that no commit comes between them.
static bool start_jobs(qvl_request *request, struct error *err) {
    int count = request->reply.inputs.count;
    request->jobs = calloc((size_t)count, sizeof *request->jobs);
    struct engine_request *specs = request->jobs ? calloc((size_t)count, sizeof *specs) : NULL;
    if (!specs)
        return fail_memory(err);
    for (int i = 0; i < count; i++)
        specs[i] = describe_job(request, i);
    request->open_jobs = count;
    request->references += count;
    request->instance->metrics->open_prompts += count;
    int64_t first = engine_submit(request->instance->engine, specs, count, err);
    free(specs);
    for (int i = 0; first && i < count; i++)
        request->jobs[i].id = first + i;
    if (!first) {
        request->references -= count;
        request->instance->metrics->open_prompts -= count;
    }
    return first != 0;
}

static qvl_request *submit(qvl_engine *engine, enum request_kind kind, const char *text, qvl_error *err) {
    qvl_request *request = create(engine);
    if (!request) {
        export_memory_error(err);
        return NULL;
    }
    struct error cause;
    bool ok = engine_check_ready(engine->engine, &cause) &&
              reply_prepare(&request->reply, engine, kind, text, &cause) && start_jobs(request, &cause);
    engine_release_adapter(request->reply.pick.adapter); // the jobs have holds of their own
    if (ok)
        return request;
    qvl_request_close(request);
    export_error(err, &cause);
    return NULL;
}

qvl_request *qvl_submit(qvl_engine *engine, const char *request, qvl_error *err) {
    return submit(engine, REQUEST_CHAT, request, err);
}

qvl_request *qvl_submit_completion(qvl_engine *engine, const char *request, qvl_error *err) {
    return submit(engine, REQUEST_COMPLETION, request, err);
}

qvl_request *qvl_submit_embedding(qvl_engine *engine, const char *request, qvl_error *err) {
    return submit(engine, REQUEST_EMBEDDING, request, err);
}

qvl_request *qvl_submit_rerank(qvl_engine *engine, const char *request, qvl_error *err) {
    return submit(engine, REQUEST_RERANK, request, err);
}

qvl_request *qvl_submit_classify(qvl_engine *engine, const char *request, qvl_error *err) {
    return submit(engine, REQUEST_CLASSIFY, request, err);
}

bool qvl_request_streams(const qvl_request *request) {
    return request->reply.params.stream;
}

int64_t qvl_request_prompt_tokens(const qvl_request *request) {
    return request->reply.inputs.tokens;
}

// Called with the lock held.
static qvl_event ready_event(const qvl_request *request) {
    const struct params *params = &request->reply.params;
    if (request->progress > request->sent_progress && request->open_jobs > 0)
        return QVL_EVENT_PROGRESS;
    if (params->stream && request->failure.kind != ERROR_MEMORY && render_has_chunk(&request->reply))
        return QVL_EVENT_CHUNK;
    if (request->failure.kind != ERROR_NONE)
        return QVL_EVENT_ERROR;
    if (request->open_jobs > 0)
        return QVL_EVENT_NONE;
    return params->stream && params->stream_usage && !request->sent_usage ? QVL_EVENT_CHUNK : QVL_EVENT_REPLY;
}

// Called with the lock held. Sets `*value` for an event that carries JSON.
static qvl_event take_event(qvl_request *request, json_t **value) {
    qvl_event event = ready_event(request);
    if (event == QVL_EVENT_PROGRESS) {
        request->sent_progress = request->progress;
        *value = json_pack("{sf}", "fraction", MIN(request->progress, 1.0));
    } else if (event == QVL_EVENT_CHUNK && render_has_chunk(&request->reply)) {
        *value = render_next_chunk(&request->reply);
    } else if (event == QVL_EVENT_CHUNK) {
        request->sent_usage = true;
        *value = render_usage_chunk(&request->reply);
    } else if (event == QVL_EVENT_REPLY) {
        *value = render_reply(&request->reply);
    }
    return event;
}

qvl_event qvl_request_peek(qvl_request *request, int64_t *values) {
    pthread_mutex_lock(&request->lock);
    qvl_event event = ready_event(request);
    *values = event == QVL_EVENT_REPLY ? render_count_values(&request->reply) : 0;
    pthread_mutex_unlock(&request->lock);
    return event;
}

static struct timespec deadline_after(int timeout_ms) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t nanoseconds = now.tv_nsec + (int64_t)MAX(timeout_ms, 0) * 1000000;
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

// False once the time has run out.
static bool wait_for_change(qvl_request *request, int timeout_ms, const struct timespec *deadline) {
    if (timeout_ms < 0)
        return pthread_cond_wait(&request->changed, &request->lock) == 0;
    return timeout_ms > 0 && pthread_cond_timedwait(&request->changed, &request->lock, deadline) == 0;
}

qvl_event qvl_request_next(qvl_request *request, int timeout_ms, const char **json, qvl_error *err) {
    free(request->event_text);
    request->event_text = NULL;
    const struct timespec deadline = deadline_after(timeout_ms);
    json_t *value = NULL;

    pthread_mutex_lock(&request->lock);
    qvl_event event = take_event(request, &value);
    while (event == QVL_EVENT_NONE && wait_for_change(request, timeout_ms, &deadline))
        event = take_event(request, &value);
    if (event != QVL_EVENT_NONE && event != QVL_EVENT_ERROR)
        request->event_text = export_json(value, &request->failure);
    if (event != QVL_EVENT_NONE && !request->event_text) {
        event = QVL_EVENT_ERROR;
        export_error(err, &request->failure);
    }
    pthread_mutex_unlock(&request->lock);
    *json = request->event_text;
    return event;
}

void qvl_request_watch(qvl_request *request, qvl_wake_callback *wake, void *user) {
    pthread_mutex_lock(&request->lock);
    request->wake = wake;
    request->wake_user = user;
    announce(request);
    pthread_mutex_unlock(&request->lock);
}

void qvl_request_cancel(qvl_request *request) {
    pthread_mutex_lock(&request->lock);
    for (int i = 0; request->jobs && i < request->reply.inputs.count; i++)
        if (request->jobs[i].id && !request->jobs[i].has_ended)
            engine_cancel(request->instance->engine, request->jobs[i].id);
    pthread_mutex_unlock(&request->lock);
}

void qvl_request_close(qvl_request *request) {
    if (!request)
        return;
    qvl_request_watch(request, NULL, NULL);
    qvl_request_cancel(request);
    release(request);
}
