#include "engine/plan.h"

#include <math.h>
#include <stdio.h>

#include "base/machine.h"
#include "model/decoder.h"
#include "model/tower.h"
#include "ops/cpu/cpu.h"
#include "ops/cuda/cuda.h"

enum {
    // Products gain nothing from more rows on a CPU, and running streams wait for the whole step.
    CPU_BATCHED_TOKENS = 256,
    CPU_SEQUENCES = 64,
    GPU_BATCHED_TOKENS = 8192,
    GPU_SEQUENCES = 256,
    LEAST_PLANNED_PIXELS = 1 << 20,
    LEAST_DEFAULT_KV_TOKENS = 2048,
    MAX_THREADS = 1024,
    MAX_BATCH = 1 << 20,
    MAX_PAGES = 1 << 22,
};

static constexpr int64_t IMAGE_CACHE_BYTES = (int64_t)256 << 20;
static constexpr int64_t GIB = (int64_t)1 << 30;
static constexpr double DEFAULT_GPU_SHARE = 0.9;

static bool check_range(const char *flag, int64_t value, int64_t most, struct error *err) {
    if (value >= 0 && value <= most)
        return true;
    return fail(err, ERROR_INVALID, "%s is %lld, but can be from 1 to %lld", flag, (long long)value,
                (long long)most);
}

static int64_t feature_bytes(const struct model_config *config, int64_t tokens) {
    return config->has_tower ? tokens * tower_feature_width(config) * (int64_t)sizeof(float) : 0;
}

// Encoding a picture of `pixels`, or the largest that the checkpoint allows if that is smaller.
static int64_t tower_bytes(const struct model_config *config, const struct ops *ops, int64_t pixels) {
    if (!config->has_tower)
        return 0;
    int side = (int)ceil(sqrt((double)MIN(pixels, config->processor.image_max_pixels)) / config->tower.patch /
                         config->tower.merge);
    struct token_grid grid = {1, side, side};
    return tower_job_bytes(config, ops, grid) + feature_bytes(config, token_grid_count(grid));
}

static int64_t fixed_bytes(const struct engine_plan *plan) {
    return plan->weight_bytes + plan->activation_bytes + plan->image_cache_bytes;
}

// What the steps of planning share.
struct planner {
    struct engine_plan *plan;
    const struct model *model;
    const struct engine_options *options;
    const struct ops *ops;
    int64_t length;      // of the longest sequence that is asked for, or that the model allows
    int64_t page_bytes;  // for all layers
    int64_t least_pages; // that the pool is planned with, whatever the memory
};

// Both return the number of pages that the memory allows.
static int64_t plan_cpu(const struct planner *planner) {
    struct engine_plan *plan = planner->plan;
    plan->activation_bytes +=
        cpu_scratch_bytes(plan->threads) + tower_bytes(&planner->model->config, planner->ops, INT64_MAX);
    // Half of what is left, and no more than can be used.
    return MIN((plan->machine_bytes - fixed_bytes(plan)) / 2 / planner->page_bytes,
               ceil_div(planner->length, PAGE_TOKENS) * plan->max_num_seqs +
                   ceil_div(LEAST_DEFAULT_KV_TOKENS, PAGE_TOKENS));
}

// The least whole GiB to offload that take `excess` bytes off the device, or 0 if there is none.
static int64_t find_fitting_offload(const struct planner *planner, int64_t excess) {
    int64_t room = planner->plan->weight_bytes - excess;
    int64_t most = ceil_div(model_measure(planner->model, planner->ops, INT64_MAX).offloaded_bytes, GIB);
    for (int64_t gb = 1; gb <= most; gb++)
        if (model_measure(planner->model, planner->ops, gb * GIB).device_bytes <= room)
            return gb;
    return 0;
}

static int64_t plan_gpu(const struct planner *planner, const struct cuda_device *gpu) {
    struct engine_plan *plan = planner->plan;
    const struct engine_options *options = planner->options;
    const struct model_config *config = &planner->model->config;
    snprintf(plan->gpu_name, sizeof plan->gpu_name, "%s", gpu->name);

    // The margin is for what the driver, graphs and cuBLASLt take later, and for the adapters' loader.
    int64_t margin = MIN(GIB, gpu->total_bytes / 16);
    double share = options->kv_cache_memory_bytes        ? 1
                   : options->gpu_memory_utilization > 0 ? options->gpu_memory_utilization
                                                         : DEFAULT_GPU_SHARE;
    plan->host_bytes = plan->machine_bytes;
    plan->machine_bytes = MAX(MIN((int64_t)(share * (double)gpu->total_bytes), gpu->free_bytes - margin), 0);

    // There is always room for a modest picture. Larger ones, and the features of a whole step's rows, get
    // up to a third of what is spare, so that a small card keeps a KV cache.
    int64_t modest = tower_bytes(config, planner->ops, LEAST_PLANNED_PIXELS);
    int64_t largest =
        tower_bytes(config, planner->ops, INT64_MAX) + feature_bytes(config, plan->max_num_batched_tokens);
    plan->activation_bytes += cuda_scratch_bytes(options->quant) + modest;
    int64_t spare = plan->machine_bytes - fixed_bytes(plan) - planner->least_pages * planner->page_bytes;
    if (spare >= 0)
        plan->activation_bytes += MIN(largest - modest, spare / 3);
    else
        plan->fitting_offload_gb = find_fitting_offload(planner, -spare);
    return (plan->machine_bytes - fixed_bytes(plan)) / planner->page_bytes;
}

static bool plan_kv(const struct planner *planner, int64_t pages, struct error *err) {
    struct engine_plan *plan = planner->plan;
    const struct engine_options *options = planner->options;
    int64_t page_bytes = planner->page_bytes;
    if (options->kv_cache_memory_bytes || pages < planner->least_pages)
        pages = planner->least_pages;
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
    plan->max_model_len = MIN(planner->length, plan->kv_tokens);
    return true;
}

// Every split product's outputs are gathered, and so are attention's. The stream and the logits are floats.
static int64_t exchanged_bytes(const struct decoder_config *config, const struct ops *ops) {
    int64_t narrow = 0, floats = config->vocab_size;
    for (int i = 0; i < config->layers; i++) {
        narrow += (int64_t)2 * (config->heads + config->kv_heads) * config->head_dim;
        narrow += config->is_sparse[i] ? config->experts_per_token * (config->expert_hidden + config->hidden)
                                       : config->mlp_hidden;
        floats += config->is_sparse[i] ? config->hidden : 2 * config->hidden;
    }
    return narrow * dtype_bytes(ops->narrow_type) + floats * (int64_t)sizeof(float);
}

static bool plan_memory(struct engine_plan *plan, const struct model *model, const struct ops *ops,
                        const struct engine_options *options, struct error *err) {
    const struct decoder_config *config = &model->config.decoder;
    struct model_size size = model_measure(model, ops, options->offload_bytes);
    plan->parameters = size.parameters;
    plan->weight_bytes = size.device_bytes;
    plan->offloaded_bytes = size.offloaded_bytes;
    plan->exchanged_bytes = plan->ranks > 1 ? exchanged_bytes(config, ops) : 0;
    plan->activation_bytes = decoder_state_bytes(config, ops, plan->max_num_batched_tokens);

    struct head_shape shape = decoder_head_shape(config), own = slice_heads(&shape, 0, plan->ranks).shape;
    if (plan->ranks > 1) // attention works on two copies of a rank's heads
        plan->activation_bytes += (int64_t)plan->max_num_batched_tokens * 2 * (own.heads + 2 * own.kv_heads) *
                                  own.head_dim * (int64_t)sizeof(float);

    struct planner planner = {plan,
                              model,
                              options,
                              ops,
                              .length =
                                  options->max_model_len ? options->max_model_len : config->max_positions,
                              .page_bytes = config->layers * ops_page_bytes(ops, &shape)};
    planner.least_pages =
        options->kv_cache_memory_bytes
            ? options->kv_cache_memory_bytes / planner.page_bytes
            : ceil_div(options->max_model_len ? planner.length : LEAST_DEFAULT_KV_TOKENS, PAGE_TOKENS);
    if (!ops->is_device)
        return plan_kv(&planner, plan_cpu(&planner), err);
    struct cuda_device gpu = options->cluster ? cluster_room(options->cluster).gpu : (struct cuda_device){};
    if (options->planned_gpu_bytes)
        gpu = (struct cuda_device){"planned for", .total_bytes = options->planned_gpu_bytes,
                                   .free_bytes = options->planned_gpu_bytes};
    return (gpu.total_bytes > 0 || cuda_find_device(&gpu, err)) &&
           plan_kv(&planner, plan_gpu(&planner, &gpu), err);
}

bool engine_make_plan(const struct model_config *config, const struct engine_options *options,
                      struct engine_plan *plan, struct error *err) {
    const struct ops *ops = plan_find_ops(options, err);
    if (!ops || !check_range("--threads", options->threads, MAX_THREADS, err) ||
        !check_range("--max-model-len", options->max_model_len, config->decoder.max_positions, err) ||
        !check_range("--max-num-seqs", options->max_num_seqs, MAX_BATCH, err) ||
        !check_range("--max-num-batched-tokens", options->max_num_batched_tokens, MAX_BATCH, err))
        return false;

    struct machine machine = machine_probe("");
    if (options->cluster)
        machine = (struct machine){cluster_room(options->cluster).threads,
                                   cluster_room(options->cluster).memory_bytes};

    int sequences = ops->is_device ? GPU_SEQUENCES : CPU_SEQUENCES;
    int tokens = ops->is_device ? GPU_BATCHED_TOKENS : CPU_BATCHED_TOKENS;
    *plan = (struct engine_plan){
        .ranks = MAX(ops->ranks, 1),
        .replicas = MAX(ops->replicas, 1),

        .kernel_tier = ops->is_device ? NULL : cpu_find_tier(options->kernel_tier, err)->name,
        .threads = options->threads ? options->threads : MIN(machine.threads, MAX_THREADS),
        .max_num_seqs = options->max_num_seqs ? options->max_num_seqs : sequences,
        .max_num_batched_tokens = options->max_num_batched_tokens ? options->max_num_batched_tokens : tokens,
        .image_cache_bytes = config->has_tower && !options->no_prefix_caching ? IMAGE_CACHE_BYTES : 0,
        .machine_bytes = machine.memory_bytes,
    };
    // A GPU holds the embedding in the checkpoint's type. Loading reports what is wrong with the weights.
    struct model *model = ops->is_device && options->folder ? model_open(options->folder, config, err) : NULL;
    if (!model)
        model = model_describe(config, err);
    if (model)
        model_quantise(model, options->quant);
    bool ok = model && plan_memory(plan, model, ops, options, err);
    model_destroy(model);
    return ok;
}

// All of a GPU's plan is taken at the start.
static bool check_gpu_fit(const struct engine_plan *plan, const struct engine_options *options,
                          struct error *err) {
    if (plan->offloaded_bytes > plan->host_bytes)
        return fail(
            err, ERROR_MEMORY,
            "the offloaded layers need %.1f GB, and this process may use %.1f GB; lower --cpu-offload-gb",
            (double)plan->offloaded_bytes / 1e9, (double)plan->host_bytes / 1e9);
    if (fixed_bytes(plan) + plan->kv_bytes <= plan->machine_bytes)
        return true;
    char offload[64] = "";
    if (plan->fitting_offload_gb)
        snprintf(offload, sizeof offload, "use --cpu-offload-gb %lld, ", (long long)plan->fitting_offload_gb);
    return fail(
        err, ERROR_MEMORY,
        "the model does not fit the GPU: its weights need %.1f GB, activations %.1f GB and the KV cache "
        "%.1f GB, and qvl may use %.1f GB of the %s; %s%slower %s, or use --device cpu",
        (double)plan->weight_bytes / 1e9, (double)(fixed_bytes(plan) - plan->weight_bytes) / 1e9,
        (double)plan->kv_bytes / 1e9, (double)plan->machine_bytes / 1e9, plan->gpu_name, offload,
        options->kv_cache_memory_bytes ? "" : "raise --gpu-memory-utilization, ",
        options->kv_cache_memory_bytes ? "--kv-cache-memory-bytes"
        : options->max_model_len       ? "--max-model-len"
                                       : "--max-num-batched-tokens");
}

// The pools are bounds that few runs reach, so only what is certain, or was asked for, is refused.
bool plan_check_fit(const struct engine_plan *plan, const struct engine_options *options, struct error *err) {
    if (options->device == DEVICE_CUDA)
        return check_gpu_fit(plan, options, err);
    double machine = (double)plan->machine_bytes / 1e9, weights = (double)plan->weight_bytes / 1e9;
    if (plan->weight_bytes > plan->machine_bytes)
        return fail(err, ERROR_MEMORY, "the weights need %.1f GB, and this process may use %.1f GB; %s",
                    weights, machine,
                    options->float32             ? "leave out --dtype float32, or pick a smaller model"
                    : options->quant != QUANT_Q4 ? "use --quant q4, or pick a smaller model"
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
