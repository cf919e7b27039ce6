// Runs requests on one model, with a thread for each replica. The engine knows tokens, never text.
#pragma once

#include "base/reporter.h"
#include "checkpoint/stash.h"
#include "engine/drafts.h"
#include "engine/sampling.h"
#include "prompt/table.h"
#include "ranks/cluster.h"

enum device {
    DEVICE_CPU,
    DEVICE_CUDA,
};

// Zero means the default, in every field.
struct engine_options {
    enum device device;
    bool float32;            // float32 arithmetic and cache throughout
    enum quant quant;        // of the base model's matrices
    const char *kernel_tier; // "generic", "avx2", "avx512" or "neon"; by default the best
    int threads;
    int64_t max_model_len;
    int max_num_seqs;
    int max_num_batched_tokens;
    int64_t kv_cache_memory_bytes;
    double gpu_memory_utilization; // the share of a GPU's memory to plan for
    int64_t planned_gpu_bytes;     // only plans, for a GPU with this much
    int64_t offload_bytes;         // of layers to keep on the host, and stream through the GPU
    const char *folder;            // lets a GPU's plan see the types of any weights that are already there
    bool no_prefix_caching;
    struct draft_options drafts;
    bool processed_logprobs; // report log-probabilities after penalties, temperature and truncation
    int32_t tokenizer_size;  // ids from here on are never sampled, nor are the image and video pads
    bool fixed_weights;      // it will neither sleep nor take updates, and so keeps no copies for them
    enum stash_place staging;
    const char *staging_folder;
    int ranks, replicas; // `replicas` copies of the model, each split among `ranks` processes
    double rank_timeout_s;
    struct cluster *cluster; // set by engine_choose_device, with several ranks; see ranks/cluster.h
};

// Sets options->device, and refuses options that make no sense on it. The caller owns any options->cluster,
// and starts it before it plans for an engine. `asked` is "cpu", "cuda", or "auto" or NULL for the default,
// which is the CPU.
bool engine_choose_device(struct engine_options *options, const char *asked, const struct reporter *reporter,
                          struct error *err);
// "cpu" or "cuda".
const char *engine_device_name(enum device device);

// The options with their defaults settled, and the memory that follows from them: each rank's, and its GPU's
// if it has one.
struct engine_plan {
    int ranks, replicas;     // at least 1
    const char *kernel_tier; // NULL on a GPU
    char gpu_name[256];      // empty on the CPU
    int threads;
    int64_t max_model_len; // never more than the KV pool holds
    int max_num_seqs, max_num_batched_tokens;
    int64_t parameters;
    int64_t weight_bytes, activation_bytes;
    int64_t kv_bytes, kv_tokens; // bounds: the pool is touched as it fills
    int64_t image_cache_bytes;   // likewise
    int64_t exchanged_bytes;     // that the ranks gather for each token that they decode
    int64_t machine_bytes;       // what this process may use

    // For a GPU.
    int64_t offloaded_bytes, host_bytes; // the weights that stay on the host, and what it may use there
    int64_t fitting_offload_gb; // if it does not fit, the least --cpu-offload-gb that would; 0 for none
};

// Needs no weights. A plan that does not fit the machine is still returned; engine_create refuses it.
bool engine_make_plan(const struct model_config *config, const struct engine_options *options,
                      struct engine_plan *plan, struct error *err);

struct engine;

// `plan` comes from engine_make_plan, with the same config and options.
struct engine *engine_create(const char *folder, const struct model_config *config,
                             const struct engine_options *options, const struct engine_plan *plan,
                             const struct reporter *reporter, struct error *err);
// Cancels what is still running, so every request gets its `ended` call first.
void engine_destroy(struct engine *engine);

// Counters run from the engine's start. The rest is as of its last step.
struct engine_stats {
    int64_t running, waiting; // requests
    int64_t kv_tokens_held;   // of all replicas' kv_tokens; pages that are only cached do not count
    int64_t prefix_queries, prefix_hits; // prompt tokens
    int64_t preemptions;
    int64_t media_queries, media_encoded; // pictures and clips that prefill needed, and that the tower ran on
    struct draft_counts drafts;
    int64_t commits;
    int sleep_level; // 0 while it is awake
};

struct engine_stats engine_stats(struct engine *engine);
// False once the device has failed. That lasts, and is the end of every request, running or later.
bool engine_check_health(struct engine *engine, struct error *err);

// ---- Pausing, sleeping and updates. qvl.h says what each does.

enum pause_mode {
    PAUSE_ABORT,
    PAUSE_WAIT,
    PAUSE_KEEP,
};

void engine_pause(struct engine *engine, enum pause_mode mode);
void engine_resume(struct engine *engine);
bool engine_is_paused(struct engine *engine);
bool engine_sleep(struct engine *engine, int level, struct error *err);
bool engine_wake(struct engine *engine, struct error *err);
bool engine_reset_caches(struct engine *engine, struct error *err);

struct weight_version {
    char name[128 + 1];
    char id[16 + 1]; // hex digits that no other weights have, although names may be used again
};

struct weight_version engine_version(struct engine *engine);

struct update; // model/update.h
struct live;

struct update *engine_begin_update(struct engine *engine, struct error *err);
// `version` brings a new id, and a name or an empty one. It gets the version that results.
bool engine_commit(struct engine *engine, struct update *update, struct weight_version *version,
                   struct error *err);
void engine_cancel_update(struct engine *engine, struct update *update);
void engine_drop_staged(struct engine *engine);
// The sources and the version stay as they are in between, while requests run.
const struct live *engine_lock_weights(struct engine *engine);
void engine_unlock_weights(struct engine *engine);

// ---- Adapters and requests

struct adapter;

// Reads and packs a PEFT folder on the calling thread, while requests run. It keeps no file open.
struct adapter *engine_load_adapter(struct engine *engine, const char *folder, struct error *err);
// Gives up the caller's hold, which must come before engine_destroy. Requests that use the adapter
// hold it until they end. Accepts NULL.
void engine_release_adapter(struct adapter *adapter);
// One more hold, to be released in turn. Any thread may call.
void engine_hold_adapter(struct adapter *adapter);
// Of its content.
const struct digest *engine_adapter_digest(const struct adapter *adapter);

enum finish_reason {
    FINISH_NONE,
    FINISH_STOP_TOKEN, // this token is one of stop_tokens
    FINISH_LENGTH,     // max_tokens or max_model_len
};

// All calls come from the engine's threads, one at a time, so they must be brief. Pointers last for the call.
struct engine_listener {
    // Image encoding and prefill have done `fraction` of their arithmetic. May be NULL.
    void (*progress)(void *user, double fraction);
    // With prompt_logprobs: once for each prompt row from 1, or each of `scored_rows`, in order.
    void (*prompt_token)(void *user, int64_t row, const struct token_score *score);
    // Before each token is drawn. It returns NULL to allow any, or bits for the ids below
    // tokenizer_size: id i is allowed when bit i % 32 of word i / 32 is set. They are copied at once.
    // May be NULL.
    const uint32_t *(*allowed_tokens)(void *user, int choice);
    // Returning false ends this choice after this token, as a stop string does.
    bool (*token)(void *user, int choice, const struct token_score *score, enum finish_reason finish);
    // The last call, made exactly once. `err` is NULL on success. The engine no longer reads the request.
    // After PAUSE_ABORT it is NULL too, with choices unfinished, unless the request only scores.
    void (*ended)(void *user, const struct error *err, int64_t cached_tokens);
    void *user;
};

enum readout_kind {
    READOUT_NONE,
    READOUT_HIDDEN,
    READOUT_LOGITS,
};

// Values of the prompt's last row, for a request with no tokens and no log-probabilities.
struct readout {
    enum readout_kind kind;
    const int32_t *indices; // NULL for the first `count`
    int count;
    float *values; // filled before `ended`
};

// Whatever it points to must stay as it is until `ended`.
struct engine_request {
    const struct prompt *prompt;
    struct adapter *adapter; // NULL for the base model; engine_submit takes a hold of its own
    struct sampling sampling;
    int choices;        // `n`; they share one prefill
    int64_t max_tokens; // 0 only scores the prompt; a reply also ends at max_model_len
    int64_t min_tokens; // stop tokens are masked until then
    const int32_t *stop_tokens;
    int stop_token_count;
    int logprobs;        // alternatives for each sampled token; -1 leaves even its own score unset
    int prompt_logprobs; // likewise for each prompt row
    int64_t scored_rows; // if not 0, only this many of the prompt's last rows get those
    struct readout readout;
    struct engine_listener listener;
    struct weight_version *version; // gets that of the weights that run it, before any token; may be NULL
};

// Fails as engine_submit would for any request: the device has failed, or the engine sleeps or lacks weights.
bool engine_check_ready(struct engine *engine, struct error *err);
// Queues copies of the structs, which will all run on one version of the weights. Returns the first one's
// id, from 1, and the others' follow; or 0, and then no listener is called. Refuses a prompt that is empty,
// too long or holds an id outside the vocabulary. Any thread may call.
int64_t engine_submit(struct engine *engine, const struct engine_request *requests, int count,
                      struct error *err);
// `ended` follows within one step, with ERROR_CANCELLED. An id that has ended is ignored.
void engine_cancel(struct engine *engine, int64_t id);
