#include "train/budget.h"

#include <math.h>

#include "engine/plan.h"
#include "model/decoder.h"
#include "model/tower.h"
#include "ops/cpu/cpu.h"
#include "ops/cuda/cuda.h"

// Rows that the learner runs at once. They bear on the order of a gradient's sums, so they never depend on
// the memory that is free.
enum {
    CPU_LEARNER_ROWS = 1024,
    GPU_LEARNER_ROWS = 8192,
};

static int64_t fixed_bytes(const struct budget *budget) {
    return budget->engine.weight_bytes + budget->trainable.device_bytes + budget->scratch_bytes +
           (budget->ops->is_device ? 0 : budget->picture_bytes);
}

// Of this batch and the next, as if their rows were of the mean length, and all of it video.
static int64_t picture_bytes(const struct train_settings *settings, const struct dataset_summary *rows) {
    const struct tower_config *tower = &settings->rows.prompts->config->tower;
    int64_t side = (int64_t)tower->patch * tower->merge;
    return 2 * MIN(settings->batch_size, rows->count) *
           MIN(rows->media_tokens, ceil_div(rows->tokens, rows->count)) * side * side * 3 *
           tower->temporal_patch;
}

// The largest picture's job, and the features that a step's rows and the idle cache hold.
static int64_t plan_encoding(struct budget *budget, const struct model_config *config, int64_t prompts) {
    struct engine_plan *plan = &budget->engine;
    int64_t tokens = budget->learner.media_tokens;
    if (tokens == 0)
        return 0;
    int64_t token_bytes = tower_feature_width(config) * (int64_t)sizeof(float);
    int side = (int)ceil(sqrt((double)budget->learner.slice_tokens));
    plan->image_cache_bytes = MIN(plan->image_cache_bytes, prompts * tokens * token_bytes);
    return tower_job_bytes(config, budget->ops, (struct token_grid){1, side, side}) +
           plan->image_cache_bytes +
           MIN(2 * tokens + plan->max_num_batched_tokens, prompts * tokens) * token_bytes;
}

// The KV cache holds all that can run at once if there is room, and always the longest sequence.
static void plan_rollouts(struct budget *budget, const struct train_settings *settings,
                          const struct dataset_summary *rows) {
    const struct model_config *config = settings->rows.prompts->config;
    struct engine_plan *plan = &budget->engine;
    int64_t prompts = MIN(ceil_div(settings->batch_size, MAX(budget->ops->replicas, 1)), plan->max_num_seqs);
    plan->activation_bytes =
        decoder_state_bytes(&config->decoder, budget->ops, plan->max_num_batched_tokens) +
        plan_encoding(budget, config, prompts);
    if (!settings->engine->kv_cache_memory_bytes) {
        int64_t page_bytes = plan->kv_bytes / (plan->kv_tokens / PAGE_TOKENS);
        int64_t replies = MIN(prompts * settings->grpo->group_size, plan->max_num_seqs);
        int64_t reply_tokens = MIN(settings->grpo->max_tokens, plan->max_model_len);
        int64_t wanted = prompts * ceil_div(rows->longest_prompt, PAGE_TOKENS) +
                         replies * (ceil_div(reply_tokens, PAGE_TOKENS) + 1);
        int64_t spare = plan->machine_bytes - fixed_bytes(budget) - plan->activation_bytes;
        int64_t room = (budget->ops->is_device ? spare : spare / 2) / page_bytes;
        int64_t pages = MAX(MIN(wanted, room), ceil_div(plan->max_model_len, PAGE_TOKENS));
        plan->kv_tokens = pages * PAGE_TOKENS;
        plan->kv_bytes = pages * page_bytes;
    }
    budget->rollout_bytes = plan->activation_bytes + plan->kv_bytes;
}

static struct learner_limits plan_learner(const struct budget *budget, const struct train_settings *settings,
                                          const struct dataset_summary *rows) {
    int64_t longest = budget->engine.max_model_len, asked = settings->engine->max_num_batched_tokens;
    int64_t replies = settings->grpo ? settings->grpo->group_size : 1;
    int64_t batch_rows = budget->ops->is_device ? GPU_LEARNER_ROWS : CPU_LEARNER_ROWS;
    batch_rows = MIN(batch_rows, MIN(settings->batch_size * replies, batch_rows) * longest);
    return (struct learner_limits){
        .batch_rows = asked ? asked : batch_rows,
        .sequence_rows = longest,
        .media_tokens = rows->media_tokens,
        .slice_tokens = rows->slice_tokens,
        .trains_tower = budget->trainable.trains_tower,
    };
}

// A split product's backward pass has a partial gradient of its input, others' pieces of that, and its own
// columns of the outputs' gradient. The MLP's are the widest.
static int64_t rank_buffer_bytes(const struct budget *budget, const struct model_config *config) {
    int64_t ranks = budget->ops->ranks, width = MAX(config->decoder.mlp_hidden, config->decoder.hidden);
    return ranks > 1 ? budget->learner.batch_rows * (2 * width + 2 * width / ranks) * (int64_t)sizeof(float)
                     : 0;
}

// The final weights and any one checkpoint with its moments, as if a model's tensors all had 16 bits.
static int64_t saved_bytes(const struct budget *budget, const struct train_settings *settings) {
    int64_t trained = budget->trainable.parameters * (int64_t)sizeof(float);
    int64_t weights = settings->weights.lora_rank ? trained : 2 * budget->engine.parameters;
    return weights + (settings->save_every ? weights + 2 * trained : 0);
}

bool budget_make(struct budget *budget, const struct train_settings *settings,
                 const struct dataset_summary *rows, struct error *err) {
    const struct model_config *config = settings->rows.prompts->config;
    struct engine_options options = *settings->engine;
    options.max_model_len = MIN(rows->longest_prompt + (settings->grpo ? settings->grpo->max_tokens : 0),
                                settings->rows.prompts->max_tokens);
    *budget = (struct budget){.ops = plan_find_ops(&options, err)};
    if (!budget->ops || !engine_make_plan(config, &options, &budget->engine, err) ||
        !trainable_measure(settings->folder, config, budget->ops, &settings->weights, &budget->trainable,
                           err))
        return false;

    bool is_device = budget->ops->is_device;
    budget->scratch_bytes =
        is_device ? cuda_scratch_bytes(settings->engine->quant) : cpu_scratch_bytes(budget->engine.threads);
    budget->picture_bytes = picture_bytes(settings, rows);
    budget->learner = plan_learner(budget, settings, rows);
    budget->scratch_bytes += rank_buffer_bytes(budget, config);
    budget->learner_bytes = learner_bytes(config, budget->ops, &budget->learner);
    if (settings->grpo)
        plan_rollouts(budget, settings, rows);
    budget->total_bytes = fixed_bytes(budget) + MAX(budget->rollout_bytes, budget->learner_bytes);
    budget->saved_bytes = saved_bytes(budget, settings);
    if (is_device)
        budget->host_bytes =
            budget->engine.offloaded_bytes + budget->trainable.host_bytes + budget->picture_bytes;
    return true;
}

static void list_remedies(struct buffer *text, const struct budget *budget,
                          const struct train_settings *settings) {
    const struct trainable_options *weights = &settings->weights;
    bool is_device = budget->ops->is_device, is_full = weights->lora_rank == 0;
    bool rollouts_bind = budget->rollout_bytes > budget->learner_bytes;
    const struct {
        bool applies;
        const char *text;
    } remedies[] = {
        {is_full, "train an adapter (--lora-rank 16)"},
        {is_device && !weights->offload_optimizer, "add --offload-optimizer"},
        {is_device && is_full && weights->has_reference && !weights->offload_reference,
         "add --offload-reference"},
        {!is_device && is_full && weights->has_reference, "set --kl-coef 0"},
        {budget->trainable.trains_tower, "add --freeze-vision and --freeze-aligner"},
        {settings->engine->float32, "leave out --dtype float32"},
        {!is_full && !settings->engine->float32 && settings->engine->quant != QUANT_Q4, "use --quant q4"},
        {budget->learner.media_tokens > 0, "lower --max-pixels"},
        {settings->grpo != NULL, "lower --max-tokens"},
        {rollouts_bind && settings->engine->kv_cache_memory_bytes, "lower --kv-cache-memory-bytes"},
        {true, "lower --max-num-batched-tokens"},
        {true, "leave out long rows (--max-prompt-length with --filter-overlong)"},
        {is_device, "raise --gpu-memory-utilization or --cpu-offload-gb"},
    };
    for (size_t i = 0; i < COUNT_OF(remedies); i++)
        if (remedies[i].applies)
            buffer_printf(text, "%s, ", remedies[i].text);
}

bool budget_check(const struct budget *budget, const struct train_settings *settings, struct error *err) {
    const struct engine_plan *plan = &budget->engine;
    if (budget->host_bytes > plan->host_bytes)
        return fail(err, ERROR_MEMORY,
                    "the run does not fit: it needs %.2f GB on the host, and this process may use %.2f GB; "
                    "offload less, lower --batch-size, or train fewer weights",
                    (double)budget->host_bytes / 1e9, (double)plan->host_bytes / 1e9);
    if (budget->total_bytes <= plan->machine_bytes)
        return true;
    struct buffer remedies = {};
    list_remedies(&remedies, budget, settings);
    error_set(
        err, ERROR_MEMORY,
        "the run does not fit: it needs %.2f GB, and qvl may use %.2f GB of %s; %sor pick a smaller model",
        (double)budget->total_bytes / 1e9, (double)plan->machine_bytes / 1e9,
        budget->ops->is_device ? "the GPU" : "this machine", buffer_string(&remedies));
    buffer_free(&remedies);
    return false;
}

json_t *budget_describe(const struct budget *budget) {
    const struct engine_plan *plan = &budget->engine;
    const struct trainable_size *trainable = &budget->trainable;
    const struct {
        const char *name;
        int64_t value;
    } figures[] = {
        {"parameters", plan->parameters},
        {"trained_parameters", trainable->parameters},
        {"weight_bytes", plan->weight_bytes + plan->offloaded_bytes + trainable->live_bytes},
        {"gradient_bytes", trainable->gradient_bytes},
        {"optimizer_bytes", trainable->optimizer_bytes},
        {"reference_bytes", trainable->reference_bytes},
        {"scratch_bytes", budget->scratch_bytes},
        {"picture_bytes", budget->picture_bytes},
        {"backward_bytes", budget->learner_bytes},
        {"rollout_bytes", budget->rollout_bytes},
        {"kv_tokens", budget->rollout_bytes ? plan->kv_tokens : 0},
        {"total_bytes", budget->total_bytes},
        {"machine_bytes", plan->machine_bytes},
        {"host_bytes", budget->host_bytes},
        {"host_machine_bytes", plan->host_bytes},
    };
    json_t *object = json_pack("{ss}", "device", budget->ops->is_device ? "cuda" : "cpu");
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        object = with_member(object, figures[i].name, json_integer(figures[i].value));
    return object;
}
