// An engine's start and end, and the calls that give it adapters and requests.
#include "engine/engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan.h"
#include "engine/state.h"

static bool name_checkpoint(struct weight_version *version, const char *folder, struct error *err) {
    struct digest digest;
    char hex[65];
    if (!checkpoint_fingerprint(folder, &digest, err))
        return false;
    digest_to_hex(&digest, hex);
    snprintf(version->id, sizeof version->id, "%.16s", hex);
    snprintf(version->name, sizeof version->name, "%.16s", hex);
    return true;
}

static bool start(struct engine *engine, const char *folder, const struct model_config *config,
                  const struct engine_options *options, const struct reporter *reporter, struct error *err) {
    engine->ops = plan_find_ops(options, err);
    if (!engine->ops || !plan_check_fit(&engine->plan, options, err) ||
        !name_checkpoint(&engine->version, folder, err))
        return false;
    engine->model = model_open(folder, config, err);
    if (!engine->model)
        return false;
    model_quantise(engine->model, options->quant);
    engine->live = live_create(engine->model, options->staging, options->staging_folder, err);
    if (!engine->live || !orders_load(engine, reporter, err))
        return false;
    for (; engine->running_threads < engine->plan.replicas; engine->running_threads++) {
        struct replica *replica = &engine->replicas[engine->running_threads];
        replica->engine = engine;
        replica->index = engine->running_threads;
        int code = pthread_create(&replica->thread, NULL, replica_run, replica);
        if (code != 0)
            return fail(err, ERROR_MEMORY, "cannot start a thread: %s", strerror(code));
    }
    return true;
}

struct engine *engine_create(const char *folder, const struct model_config *config,
                             const struct engine_options *options, const struct engine_plan *plan,
                             const struct reporter *reporter, struct error *err) {
    struct engine *engine = calloc(1, sizeof *engine + plan->replicas * sizeof(struct replica));
    if (!engine) {
        (void)fail_memory(err);
        return NULL;
    }
    engine->plan = *plan;
    engine->options = *options;
    engine->pause_id = NO_BARRIER;
    pthread_mutex_init(&engine->weights_lock, NULL);
    pthread_mutex_init(&engine->listener_lock, NULL);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->changed, NULL);
    pthread_cond_init(&engine->progressed, NULL);
    TAILQ_INIT(&engine->requests);
    TAILQ_INIT(&engine->orders);
    if (!start(engine, folder, config, options, reporter, err)) {
        engine_destroy(engine);
        return NULL;
    }
    return engine;
}

void engine_destroy(struct engine *engine) {
    if (!engine)
        return;
    pthread_mutex_lock(&engine->lock);
    engine->is_stopping = true;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
    for (int i = 0; i < engine->running_threads; i++)
        pthread_join(engine->replicas[i].thread, NULL);
    if (engine->live)
        orders_unload(engine);
    live_destroy(engine->live);
    model_destroy(engine->model);
    pthread_mutex_destroy(&engine->weights_lock);
    pthread_mutex_destroy(&engine->listener_lock);
    pthread_cond_destroy(&engine->progressed);
    pthread_cond_destroy(&engine->changed);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

struct engine_stats engine_stats(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    struct engine_stats stats = {.commits = engine->commits, .sleep_level = engine->sleep_level};
    for (const struct replica *replica = engine->replicas; replica < engine->replicas + engine->plan.replicas;
         replica++) {
        stats.running += replica->stats.running;
        stats.kv_tokens_held += replica->stats.kv_tokens_held;
        stats.prefix_queries += replica->stats.prefix_queries;
        stats.prefix_hits += replica->stats.prefix_hits;
        stats.preemptions += replica->stats.preemptions;
        stats.media_queries += replica->stats.media_queries;
        stats.media_encoded += replica->stats.media_encoded;
        stats.drafts = draft_counts_sum(stats.drafts, &replica->stats.drafts);
    }
    for (const struct request *request = TAILQ_FIRST(&engine->requests); request;
         request = TAILQ_NEXT(request, link))
        stats.waiting++;
    stats.waiting = MAX(stats.waiting - stats.running, 0);
    pthread_mutex_unlock(&engine->lock);
    return stats;
}

// Called with the lock held. Ranks can fail while nothing runs.
static bool check_health(const struct engine *engine, struct error *err) {
    if (engine->failure.kind == ERROR_NONE)
        return !engine->options.cluster || cluster_check_health(engine->options.cluster, err);
    *err = engine->failure;
    return false;
}

bool engine_check_health(struct engine *engine, struct error *err) {
    pthread_mutex_lock(&engine->lock);
    bool is_healthy = check_health(engine, err);
    pthread_mutex_unlock(&engine->lock);
    return is_healthy;
}

static struct adapter *load_adapter(struct engine *engine, const char *folder, struct error *err) {
    if (!engine_check_health(engine, err) || !engine_check_loaded(engine, err))
        return NULL;
    if (!engine->loader)
        engine->loader = plan_create_backend(engine->ops, 1, err);
    if (!engine->loader)
        return NULL;
    return engine->options.fixed_weights
               ? adapter_load(engine->model, engine->loader, folder, err)
               : roster_load(&engine->live->roster, engine->model, engine->loader, folder, err);
}

struct adapter *engine_load_adapter(struct engine *engine, const char *folder, struct error *err) {
    pthread_mutex_lock(&engine->weights_lock);
    struct adapter *adapter = load_adapter(engine, folder, err);
    pthread_mutex_unlock(&engine->weights_lock);
    return adapter;
}

void engine_hold_adapter(struct adapter *adapter) {
    adapter_hold(adapter);
}

void engine_release_adapter(struct adapter *adapter) {
    adapter_release(adapter);
}

const struct digest *engine_adapter_digest(const struct adapter *adapter) {
    return &adapter->digest;
}

bool engine_check_usable(const struct engine *engine, struct error *err) {
    return check_health(engine, err) && engine_check_loaded(engine, err);
}

// Called with the lock held.
static bool check_ready(const struct engine *engine, struct error *err) {
    return engine_check_usable(engine, err) &&
           (!engine_is_drowsy(engine) ||
            fail(err, ERROR_STATE, "the engine is falling asleep; wake it first"));
}

bool engine_check_ready(struct engine *engine, struct error *err) {
    pthread_mutex_lock(&engine->lock);
    bool is_ready = check_ready(engine, err);
    pthread_mutex_unlock(&engine->lock);
    return is_ready;
}

// Takes over the requests, unless it returns 0.
static int64_t queue_requests(struct engine *engine, struct request_list *list, struct error *err) {
    pthread_mutex_lock(&engine->lock);
    int64_t first = check_ready(engine, err) ? engine->last_id + 1 : 0;
    if (first) {
        for (struct request *request = TAILQ_FIRST(list); request; request = TAILQ_NEXT(request, link)) {
            request->id = ++engine->last_id;
            request->replica = NO_REPLICA;
        }
        TAILQ_CONCAT(&engine->requests, list, link);
        pthread_cond_broadcast(&engine->changed);
    }
    pthread_mutex_unlock(&engine->lock);
    return first;
}

int64_t engine_submit(struct engine *engine, const struct engine_request *requests, int count,
                      struct error *err) {
    struct request_list list = TAILQ_HEAD_INITIALIZER(list);
    bool ok = true;
    for (int i = 0; ok && i < count; i++) {
        struct request *request =
            request_create(&requests[i], &engine->model->config, engine->plan.max_model_len, err);
        ok = request || (count > 1 && fail_within(err, "prompt %d", i));
        if (ok)
            TAILQ_INSERT_TAIL(&list, request, link);
    }
    int64_t first = ok ? queue_requests(engine, &list, err) : 0;
    for (struct request *request = TAILQ_FIRST(&list), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        request_destroy(request);
    }
    return first;
}

void engine_cancel(struct engine *engine, int64_t id) {
    pthread_mutex_lock(&engine->lock);
    for (struct request *request = TAILQ_FIRST(&engine->requests); request;
         request = TAILQ_NEXT(request, link))
        request->is_cancelled |= request->id == id;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}
