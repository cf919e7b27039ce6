#include "engine/plan.h"

#include <math.h>

#include "base/machine.h"
#include "model/decoder.h"
#include "model/tower.h"
#include "ops/cpu/cpu.h"

enum {
    // Products gain nothing from more rows on a CPU, and running streams wait for the whole step.
    DEFAULT_BATCHED_TOKENS = 256,
    DEFAULT_SEQUENCES = 64,
    LEAST_DEFAULT_KV_TOKENS = 2048,
    MAX_THREADS = 1024,
    MAX_BATCH = 1 << 20,
    MAX_PAGES = 1 << 22,
};

#define IMAGE_CACHE_BYTES ((int64_t)256 << 20)

const struct ops *plan_find_ops(const struct engine_options *options, struct error *err) {
    const struct cpu_tier *tier = cpu_find_tier(options->kernel_tier, err);
    return !tier ? NULL : options->float32 ? tier->float32 : tier->int16;
}

static bool check_range(const char *flag, int64_t value, int64_t most, struct error *err) {
    if (value >= 0 && value <= most)
        return true;
    return fail(err, ERROR_INVALID, "%s is %lld, but can be from 1 to %lld", flag, (long long)value,
                (long long)most);
}

// Encoding the largest picture that the checkpoint allows.
static int64_t tower_bytes(const struct model_config *config, const struct ops *ops) {
    if (!config->has_tower)
        return 0;
    int side = (int)ceil(sqrt((double)config->processor.image_max_pixels) / config->tower.patch /
                         config->tower.merge);
    struct token_grid grid = {1, side, side};
    return tower_job_bytes(config, ops, grid) +
           token_grid_count(grid) * tower_feature_width(config) * (int64_t)sizeof(float);
}

static int64_t fixed_bytes(const struct engine_plan *plan) {
    return plan->weight_bytes + plan->activation_bytes + plan->image_cache_bytes;
}

static bool plan_kv(struct engine_plan *plan, const struct decoder_config *config, const struct ops *ops,
                    const struct engine_options *options, struct error *err) {
    struct head_shape shape = decoder_head_shape(config);
    int64_t page_bytes = config->layers * ops->page_bytes(&shape);
    int64_t length = options->max_model_len ? options->max_model_len : config->max_positions;
    int64_t pages = options->kv_cache_memory_bytes / page_bytes;
    if (!options->kv_cache_memory_bytes) {
        // Half of what is left, or what an asked-for length needs, and no more than can be used.
        int64_t least = options->max_model_len ? length : LEAST_DEFAULT_KV_TOKENS;
        pages = MAX((plan->machine_bytes - fixed_bytes(plan)) / 2 / page_bytes, ceil_div(least, PAGE_TOKENS));
        pages = MIN(pages, ceil_div(length, PAGE_TOKENS) * plan->max_num_seqs +
                               ceil_div(LEAST_DEFAULT_KV_TOKENS, PAGE_TOKENS));
    }
    pages = MIN(pages, MAX_PAGES);
    int64_t needed = ceil_div(MAX(options->max_model_len, 1), PAGE_TOKENS);
    if (pages < needed)
        return fail(
            err, ERROR_INVALID,
            "the KV cache holds %lld tokens, and %lld need %lld bytes; raise --kv-cache-memory-bytes%s",
            (long long)(pages * PAGE_TOKENS), (long long)(needed * PAGE_TOKENS),
            (long long)(needed * page_bytes), options->max_model_len ? " or lower --max-model-len" : "");
    plan->kv_tokens = pages * PAGE_TOKENS;
    plan->kv_bytes = pages * page_bytes;
    plan->max_model_len = MIN(length, plan->kv_tokens);
    return true;
}

bool engine_make_plan(const struct model_config *config, const struct engine_options *options,
                      struct engine_plan *plan, struct error *err) {
    const struct ops *ops = plan_find_ops(options, err);
    struct model_size size;
    if (!ops || !check_range("--threads", options->threads, MAX_THREADS, err) ||
        !check_range("--max-model-len", options->max_model_len, config->decoder.max_positions, err) ||
        !check_range("--max-num-seqs", options->max_num_seqs, MAX_BATCH, err) ||
        !check_range("--max-num-batched-tokens", options->max_num_batched_tokens, MAX_BATCH, err) ||
        !model_measure(config, ops, &size, err))
        return false;

    struct machine machine = machine_probe("");
    *plan = (struct engine_plan){
        .kernel_tier = cpu_find_tier(options->kernel_tier, err)->name,
        .threads = options->threads ? options->threads : MIN(machine.threads, MAX_THREADS),
        .max_num_seqs = options->max_num_seqs ? options->max_num_seqs : DEFAULT_SEQUENCES,
        .max_num_batched_tokens =
            options->max_num_batched_tokens ? options->max_num_batched_tokens : DEFAULT_BATCHED_TOKENS,
        .parameters = size.parameters,
        .weight_bytes = size.packed_bytes,
        .image_cache_bytes = config->has_tower && !options->no_prefix_caching ? IMAGE_CACHE_BYTES : 0,
        .machine_bytes = machine.memory_bytes,
    };
    plan->activation_bytes = cpu_scratch_bytes(plan->threads) +
                             decoder_state_bytes(&config->decoder, plan->max_num_batched_tokens) +
                             tower_bytes(config, ops);
    return plan_kv(plan, &config->decoder, ops, options, err);
}

// The pools are bounds that few runs reach, so only what is certain, or was asked for, is refused.
bool plan_check_fit(const struct engine_plan *plan, const struct engine_options *options, struct error *err) {
    double machine = (double)plan->machine_bytes / 1e9, weights = (double)plan->weight_bytes / 1e9;
    if (plan->weight_bytes > plan->machine_bytes)
        return fail(err, ERROR_MEMORY, "the weights need %.1f GB, and this process may use %.1f GB; %s",
                    weights, machine,
                    options->float32 ? "leave out --dtype float32, or pick a smaller model"
                                     : "pick a smaller model");
    bool was_asked = options->max_model_len || options->kv_cache_memory_bytes;
    if (was_asked && plan->weight_bytes + plan->kv_bytes > plan->machine_bytes)
        return fail(
            err, ERROR_MEMORY,
            "the weights need %.1f GB and the KV cache %.1f GB, and this process may use %.1f GB; lower %s",
            weights, (double)plan->kv_bytes / 1e9, machine,
            options->kv_cache_memory_bytes ? "--kv-cache-memory-bytes" : "--max-model-len");
    return true;
}
