#include "engine/image_cache.h"

#include <stdlib.h>

// Each encoding counts as at least this, which bounds the length of the list.
enum {
    LEAST_BYTES = 1 << 20
};

void image_cache_init(struct image_cache *cache, const struct model *model, int64_t idle_limit) {
    *cache = (struct image_cache){.model = model, .idle_limit = idle_limit};
    TAILQ_INIT(&cache->encodings);
}

static void discard(struct image_cache *cache, struct encoding *encoding) {
    TAILQ_REMOVE(&cache->encodings, encoding, link);
    tower_job_destroy(encoding->job);
    cache->model->backend->ops->free(cache->model->backend, encoding->features);
    free(encoding);
}

// Discards the oldest idle encodings before `kept`, which may be NULL.
static void trim(struct image_cache *cache, int64_t limit, const struct encoding *kept) {
    for (struct encoding *encoding = TAILQ_FIRST(&cache->encodings), *next;
         encoding != kept && cache->idle_bytes > limit; encoding = next) {
        next = TAILQ_NEXT(encoding, link);
        if (encoding->holders == 0) {
            cache->idle_bytes -= encoding->bytes;
            discard(cache, encoding);
        }
    }
}

void image_cache_free(struct image_cache *cache) {
    trim(cache, 0, NULL);
}

// Adapters that leave the tower alone share the base model's encodings.
static struct digest adapter_key(struct sight sight) {
    return sight.adapter && sight.adapter->changes_tower ? sight.adapter->digest : (struct digest){0};
}

static struct encoding *find(const struct image_cache *cache, struct sight sight) {
    struct digest adapter = adapter_key(sight);
    struct encoding *encoding = TAILQ_FIRST(&cache->encodings);
    while (encoding && !(digest_equal(&encoding->media, &sight.media->digest) &&
                         digest_equal(&encoding->adapter, &adapter)))
        encoding = TAILQ_NEXT(encoding, link);
    return encoding;
}

static struct token_grid grid_of(const struct image_cache *cache, struct sight sight) {
    return token_grid_of(&cache->model->config.tower, &sight.media->pixels);
}

struct encoding *image_cache_hold(struct image_cache *cache, struct sight sight, struct error *err) {
    struct encoding *encoding = find(cache, sight);
    cache->queries++;
    if (encoding) {
        if (encoding->holders++ == 0)
            cache->idle_bytes -= encoding->bytes;
        return encoding;
    }
    int64_t values = token_grid_count(grid_of(cache, sight)) * tower_feature_width(&cache->model->config);
    encoding = malloc(sizeof *encoding);
    float *features = encoding ? backend_alloc_floats(cache->model->backend, values) : NULL;
    if (!features) {
        free(encoding);
        (void)fail_memory(err);
        return NULL;
    }
    *encoding = (struct encoding){sight.media->digest, adapter_key(sight), features,
                                  MAX(values * (int64_t)sizeof(float), LEAST_BYTES), .holders = 1};
    TAILQ_INSERT_TAIL(&cache->encodings, encoding, link);
    return encoding;
}

void image_cache_release(struct image_cache *cache, struct encoding *encoding) {
    if (--encoding->holders > 0)
        return;
    if (!encoding->is_ready || cache->idle_limit == 0) {
        discard(cache, encoding);
        return;
    }
    TAILQ_REMOVE(&cache->encodings, encoding, link);
    TAILQ_INSERT_TAIL(&cache->encodings, encoding, link);
    cache->idle_bytes += encoding->bytes;
    // The newest stays whatever its size: the largest pictures are the ones that cost minutes to encode
    // again.
    trim(cache, cache->idle_limit, encoding);
}

bool image_cache_advance(struct image_cache *cache, struct encoding *encoding, struct sight sight,
                         double *budget, struct error *err) {
    while (!encoding->is_ready && *budget > 0) {
        if (!encoding->job)
            encoding->job = tower_job_create(cache->model, grid_of(cache, sight), encoding->features, err);
        if (!encoding->job)
            return false;
        double cost = tower_job_step(encoding->job, &sight.media->pixels, sight.adapter);
        encoding->cost_done += cost;
        *budget -= cost;
        encoding->is_ready = tower_job_is_done(encoding->job);
        cache->encoded += encoding->is_ready;
    }
    if (encoding->is_ready) {
        tower_job_destroy(encoding->job);
        encoding->job = NULL;
    }
    return true;
}

double image_cache_cost(const struct image_cache *cache, struct sight sight) {
    const struct encoding *encoding = find(cache, sight);
    if (encoding && encoding->is_ready)
        return 0;
    return tower_cost(&cache->model->config.tower, grid_of(cache, sight)) -
           (encoding ? encoding->cost_done : 0);
}
