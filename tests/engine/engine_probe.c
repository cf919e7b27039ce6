// engine_probe CHECKPOINT SEED [cpu|cuda|ahead [REQUESTS]]
//
// Runs random requests, which share prefixes and pictures, through a stepper with random and tight
// limits, cancelling some. Each must give the same bits as it does alone and without drafts, and
// every page and encoding must come back. A running stream must keep its turn. Device memory starts out
// as NaN, and a batch's buffers are made so again before each step. Last, memory runs out, and the device
// fails.
//
// `ahead` is the CPU's table saying that it is a device, so the host runs a step ahead and pads batches.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan.h"
#include "engine/step.h"

enum {
    MAX_REQUESTS = 24,
    PICTURES = 3,
    MAX_ROWS = 130,
    MAX_TOKENS = 40,
    MAX_CHOICES = 3,
    MAX_SEQUENCES = 12,
    MAX_STEPS = 20000
};

struct outcome {
    struct token_logprob prompt[MAX_ROWS], sampled[MAX_CHOICES][MAX_TOKENS];
    int counts[MAX_CHOICES];
};

struct trial {
    struct prompt_row rows[MAX_ROWS];
    struct prompt prompt;
    struct engine_request spec;
    struct outcome alone, together;
    struct request *request;
};

static uint64_t random_state;
static struct error err;
static int request_count = MAX_REQUESTS;
static enum device device;
static const struct ops *plain_ops;
static int64_t alloc_limit = INT64_MAX, waits_left = INT64_MAX;
static bool has_padded;
static struct {
    int64_t bytes;
    void *memory;
} decoder_buffers; // known by their size

static int below(int limit) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (int)(random_state >> 33) % limit;
}

static void require(bool holds, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "failed: %s %s\n", what, err.message);
    _Exit(1);
}

static void poison(struct backend *backend, void *memory, int64_t bytes) {
    static char ones[1 << 20];
    if (!ones[0])
        memset(ones, 0xFF, sizeof ones);
    for (int64_t done = 0; done < bytes; done += sizeof ones)
        plain_ops->upload(backend, (char *)memory + done, ones, MIN(bytes - done, (int64_t)sizeof ones));
    plain_ops->submit(backend); // so that the step's own batch can recur
}

static void *alloc_poisoned(struct backend *backend, int64_t bytes) {
    void *memory = bytes <= alloc_limit ? plain_ops->alloc(backend, bytes) : NULL;
    if (memory)
        poison(backend, memory, bytes);
    if (bytes == decoder_buffers.bytes && !decoder_buffers.memory)
        decoder_buffers.memory = memory;
    return memory;
}

static bool wait_or_fail(struct backend *backend, int64_t ticket, struct error *failure) {
    return plain_ops->wait(backend, ticket, failure) &&
           (waits_left-- > 0 || fail(failure, ERROR_DEVICE, "the device fell off the bus"));
}

// Only padding gives two spans the same pages and place.
static void attend_watched(struct backend *backend, const struct attention_layout *layout, float *out,
                           const float *queries) {
    const struct span *last = &layout->spans[layout->span_count - 1];
    for (const struct span *span = layout->spans; span < last; span++)
        has_padded |= span->pages == last->pages;
    plain_ops->attend(backend, layout, out, queries);
}

static void record_prompt(void *user, int64_t row, const struct token_score *score) {
    struct token_logprob *slot = &((struct outcome *)user)->prompt[row];
    require(slot->rank == 0, "a prompt row is scored once");
    *slot = score->chosen;
}

static bool record_token(void *user, int choice, const struct token_score *score, enum finish_reason finish) {
    (void)finish;
    struct outcome *outcome = user;
    outcome->sampled[choice][outcome->counts[choice]++] = score->chosen;
    return score->chosen.token % 29 != 0;
}

// Text from one of two sources, so that prefixes repeat, and most often a picture after row 20.
static void make_trial(struct trial *trial, struct prompt_media *picture, const struct tower_config *tower) {
    int rows = 1 + below(MAX_ROWS), source = below(2);
    int tokens = (int)token_grid_count(token_grid_of(tower, &picture->pixels));
    bool has_picture = rows >= 20 + tokens && below(4) > 0;
    for (int i = 0; i < rows; i++) {
        bool is_picture = has_picture && i >= 20 && i < 20 + tokens;
        trial->rows[i] = (struct prompt_row){
            (i * 7 + source) % 200, {i, i, i}, is_picture ? 0 : -1, is_picture ? i - 20 : 0};
    }
    trial->prompt = (struct prompt){trial->rows, rows, picture, has_picture, rows};
    trial->spec = (struct engine_request){
        &trial->prompt,
        .sampling = {.seed = (uint64_t)below(1000),
                     .temperature = 1,
                     .top_p = 0.95f,
                     .repetition_penalty = 1.1f},
        .choices = 1 + below(MAX_CHOICES),
        .max_tokens = below(5) ? below(MAX_TOKENS) : 0,
        .prompt_logprobs = below(4) ? -1 : 0,
        .listener = {.prompt_token = record_prompt, .token = record_token},
    };
    // Replies of few tokens repeat themselves, so drafts are often right.
    static const struct token_bias few[] = {{7, 30}, {8, 30}};
    trial->spec.sampling.biases = few;
    trial->spec.sampling.bias_count = rows % 2 ? COUNT_OF(few) : 0;
}

static void submit(struct stepper *stepper, struct trial *trial, struct outcome *outcome) {
    trial->spec.listener.user = memset(outcome, 0, sizeof *outcome);
    trial->request =
        request_create(&trial->spec, &stepper->scheduler.model->config, MAX_ROWS + MAX_TOKENS, &err);
    require(trial->request != NULL, "the request is accepted");
    scheduler_add(&stepper->scheduler, &trial->request->sequences[0]);
}

static void retire(struct stepper *stepper, struct trial *trial, enum error_kind failure) {
    require(trial->request->failure.kind == failure, trial->request->failure.message);
    stepper_retire(stepper, trial->request);
    trial->request = NULL;
}

static void require_same_bits(const struct trial *trial) {
    require(memcmp((void *)&trial->alone, (void *)&trial->together, sizeof(struct outcome)) == 0,
            "same bits");
}

static void run_alone(struct stepper *stepper, struct trial *trials) {
    for (struct trial *trial = trials; trial < trials + request_count; trial++) {
        submit(stepper, trial, &trial->alone);
        while (!request_has_ended(trial->request))
            stepper_run(stepper);
        retire(stepper, trial, ERROR_NONE);
    }
}

static int place_in_queue(const struct scheduler *scheduler, const struct sequence *sequence) {
    int place = 0;
    for (const struct sequence *at = TAILQ_FIRST(&scheduler->queue); at != sequence;
         at = TAILQ_NEXT(at, link))
        place++;
    return place;
}

static void run_checked_step(struct stepper *stepper) {
    const struct scheduler *scheduler = &stepper->scheduler;
    const struct sequence *placed[MAX_SEQUENCES], *at = TAILQ_FIRST(&scheduler->queue);
    int count = 0, slots = scheduler->plan->max_num_seqs;
    for (; at && count < slots; at = TAILQ_NEXT(at, link))
        placed[count++] = at;
    require(decoder_buffers.memory != NULL, "the decoder's buffers are found");
    poison(scheduler->model->backend, decoder_buffers.memory, decoder_buffers.bytes);
    memset(stepper->rows, 0xFF, scheduler->plan->max_num_batched_tokens * sizeof *stepper->rows);
    memset(stepper->spans, 0xFF, slots * sizeof *stepper->spans);
    stepper_run(stepper);
    for (int i = 0; i < count; i++)
        require(placed[i]->computed < placed[i]->request->spec.prompt->row_count ||
                    place_in_queue(scheduler, placed[i]) < slots,
                "a stream that keeps its pages keeps its turn");
    for (at = TAILQ_FIRST(&scheduler->queue); at && TAILQ_NEXT(at, link); at = TAILQ_NEXT(at, link))
        require(at->page_count > 0 || TAILQ_NEXT(at, link)->page_count == 0,
                "those that hold pages are the front of the queue");
    int under_way = 0;
    for (const struct encoding *encoding = TAILQ_FIRST(&scheduler->images.encodings); encoding;
         encoding = TAILQ_NEXT(encoding, link))
        under_way += !encoding->is_ready && encoding->features;
    require(under_way <= 1, "pictures that wait take no memory");
}

static void run_together(struct stepper *stepper, struct trial *trials) {
    int submitted = 0, ended = 0, compared = 0, preempted = 0;
    if (below(2))
        stepper->picker.room = 1 + below(8); // so that results come in pieces
    stepper->drafter.row_cost = 0.01;        // so that it drafts wherever it may
    has_padded = false;
    for (int step = 0; ended < request_count; step++) {
        require(step < MAX_STEPS, "every request ends");
        for (; submitted < request_count && below(2); submitted++)
            submit(stepper, &trials[submitted], &trials[submitted].together);
        run_checked_step(stepper);
        for (int i = 0; i < submitted; i++) {
            struct request *request = trials[i].request;
            if (!request)
                continue;
            preempted += request->sequences[0].is_queued && request->sequences[0].page_count == 0 &&
                         sequence_sampled_count(&request->sequences[0]) > 0;
            bool has_ended = request_has_ended(request);
            if (has_ended)
                require_same_bits(&trials[i]);
            compared += has_ended;
            if (has_ended || (i % 6 == 5 && request->sequences[0].page_count > 0 && below(3) == 0)) {
                retire(stepper, &trials[i], ERROR_NONE);
                ended++;
            }
        }
    }
    const struct draft_counts *drafts = &stepper->drafter.counts;
    printf("{\"compared\": %d, \"preempted\": %d, \"padded\": %d, \"accepted\": %lld, \"rejected\": %lld}\n",
           compared, preempted, has_padded, (long long)drafts->accepted[0],
           (long long)(drafts->drafts - drafts->accepted[0]));
}

// Submits all trials at once, and runs until each has ended as `expected` says.
static void run_to_ends(struct stepper *stepper, struct trial *trials,
                        enum error_kind (*expected)(const struct trial *)) {
    for (int i = 0; i < request_count; i++) {
        trials[i].spec.max_tokens = MIN(trials[i].spec.max_tokens, 3);
        submit(stepper, &trials[i], &trials[i].together);
    }
    for (int step = 0, ended = 0; ended < request_count; step++) {
        require(step < MAX_STEPS, "every request ends");
        stepper_run(stepper);
        for (struct trial *trial = trials; trial < trials + request_count; trial++) {
            if (trial->request && request_has_ended(trial->request)) {
                retire(stepper, trial, expected(trial));
                ended++;
            }
        }
    }
}

static enum error_kind pictures_fail(const struct trial *trial) {
    return trial->prompt.media_count ? ERROR_MEMORY : ERROR_NONE;
}

static enum error_kind all_fail(const struct trial *trial) {
    (void)trial;
    return ERROR_DEVICE;
}

static void run_into_failures(struct stepper *stepper, struct trial *trials) {
    alloc_limit = 0;
    run_to_ends(stepper, trials, pictures_fail);
    alloc_limit = INT64_MAX;
    stepper_run(stepper);

    waits_left = stepper->picker.backend->ops->is_device; // which has yet to wait for the idle step
    run_to_ends(stepper, trials, all_fail);
    waits_left = INT64_MAX;
    run_to_ends(stepper, trials, all_fail);
}

static void run(const struct model *model, struct engine_options options, int pages, struct trial *trials,
                void (*body)(struct stepper *, struct trial *)) {
    struct head_shape shape = decoder_head_shape(&model->config.decoder);
    options.kv_cache_memory_bytes =
        pages * model->config.decoder.layers * model->backend->ops->page_bytes(&shape);
    options.device = device;
    options.max_num_batched_tokens = options.max_num_batched_tokens ? options.max_num_batched_tokens : 256;
    struct engine_plan plan;
    struct stepper stepper;
    require(engine_make_plan(&model->config, &options, &plan, &err), "the plan");
    plan.image_cache_bytes = MIN(plan.image_cache_bytes, 2 << 20); // room for two of the pictures
    decoder_buffers.bytes =
        decoder_state_bytes(&model->config.decoder, model->backend->ops, plan.max_num_batched_tokens);
    decoder_buffers.memory = NULL;
    require(stepper_init(&stepper, model, &plan, &options, &err), "the stepper");
    body(&stepper, trials);
    require(kv_pool_available(stepper.scheduler.pages) == pages, "every page returns");
    stepper_free(&stepper);
    require(TAILQ_EMPTY(&stepper.scheduler.images.encodings), "every encoding returns");
}

// The scheduler slices an encoding by these costs, so free blocks would all run in one step.
static void check_tower_costs(const struct model *model, const struct pixels *pixels) {
    struct token_grid grid = token_grid_of(&model->config.tower, pixels);
    float *features =
        backend_alloc_floats(model->backend, token_grid_count(grid) * tower_feature_width(&model->config));
    struct tower_job *job = features ? tower_job_create(model, grid, features, &err) : NULL;
    require(job != NULL, "the tower's job");
    double total = 0;
    while (!tower_job_is_done(job)) {
        double cost = tower_job_run(job, pixels, NULL, 0);
        require(cost > 0, "every block of the tower has a cost");
        total += cost;
    }
    require(total == tower_cost(&model->config.tower, grid), "the blocks' costs add up to the tower's");
    tower_job_destroy(job);
    model->backend->ops->free(model->backend, features);
}

static struct backend *create_backend(const char *name) {
    static struct ops ops;
    bool is_ahead = strcmp(name, "ahead") == 0;
    struct engine_options options = {};
    require(is_ahead || strcmp(name, "cpu") == 0 || strcmp(name, "cuda") == 0, "the device has a known name");
    require(engine_choose_device(&options, is_ahead ? "cpu" : name, NULL, &err), "the device is found");
    device = options.device;
    plain_ops = plan_find_ops(&options, &err);
    struct backend *backend = plain_ops ? plan_create_backend(plain_ops, 1, &err) : NULL;
    require(backend != NULL, "the back end");
    ops = *plain_ops;
    ops.is_device |= is_ahead;
    ops.alloc = alloc_poisoned;
    ops.wait = wait_or_fail;
    ops.attend = attend_watched;
    backend->ops = &ops;
    return backend;
}

int main(int argc, char **argv) {
    static struct model_config config;
    static struct trial trials[MAX_REQUESTS];
    static struct prompt_media pictures[PICTURES];
    static uint8_t rgb[PICTURES][160 * 160 * 3];
    require(argc >= 3 && argc <= 5 && config_load(argv[1], &config, &err), "the config loads");
    random_state = strtoull(argv[2], NULL, 10);
    request_count = argc > 4 ? (int)strtol(argv[4], NULL, 10) : MAX_REQUESTS;
    require(request_count > 0 && request_count <= MAX_REQUESTS, "the number of requests is in range");
    struct backend *backend = create_backend(argc > 3 ? argv[3] : "cpu");
    struct model *model = model_open(argv[1], &config, &err);
    require(model && model_pack(model, backend, 0, NULL, &err), "the model loads");

    int side = config.tower.patch * config.tower.merge;
    for (int i = 0; i < PICTURES; i++) {
        for (size_t j = 0; j < sizeof rgb[i]; j++)
            rgb[i][j] = (uint8_t)below(256);
        pictures[i] = (struct prompt_media){{1, 3 * side, 5 * side, rgb[i]}, .digest = {{(uint8_t)(i + 1)}}};
    }
    check_tower_costs(model, &pictures[0].pixels);
    for (int i = 0; i < request_count; i++)
        make_trial(&trials[i], &pictures[below(PICTURES)], &config.tower);

    run(model, (struct engine_options){.no_prefix_caching = true, .drafts.is_off = true}, 32, trials,
        run_alone);
    const int budgets[] = {1, 3, 7, 32, 200};
    struct engine_options tight = {.max_num_batched_tokens = budgets[random_state % COUNT_OF(budgets)]};
    tight.max_num_seqs = 1 + below(MAX_SEQUENCES);
    run(model, tight, (int)ceil_div(MAX_ROWS + MAX_TOKENS, PAGE_TOKENS) + below(6), trials, run_together);
    run(model, (struct engine_options){.max_num_seqs = MAX_SEQUENCES}, 7, trials, run_together); // crowded
    // With pages to spare, it is turns that run short.
    run(model, (struct engine_options){.max_num_seqs = 3}, 64, trials, run_together);
    run(model, (struct engine_options){}, 64, trials, run_into_failures);
    model_destroy(model);
    backend_destroy(backend);
    return 0;
}
