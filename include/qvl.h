// qvl answers and scores requests to Qwen vision-language models, and trains them. Requests and replies
// are JSON in UTF-8 (docs/requests.md); docs/c-api.md has an example.
//
// Ownership: arguments are borrowed for the call. A returned `char *` is the caller's, to give to
// qvl_free, and a `const` result is the library's. Functions that destroy, close or free accept NULL.
// Errors: a function that fails returns false or NULL and fills `err`, which may be NULL.
// Threads: any thread may call any function, at the same time as others unless its comment says
// otherwise. The library never prints, exits or handles a signal.
#ifndef QVL_H
#define QVL_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QVL_API __attribute__((visibility("default")))

QVL_API const char *qvl_version(void);
QVL_API void qvl_free(char *text);

// ---- Errors

typedef enum qvl_status {
    QVL_OK = 0,
    QVL_ERROR_INVALID = 1,     // the input is malformed, or past a limit
    QVL_ERROR_UNSUPPORTED = 2, // it is well formed, but asks for something that qvl does not do
    QVL_ERROR_NOT_FOUND = 3,
    QVL_ERROR_IO = 4,
    QVL_ERROR_NETWORK = 5, // a media URL could not be fetched
    QVL_ERROR_HUB = 6,     // the hub refused the model, or could not be reached
    QVL_ERROR_MEMORY = 7,
    QVL_ERROR_CANCELLED = 8,
    QVL_ERROR_NUMERIC = 9, // the model computed NaN or infinity
    QVL_ERROR_DEVICE = 10, // the GPU or a rank failed; see qvl_check_health
    QVL_ERROR_STATE = 11,  // not now: the engine sleeps, lacks weights or keeps paused requests
} qvl_status;

typedef struct qvl_error {
    qvl_status status;
    char message[1024]; // valid UTF-8; names the file, tensor or field at fault
} qvl_error;

// A short name that never changes, such as "invalid" or "hub".
QVL_API const char *qvl_status_name(qvl_status status);

// ---- Options. They are set by name, so new ones break no caller.

typedef struct qvl_options qvl_options;

// An option whose `value` ends in "..." holds a list, and each qvl_options_set adds an item to it.
typedef struct qvl_option_info {
    const char *name;  // such as "max_model_len"
    const char *value; // what stands for the value in help, such as "N"; NULL for a switch
    const char *help;  // NULL for an option that help leaves out
} qvl_option_info;

// Every option, by index from 0; NULL past the last.
QVL_API const qvl_option_info *qvl_option_at(int index);
// Takes "max_model_len" and "--max-model-len" alike. NULL when there is no such option.
QVL_API const qvl_option_info *qvl_option_find(const char *name);

QVL_API qvl_options *qvl_options_create(qvl_error *err);
QVL_API void qvl_options_destroy(qvl_options *options);
// Checks and stores a value, spelt as on a command line; a switch takes "true" or "false". No other
// thread may be using `options`.
QVL_API bool qvl_options_set(qvl_options *options, const char *name, const char *value, qvl_error *err);
// Reads a YAML mapping of names to values. Options that are already set keep theirs.
QVL_API bool qvl_options_read(qvl_options *options, const char *path, qvl_error *err);

// `done` of `total` bytes of a download or a load. Returning false cancels it.
typedef bool qvl_progress_callback(void *user, const char *task, int64_t done, int64_t total);
// One line that the user should read, such as that a picture was shrunk.
typedef void qvl_notice_callback(void *user, const char *text);

// Either may be NULL. They run on the thread that called into the library, and `user` must outlive
// any engine that is opened with these options.
QVL_API void qvl_options_set_callbacks(qvl_options *options, qvl_progress_callback *progress,
                                       qvl_notice_callback *notice, void *user);

// ---- Engines

typedef struct qvl_engine qvl_engine;

// Call this first in a program that mpirun or srun may start once for each rank. In all copies but the first,
// it replaces the process by a rank, and returns only if that fails.
QVL_API bool qvl_join(const qvl_options *options, qvl_error *err);

// Fetches the model if need be, loads it and starts its threads. The options are copied.
QVL_API qvl_engine *qvl_open(const qvl_options *options, qvl_error *err);
// Requests that are still running end with QVL_ERROR_CANCELLED; their handles stay valid until they
// are closed. No other thread may be calling with `engine`, or cancelling or closing a request of it.
QVL_API void qvl_close(qvl_engine *engine);

// False, with QVL_ERROR_DEVICE, once the GPU or a rank has failed. Every running and later request then
// fails alike. Only a new process can use that GPU again.
QVL_API bool qvl_check_health(const qvl_engine *engine, qvl_error *err);

// JSON: the model, its device and its memory plan.
QVL_API char *qvl_describe(const qvl_engine *engine, qvl_error *err);
// The same without fetching or loading the model's weights. It checks the options' adapters and adds
// `adapters`; given a request, it adds `prompt`: what the model would see.
QVL_API char *qvl_inspect(const qvl_options *options, const char *request, qvl_error *err);

// JSON: the weights' identity, the device and each option that bears on replies. While it stays equal,
// the same seeded request gets the same reply.
QVL_API char *qvl_fingerprint(const qvl_engine *engine, qvl_error *err);
// Writes 64 hex digits that identify a request, with the size and modification time of each local
// file that it names. The request need not be valid.
QVL_API bool qvl_fingerprint_request(const qvl_engine *engine, const char *request, char hex[65],
                                     qvl_error *err);

// JSON: an array of content parts, one for an image or a video and one for each page of a document.
QVL_API char *qvl_split_file(const qvl_engine *engine, const char *source, qvl_error *err);

// Writes the options' model, with an adapter's changes in its weights, as a checkpoint in `out`, which
// must be absent or empty. `adapter` is a PEFT folder or a hub id. A failure leaves nothing behind.
QVL_API bool qvl_merge(const qvl_options *options, const char *adapter, const char *out, qvl_error *err);

// JSON in and out, as vLLM's /tokenize and /detokenize. The first decodes media, as qvl_submit does.
QVL_API char *qvl_tokenize(const qvl_engine *engine, const char *request, qvl_error *err);
QVL_API char *qvl_detokenize(const qvl_engine *engine, const char *request, qvl_error *err);

// Prometheus text (version 0.0.4), under vLLM's names.
QVL_API char *qvl_metrics(const qvl_engine *engine, qvl_error *err);
// The prompts that were submitted and have not ended. It takes no lock.
QVL_API int64_t qvl_open_requests(const qvl_engine *engine);

// ---- Adapters. A request's "model" picks one by name, and keeps it until the request ends.

// Reads a PEFT folder or a hub id on the calling thread, while requests run. A name that is in use is
// QVL_ERROR_INVALID unless `replace` is set. On failure nothing changes.
QVL_API bool qvl_load_adapter(qvl_engine *engine, const char *name, const char *source, bool replace,
                              qvl_error *err);
QVL_API bool qvl_unload_adapter(qvl_engine *engine, const char *name, qvl_error *err);
// JSON: OpenAI's model list, with the base model first and then each adapter. Beside vLLM's fields
// ("id", "root", "parent", "max_model_len") an entry has "weight_version", "device", "vision",
// "coordinates" (the convention of its boxes, or null), "interactive_max_pixels" (the lower limit that
// a chat should ask for on this device, or null) and "default" (requests without "model" get it).
QVL_API char *qvl_models(const qvl_engine *engine, qvl_error *err);

// ---- Requests

typedef struct qvl_request qvl_request;

// Checks a chat request, decodes its media on the calling thread, and queues it. A "model" that is not
// loaded is QVL_ERROR_NOT_FOUND.
QVL_API qvl_request *qvl_submit(qvl_engine *engine, const char *request, qvl_error *err);
// The same for a completions request. Its chunks and its reply are text_completion objects.
QVL_API qvl_request *qvl_submit_completion(qvl_engine *engine, const char *request, qvl_error *err);
// The same for the requests of docs/pooling.md. They have no chunks.
QVL_API qvl_request *qvl_submit_embedding(qvl_engine *engine, const char *request, qvl_error *err);
QVL_API qvl_request *qvl_submit_rerank(qvl_engine *engine, const char *request, qvl_error *err);
QVL_API qvl_request *qvl_submit_classify(qvl_engine *engine, const char *request, qvl_error *err);
// Whether the request has "stream": true.
QVL_API bool qvl_request_streams(const qvl_request *request);
QVL_API int64_t qvl_request_prompt_tokens(const qvl_request *request);

typedef enum qvl_event {
    QVL_EVENT_NONE = 0,     // the time ran out
    QVL_EVENT_PROGRESS = 1, // {"fraction": 0.25} of the work before the first token
    QVL_EVENT_CHUNK = 2,    // a chat.completion.chunk; only with "stream": true
    QVL_EVENT_REPLY = 3,    // the whole chat.completion, after any chunks
    QVL_EVENT_ERROR = 4,    // the request failed, and `err` says why
} qvl_event;

// Takes the next event, waiting up to `timeout_ms` for one: 0 never blocks, and -1 has no limit.
// `*json` is NULL for NONE and ERROR, and lasts until the next call or the close. REPLY and ERROR are
// final, and repeat. A slow reader never holds up the engine: it gets fewer, longer chunks.
// One thread at a time may read a request.
QVL_API qvl_event qvl_request_next(qvl_request *request, int timeout_ms, const char **json, qvl_error *err);
// The event that is ready, without the work of writing it. For REPLY, `*values` is about how many tokens
// and log-probabilities it holds, so that an event loop can have another thread take a large one.
QVL_API qvl_event qvl_request_peek(qvl_request *request, int64_t *values);

// For event loops: `wake` is called now, and then whenever the request may have a new event. It runs
// on the engine's thread, so it must be brief and must not call qvl. It is never called once
// qvl_request_close has returned.
typedef void qvl_wake_callback(void *user);
QVL_API void qvl_request_watch(qvl_request *request, qvl_wake_callback *wake, void *user);

// Returns at once. Unless it ends first, the request fails with QVL_ERROR_CANCELLED.
QVL_API void qvl_request_cancel(qvl_request *request);
// Cancels the request if it is running, and gives up the handle. It does not wait for the engine.
QVL_API void qvl_request_close(qvl_request *request);

// ---- For bindings to other languages

// Lends the content of a file to a request whose media names "memory:NAME". It runs on the thread that
// submits or tokenizes, and its result must last until it runs there again or that call returns. NULL fails
// the request. Raw pixels go as an 8-bit PAM (docs/media.md).
typedef const void *qvl_media_reader(void *user, const char *name, int64_t *size);
// No other thread may be using `engine`.
QVL_API void qvl_set_media_reader(qvl_engine *engine, qvl_media_reader *reader, void *user);

// A qvl_wake_callback that needs no interpreter's lock. `fd` is a non-blocking eventfd or pipe, cast to a
// pointer, and gets eight bytes.
QVL_API void qvl_wake_descriptor(void *fd);

// ---- Pausing and sleeping (docs/live-weights.md)

typedef enum qvl_pause_mode {
    QVL_PAUSE_ABORT = 1, // open requests end with what they have, and the finish_reason "abort"
    QVL_PAUSE_WAIT = 2,  // they finish first
    QVL_PAUSE_KEEP = 3,  // they stop where they are, and go on after qvl_resume
} qvl_pause_mode;

// Returns once nothing runs. Later requests are accepted, and wait for qvl_resume.
QVL_API bool qvl_pause(qvl_engine *engine, qvl_pause_mode mode, qvl_error *err);
QVL_API void qvl_resume(qvl_engine *engine);
QVL_API bool qvl_is_paused(const qvl_engine *engine);

// Lets open requests finish, and then gives back the memory of the caches and the packed weights. Requests
// are QVL_ERROR_STATE from the call until qvl_wake. Level 1 wakes with the same weights. Level 2 forgets
// them, and refuses requests until updates have brought every tensor back.
QVL_API bool qvl_sleep(qvl_engine *engine, int level, qvl_error *err);
QVL_API bool qvl_wake(qvl_engine *engine, qvl_error *err);
QVL_API bool qvl_is_sleeping(const qvl_engine *engine);

// Empties the prefix and image caches, for timing. No answer depends on it.
QVL_API bool qvl_reset_caches(qvl_engine *engine, qvl_error *err);

// ---- Weight updates (docs/live-weights.md)

typedef enum qvl_dtype {
    QVL_DTYPE_F32 = 1,
    QVL_DTYPE_F16 = 2,
    QVL_DTYPE_BF16 = 3,
} qvl_dtype;

typedef struct qvl_tensor {
    const char *name; // under any naming that a checkpoint may use
    qvl_dtype dtype;
    int rank;
    const int64_t *shape;
    const void *data; // host memory, row-major
} qvl_tensor;

// Tensors on their way to an engine, which serves its old weights meanwhile. One thread at a time may use an
// update, and it must be closed before the engine. Once a call has failed, all later ones fail too.
typedef struct qvl_update qvl_update;

QVL_API qvl_update *qvl_update_begin(qvl_engine *engine, qvl_error *err);
// Each of these three checks names and shapes, and takes a copy.
QVL_API bool qvl_update_add(qvl_update *update, const qvl_tensor *tensor, qvl_error *err);
// The next bytes of a safetensors stream, cut anywhere. Another stream may follow its end.
QVL_API bool qvl_update_write(qvl_update *update, const void *bytes, int64_t size, qvl_error *err);
// The tensors of a checkpoint folder or a hub id.
QVL_API bool qvl_update_read(qvl_update *update, const char *model, qvl_error *err);
// Leaves the tensors with the engine, for the next commit of any update. JSON: {"staged": COUNT}.
QVL_API char *qvl_update_stage(qvl_update *update, qvl_error *err);
// Applies these tensors and all that are staged, or none, once the running requests have ended. Later
// requests wait for it. `version` names the new weights, or is NULL for a name of qvl's. JSON:
// {"weight_version"}.
QVL_API char *qvl_update_commit(qvl_update *update, const char *version, qvl_error *err);
// Any thread may call. What the update is doing or does next fails with QVL_ERROR_CANCELLED, unless a commit
// has begun to pack.
QVL_API void qvl_update_cancel(qvl_update *update);
// Drops what was neither staged nor committed.
QVL_API void qvl_update_close(qvl_update *update);

QVL_API void qvl_drop_staged(qvl_engine *engine);
// JSON: "weight_version", and "tensors" with each one's "dtype", "shape" and "sha256". It reads every weight.
QVL_API char *qvl_weights(qvl_engine *engine, qvl_error *err);

// ---- Training (docs/training.md)

typedef enum qvl_training_method {
    QVL_TRAINING_SFT = 1,
    QVL_TRAINING_GRPO = 2,
} qvl_training_method;

// A method's own options, by index from 0; NULL past the last.
QVL_API const qvl_option_info *qvl_training_option_at(qvl_training_method method, int index);
// One of either method's, or else one of the engine's; NULL when there is no such option.
QVL_API const qvl_option_info *qvl_training_option_find(const char *name);
// Options that take the method's own beside the engine's, and refuse those of the other method.
QVL_API qvl_options *qvl_training_options_create(qvl_training_method method, qvl_error *err);
// Whether they are complete and go together. It reads no file.
QVL_API bool qvl_training_check(const qvl_options *options, qvl_error *err);

// Any may be NULL. They run on the thread that called qvl_train, and their text lasts for the call.
typedef struct qvl_training_callbacks {
    // JSON: the memory plan and the size of the run, before any weight is loaded.
    void (*plan)(void *user, const char *json);
    // A step's line of metrics.jsonl, once it is written.
    void (*metrics)(void *user, const char *json);
    // `phase` is "rollout", "reference", "update" or "validation", and `steps_done` counts part of a step.
    void (*progress)(void *user, const char *phase, double steps_done, int64_t steps);
    // Asked often once the steps have begun. From when it returns true, it must go on doing so.
    bool (*should_stop)(void *user);
    void *user;
    // Scores a batch in GRPO, when the option "reward" lists "function". It gets a JSON array of prompts with
    // their completions, and returns a JSON array with a score for each completion (docs/training-data.md).
    // That text stays the caller's, and must last until its next callback. NULL stops the run.
    const char *(*reward)(void *user, const char *json);
} qvl_training_callbacks;

// Carries out a whole run on the calling thread, with a model of its own. A run that is stopped saves a
// checkpoint and fails with QVL_ERROR_CANCELLED; one that fails otherwise saves too, where it can. Fetching,
// checking the rows and loading report to the options' callbacks. `callbacks` may be NULL.
QVL_API bool qvl_train(const qvl_options *options, const qvl_training_callbacks *callbacks, qvl_error *err);

#ifdef __cplusplus
}
#endif

#endif
