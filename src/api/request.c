// A request between two threads. The engine's adds tokens to the reply; the caller's turns whatever is
// new into an event. No event is ever queued, so a slow reader costs nothing.
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "api/export.h"
#include "api/reply.h"

struct qvl_request {
    atomic_int references; // the caller's, and the engine's until it has ended the request
    qvl_engine *instance;
    int64_t id;

    pthread_mutex_t lock; // guards what follows; once `ended` is set, only the reader touches `reply`
    pthread_cond_t changed;
    qvl_wake_callback *wake;
    void *wake_user;
    struct reply reply;
    double progress;
    bool ended;
    struct error failure;

    // The reader's own.
    double sent_progress;
    int next_choice; // choices take turns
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
    atomic_init(&request->references, 2);
    instance_retain(instance);
    request->instance = instance;
    return request;
}

static void destroy(qvl_request *request) {
    reply_free(&request->reply);
    free(request->event_text);
    pthread_cond_destroy(&request->changed);
    pthread_mutex_destroy(&request->lock);
    instance_release(request->instance);
    free(request);
}

static void release(qvl_request *request) {
    if (atomic_fetch_sub(&request->references, 1) == 1)
        destroy(request);
}

// ---- The engine's side

// Called with the lock held, which is what keeps `wake` from outliving qvl_request_close.
static void announce(qvl_request *request) {
    pthread_cond_signal(&request->changed);
    if (request->wake)
        request->wake(request->wake_user);
}

static void on_progress(void *user, double fraction) {
    qvl_request *request = user;
    pthread_mutex_lock(&request->lock);
    request->progress = fraction;
    announce(request);
    pthread_mutex_unlock(&request->lock);
}

static void on_prompt_token(void *user, int64_t row, const struct token_score *score) {
    (void)row; // they come in order
    qvl_request *request = user;
    pthread_mutex_lock(&request->lock);
    if (!scores_append(&request->reply.prompt_scores, score))
        (void)fail_memory(&request->failure);
    pthread_mutex_unlock(&request->lock);
}

static bool on_token(void *user, int index, const struct token_score *score, enum finish_reason finish) {
    qvl_request *request = user;
    struct reply *reply = &request->reply;
    pthread_mutex_lock(&request->lock);
    if (!choice_add(&reply->choices[index], &reply->params, score, finish))
        (void)fail_memory(&request->failure);
    bool goes_on = !reply->choices[index].finish_reason && request->failure.kind == ERROR_NONE;
    if (reply->params.stream)
        announce(request);
    pthread_mutex_unlock(&request->lock);
    return goes_on;
}

static void on_ended(void *user, const struct error *err, int64_t cached_tokens) {
    qvl_request *request = user;
    struct reply *reply = &request->reply;
    pthread_mutex_lock(&request->lock);
    if (err)
        request->failure = *err;
    for (int i = 0; i < reply->params.job.choices && !err; i++)
        if (!reply->choices[i].finish_reason) // there was no room for a token
            reply->choices[i].finish_reason = "length";
    reply->cached_tokens = cached_tokens;
    request->ended = true;
    announce(request);
    pthread_mutex_unlock(&request->lock);
    release(request);
}

// ---- The caller's side

static bool start(qvl_request *request, const char *text, struct error *err) {
    if (!reply_prepare(&request->reply, request->instance, text, err))
        return false;
    struct engine_request job = request->reply.params.job;
    job.adapter = request->reply.pick.adapter;
    job.prompt = &request->reply.prompt;
    job.listener = (struct engine_listener){
        .progress = on_progress,
        .prompt_token = on_prompt_token,
        .token = on_token,
        .ended = on_ended,
        .user = request,
    };
    request->id = engine_submit(request->instance->engine, &job, err);
    return request->id != 0;
}

qvl_request *qvl_submit(qvl_engine *engine, const char *request, qvl_error *err) {
    struct error cause;
    qvl_request *handle = create(engine);
    bool ok = handle ? start(handle, request, &cause) : fail_memory(&cause);
    if (handle)
        engine_release_adapter(handle->reply.pick.adapter);
    if (ok)
        return handle;
    if (handle)
        destroy(handle);
    export_error(err, &cause);
    return NULL;
}

bool qvl_request_streams(const qvl_request *request) {
    return request->reply.params.stream;
}

int64_t qvl_request_prompt_tokens(const qvl_request *request) {
    return request->reply.prompt.row_count;
}

// Called with the lock held. Sets `*value` for an event that carries JSON.
static qvl_event take_event(qvl_request *request, json_t **value) {
    struct reply *reply = &request->reply;
    if (request->progress > request->sent_progress && !request->ended) {
        request->sent_progress = request->progress;
        *value = json_pack("{sf}", "fraction", request->progress);
        return QVL_EVENT_PROGRESS;
    }
    for (int turn = 0; reply->params.stream && turn < reply->params.job.choices; turn++) {
        int index = request->next_choice;
        request->next_choice = (index + 1) % reply->params.job.choices;
        if (request->failure.kind != ERROR_MEMORY && reply_has_chunk(reply, index)) {
            *value = reply_take_chunk(reply, index);
            return QVL_EVENT_CHUNK;
        }
    }
    if (request->failure.kind != ERROR_NONE)
        return QVL_EVENT_ERROR;
    if (!request->ended)
        return QVL_EVENT_NONE;
    if (reply->params.stream && reply->params.stream_usage && !request->sent_usage) {
        request->sent_usage = true;
        *value = reply_usage_chunk(reply);
        return QVL_EVENT_CHUNK;
    }
    *value = reply_completion(reply);
    return QVL_EVENT_REPLY;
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
    bool ended = request->ended;
    pthread_mutex_unlock(&request->lock);
    if (!ended)
        engine_cancel(request->instance->engine, request->id);
}

void qvl_request_close(qvl_request *request) {
    if (!request)
        return;
    qvl_request_watch(request, NULL, NULL);
    qvl_request_cancel(request);
    release(request);
}
