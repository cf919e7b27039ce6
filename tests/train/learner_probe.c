// learner_probe CHECKPOINT GRADIENTS < JOB
//
// Runs groups through a learner, on random weights for the checkpoint's config. learner_support.py describes
// the job and the report, both JSON. The gradients go to a file, as floats. Device memory starts out as NaN.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "engine/inline.h"
#include "engine/plan.h"
#include "ops/training.h"
#include "train/learner.h"
#include "train/learner_weights.h"

enum {
    MAX_ALLOCATIONS = 4096,
    MAX_DIRECTIONS = 40,
};

static const json_t *job;
static struct arena arena;
static struct error err;
static struct random_model subject;

static double number(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static bool is_set(const char *key) {
    return json_is_true(json_object_get(job, key));
}

static int32_t item(const json_t *array, size_t index) {
    return (int32_t)json_integer_value(json_array_get(array, index));
}

static void *take(size_t count, size_t size) {
    void *memory = arena_alloc(&arena, count, size);
    require(memory != NULL, "host memory");
    return memory;
}

// ---- A back end that keeps count

static const struct ops *plain_ops;
static struct {
    int64_t patches, product_values, logit_rows, backward_values;
    int64_t bytes, most_bytes;
    uint64_t routes; // a hash of every choice of experts
} tally;
static struct {
    void *memory;
    int64_t bytes;
} allocations[MAX_ALLOCATIONS];

static size_t find_allocation(const void *memory) {
    size_t i = 0;
    while (allocations[i].memory != memory)
        require(++i < MAX_ALLOCATIONS, "allocations are few, and freed once");
    return i;
}

static void *alloc_counted(struct backend *backend, int64_t bytes) {
    static char ones[1 << 18];
    char *memory = plain_ops->alloc(backend, bytes);
    require(memory != NULL, "device memory");
    if (!ones[0])
        memset(ones, 0xFF, sizeof ones);
    for (int64_t done = 0; done < bytes; done += sizeof ones)
        plain_ops->upload(backend, memory + done, ones, MIN(bytes - done, (int64_t)sizeof ones));
    size_t i = find_allocation(NULL);
    allocations[i].memory = memory;
    allocations[i].bytes = bytes;
    tally.bytes += bytes;
    tally.most_bytes = MAX(tally.most_bytes, tally.bytes);
    return memory;
}

static void free_counted(struct backend *backend, void *memory) {
    if (!memory)
        return;
    size_t i = find_allocation(memory);
    allocations[i].memory = NULL;
    tally.bytes -= allocations[i].bytes;
    plain_ops->free(backend, memory);
}

static void load_patches_counted(struct backend *backend, const struct patch_args *args) {
    tally.patches += args->rows;
    plain_ops->load_patches(backend, args);
}

static void linear_counted(struct backend *backend, const struct linear_args *args) {
    tally.product_values += args->rows * matrix_rows(&args->matrix->shape) * args->matrix->shape.inputs;
    tally.logit_rows += args->matrix == &subject.model->decoder.head ? args->rows : 0;
    plain_ops->linear(backend, args);
}

static void linear_backward_counted(struct backend *backend, float *din, const float *dsums, int64_t rows,
                                    const struct matrix *matrix, bool add) {
    tally.backward_values += rows * matrix_rows(&matrix->shape) * matrix->shape.inputs;
    plain_ops->training->linear_backward(backend, din, dsums, rows, matrix, add);
}

static void route_watched(struct backend *backend, const struct routing *routing,
                          const struct route_args *args) {
    int64_t count = args->rows * routing->per_row;
    int32_t *slots = take(count, sizeof *slots);
    plain_ops->route(backend, routing, args);
    plain_ops->download(backend, slots, routing->slots, count * (int64_t)sizeof *slots);
    for (int64_t i = 0; i < count; i++)
        tally.routes = tally.routes * 1000003 + (uint64_t)slots[i];
    plain_ops->download(backend, slots, routing->starts + 1,
                        MIN(count, routing->experts) * (int64_t)sizeof *slots);
    for (int64_t i = 0; i < MIN(count, routing->experts); i++)
        tally.routes = tally.routes * 1000003 + (uint64_t)slots[i];
}

static struct backend *create_backend(const struct engine_options *options) {
    static struct ops ops;
    static struct training_ops training;
    plain_ops = plan_find_ops(options, &err);
    struct backend *backend = plain_ops ? plan_create_backend(plain_ops, 1, &err) : NULL;
    require(backend != NULL, err.message);
    ops = *plain_ops;
    training = *ops.training;
    ops.training = &training;
    ops.is_device |= is_set("device_blocks");
    ops.alloc = alloc_counted;
    ops.free = free_counted;
    ops.load_patches = load_patches_counted;
    ops.linear = linear_counted;
    ops.route = is_set("slopes") ? route_watched : ops.route;
    training.linear_backward = linear_backward_counted;
    backend->ops = &ops;
    return backend;
}

// ---- Reading groups

static struct pixels read_picture(const json_t *picture, const struct tower_config *tower) {
    int side = tower->patch * tower->merge;
    struct pixels pixels = {item(picture, 0), item(picture, 1) * side, item(picture, 2) * side, NULL};
    size_t bytes = (size_t)3 * pixels.frames * pixels.height * pixels.width;
    pixels.rgb = take(bytes, 1);
    uint32_t state = (uint32_t)bytes;
    for (size_t i = 0; i < bytes; i++)
        pixels.rgb[i] = (uint8_t)((state = state * 1664525 + 1013904223) >> 24);
    return pixels;
}

static struct prompt *read_prompt(const json_t *group) {
    const json_t *rows = json_object_get(group, "rows"), *pictures = json_object_get(group, "pictures");
    struct prompt *prompt = take(1, sizeof *prompt);
    *prompt =
        (struct prompt){take(json_array_size(rows), sizeof *prompt->rows), (int64_t)json_array_size(rows),
                        take(json_array_size(pictures), sizeof *prompt->media),
                        (int)json_array_size(pictures), (int32_t)number(group, "next_position")};
    for (int64_t i = 0; i < prompt->row_count; i++) {
        const json_t *row = json_array_get(rows, i);
        prompt->rows[i] = (struct prompt_row){
            item(row, 0), {item(row, 1), item(row, 2), item(row, 3)}, item(row, 4), item(row, 5)};
    }
    for (int i = 0; i < prompt->media_count; i++)
        prompt->media[i] =
            (struct prompt_media){read_picture(json_array_get(pictures, i), &subject.model->config.tower),
                                  .digest = {{(uint8_t)(i + 1)}}};
    return prompt;
}

static struct group read_group(const json_t *from) {
    const json_t *replies = json_object_get(from, "replies"), *targets = json_object_get(from, "targets");
    const struct prompt *prompt = read_prompt(from);
    struct reply *list = take(json_array_size(replies), sizeof *list);
    for (size_t i = 0; i < json_array_size(replies); i++) {
        const json_t *reply = json_array_get(replies, i);
        int32_t *tokens = take(json_array_size(reply), sizeof *tokens);
        for (size_t j = 0; j < json_array_size(reply); j++)
            tokens[j] = item(reply, j);
        list[i] = (struct reply){tokens, (int64_t)json_array_size(reply)};
    }
    bool *is_target = take(prompt->row_count, sizeof *is_target);
    for (size_t i = 0; i < json_array_size(targets); i++)
        is_target[item(targets, i)] = true;
    return (struct group){prompt, list, (int)json_array_size(replies), is_target};
}

// ---- The engine's side

static void note_prompt_token(void *report, int64_t row, const struct token_score *score) {
    (void)row;
    json_array_append_new(json_object_get(report, "prompt"), json_real(score->chosen.logprob));
}

static bool note_token(void *report, int choice, const struct token_score *score, enum finish_reason finish) {
    (void)finish;
    json_array_append_new(json_array_get(json_object_get(report, "replies"), choice),
                          json_integer(score->chosen.token));
    json_array_append_new(json_array_get(json_object_get(report, "logprobs"), choice),
                          json_real(score->chosen.logprob));
    return score->chosen.token % 7 != 0;
}

static bool always(void *user) {
    (void)user;
    return true;
}

static json_t *sample(const struct engine_options *options, const struct prompt *prompt, int choices) {
    json_t *report = json_pack("{s:[],s:[],s:[]}", "prompt", "replies", "logprobs");
    for (int i = 0; i < choices; i++) {
        json_array_append_new(json_object_get(report, "replies"), json_array());
        json_array_append_new(json_object_get(report, "logprobs"), json_array());
    }
    struct engine_request request = {
        prompt,
        subject.adapter,
        {.temperature = (float)number(job, "temperature"), .top_p = 1, .repetition_penalty = 1},
        choices,
        .max_tokens = (int64_t)number(job, "max_tokens"),
        .listener = {.prompt_token = note_prompt_token, .token = note_token, .user = report}};
    struct engine_plan plan;
    require(engine_make_plan(&subject.model->config, options, &plan, &err) &&
                engine_run_inline(&(struct inline_run){subject.model, options, &plan, always, NULL}, &request,
                                  1, &err),
            err.message);
    return report;
}

// ---- The learner's side

// The loss is the sum of weight * (log-probability + share * entropy), with a weight that differs by target.
struct outcome {
    bool sets_gradients;
    double loss;
    json_t *logprobs, *entropies; // [group][reply][target]
    int64_t rows, calls_left;
};

static float weight_of(int64_t group, int reply, int64_t target) {
    const json_t *weights = json_object_get(json_array_get(json_object_get(job, "groups"), group), "weights");
    return (float)json_number_value(json_array_get(weights, reply)) * (1 + (float)(target % 3) / 2);
}

static void keep(json_t *groups, int64_t group, int reply, const float *values, int64_t count) {
    while ((int64_t)json_array_size(groups) <= group)
        json_array_append_new(groups, json_array());
    json_t *replies = json_array_get(groups, group), *list = json_array();
    require((int)json_array_size(replies) == reply, "each sequence comes once, in order");
    for (int64_t i = 0; i < count; i++)
        require(json_array_append_new(list, json_real(values[i])) == 0, "values are finite");
    json_array_append_new(replies, list);
}

static void visit(void *user, const struct targets *targets) {
    struct outcome *outcome = user;
    keep(outcome->logprobs, targets->group, targets->reply, targets->logprobs, targets->count);
    for (int64_t i = 0; i < targets->count; i++) {
        float weight = weight_of(targets->group, targets->reply, i);
        outcome->loss += (double)weight * targets->logprobs[i];
        if (outcome->sets_gradients) {
            targets->dlogprobs[i] = weight;
            targets->dentropies[i] = weight * (float)number(job, "entropy_share");
        }
    }
}

static void note_entropies(void *user, int64_t group, int reply, const float *entropies, int64_t count) {
    struct outcome *outcome = user;
    keep(outcome->entropies, group, reply, entropies, count);
    for (int64_t i = 0; i < count; i++)
        outcome->loss += weight_of(group, reply, i) * number(job, "entropy_share") * entropies[i];
}

static bool progress(void *user, int64_t rows) {
    struct outcome *outcome = user;
    outcome->rows += rows;
    return --outcome->calls_left != 0;
}

struct trial {
    struct learner *learner;
    struct scoring scoring;
    struct group *groups;
    int64_t count;
};

// Its caller owns the outcome's arrays.
static bool run(const struct trial *trial, const struct gradients *gradients, struct outcome *outcome) {
    outcome->logprobs = json_array();
    outcome->entropies = json_array();
    return learner_run(trial->learner, subject.model, &trial->scoring, trial->groups, trial->count,
                       &(struct loss){visit, note_entropies, progress, .user = outcome}, gradients, &err);
}

// With the tensor moved along `direction`. `routes` tells whether experts were chosen differently.
static double loss_at(const struct trial *trial, const struct trained_tensor *tensor, const float *start,
                      const float *direction, float distance, uint64_t *routes) {
    for (int64_t i = 0; i < tensor->count; i++)
        tensor->values[i] = start[i] + distance * direction[i];
    random_model_install(&subject, tensor);
    struct outcome outcome = {};
    tally.routes = 0;
    require(run(trial, &(struct gradients){}, &outcome), err.message);
    *routes = tally.routes;
    json_decref(outcome.logprobs);
    json_decref(outcome.entropies);
    return outcome.loss;
}

// The loss's slope along a random direction on which no row changes its experts: by the gradient, and by
// central differences. `typical` is the deviation of the first among such directions.
static json_t *measure_slope(const struct trial *trial, const struct trained_tensor *tensor,
                             const float *gradient) {
    float *start = memcpy(take(tensor->count, sizeof(float)), tensor->values, tensor->count * sizeof(float));
    float *direction = take(tensor->count, sizeof(float)), step = (float)number(job, "step");
    for (int attempt = 0;; attempt++) {
        require(attempt < MAX_DIRECTIONS, "some direction keeps the experts");
        double slope = 0, squares = 0;
        for (int64_t i = 0; i < tensor->count; i++) {
            direction[i] = tensor->size * random_value();
            slope += (double)gradient[i] * direction[i];
            squares += (double)gradient[i] * gradient[i];
        }
        uint64_t routes[2];
        double rise = loss_at(trial, tensor, start, direction, step, &routes[0]) -
                      loss_at(trial, tensor, start, direction, -step, &routes[1]);
        memcpy(tensor->values, start, tensor->count * sizeof(float));
        random_model_install(&subject, tensor);
        if (routes[0] == routes[1])
            return json_pack("{s:f,s:f,s:f}", "gradient", slope, "difference", rise / (2 * step), "typical",
                             tensor->size * sqrt(squares));
        step *= 0.8f;
    }
}

static json_t *report_tensors(const struct trial *trial, const char *path) {
    struct backend *backend = subject.model->backend;
    json_t *list = json_array();
    FILE *file = fopen(path, "wb");
    require(file != NULL, "the gradients' file opens");
    for (const struct trained_tensor *tensor = subject.tensors;
         tensor < subject.tensors + subject.tensor_count; tensor++) {
        float *gradient = take(tensor->count, sizeof *gradient);
        backend->ops->download(backend, gradient, tensor->gradient,
                               tensor->count * (int64_t)sizeof *gradient);
        require(fwrite(gradient, sizeof *gradient, tensor->count, file) == (size_t)tensor->count,
                "gradients are written");
        json_array_append_new(
            list, json_pack("{s:s,s:I,s:o*}", "name", tensor->name, "count", (json_int_t)tensor->count,
                            "slope", is_set("slopes") ? measure_slope(trial, tensor, gradient) : NULL));
    }
    require(fclose(file) == 0, "gradients are written");
    return list;
}

static json_t *learn(struct trial *trial, const char *path) {
    const struct model *model = subject.model;
    struct learner_limits limits = {(int64_t)number(job, "batch_rows"), (int64_t)number(job, "sequence_rows"),
                                    (int64_t)number(job, "media_tokens"),
                                    (int64_t)number(job, "slice_tokens"),
                                    subject.gradients.reach_tower_layers || subject.gradients.reach_mergers};
    int64_t before = tally.most_bytes = tally.bytes;
    trial->learner = learner_create(model, &limits, &err);
    require(trial->learner != NULL, err.message);
    struct outcome outcome = {subject.gradients.count > 0,
                              .calls_left = (int64_t)number(job, "cancel_after")};
    bool ok = run(trial, outcome.sets_gradients ? &subject.gradients : NULL, &outcome);
    json_t *report =
        json_pack("{s:s?,s:o,s:o,s:I,s:I,s:I,s:I,s:I,s:I,s:I}", "error", ok ? NULL : err.message, "logprobs",
                  outcome.logprobs, "entropies", outcome.entropies, "progress", (json_int_t)outcome.rows,
                  "patches", (json_int_t)tally.patches, "logit_rows", (json_int_t)tally.logit_rows,
                  "forward_work", (json_int_t)tally.product_values, "backward_work",
                  (json_int_t)tally.backward_values, "bytes", (json_int_t)(tally.most_bytes - before),
                  "planned_bytes", (json_int_t)learner_bytes(&model->config, model->backend->ops, &limits));
    report = with_member(report, "tensors", report_tensors(trial, path));
    learner_destroy(trial->learner);
    return report;
}

int main(int argc, char **argv) {
    static struct model_config config;
    json_t *input = json_loadf(stdin, 0, NULL);
    job = input;
    require(argc == 3 && job, "the arguments and the job are read");
    require(config_load(argv[1], &config, &err), err.message);
    struct engine_options options = {.float32 = is_set("float32"),
                                     .threads = 1,
                                     .max_model_len = 256,
                                     .max_num_batched_tokens = 64,
                                     .kv_cache_memory_bytes = 1 << 22,
                                     .processed_logprobs = number(job, "temperature") > 0,
                                     .tokenizer_size = (int32_t)number(job, "tokenizer_size")};
    require(engine_choose_device(&options, json_string_value(json_object_get(job, "device")), NULL, &err),
            err.message);
    struct backend *backend = create_backend(&options);
    random_model_init(&subject, &config, backend,
                      (struct random_options){is_set("adapter"),
                                              json_string_value(json_object_get(job, "trains")),
                                              is_set("offload") ? INT64_MAX : 0});

    const json_t *groups = json_object_get(job, "groups");
    struct trial trial = {
        .scoring = {subject.adapter, (float)number(job, "temperature"), options.tokenizer_size},
        take(json_array_size(groups), sizeof(struct group)),
        (int64_t)json_array_size(groups)};
    for (int64_t i = 0; i < trial.count; i++)
        trial.groups[i] = read_group(json_array_get(groups, i));
    int choices = (int)number(job, "choices");
    json_t *report = choices ? sample(&options, trial.groups[0].prompt, choices) : learn(&trial, argv[2]);
    require(report && json_dumpf(report, stdout, 0) == 0, "the report is written");

    json_decref(report);
    json_decref(input);
    random_model_free(&subject);
    backend_destroy(backend);
    arena_free(&arena);
    return 0;
}
