// Which device runs the model, and its back end.
#include <stdio.h>
#include <string.h>

#include "engine/plan.h"
#include "ops/cpu/cpu.h"
#include "ops/cuda/cuda.h"

const char *engine_device_name(enum device device) {
    return device == DEVICE_CUDA ? "cuda" : "cpu";
}

static bool has_ranks(const struct engine_options *options) {
    return options->ranks > 1 || options->replicas > 1;
}

static bool choose_kind(struct engine_options *options, const char *asked, const struct reporter *reporter,
                        struct error *err) {
    if (asked ? strcmp(asked, "cuda") == 0 : options->planned_gpu_bytes > 0) {
        struct cuda_device gpu;
        options->device = DEVICE_CUDA;
        if (options->kernel_tier)
            return fail(err, ERROR_INVALID,
                        "--kernel-tier picks CPU kernels, so it cannot go with --device cuda");
        return has_ranks(options) || options->planned_gpu_bytes || cuda_find_device(&gpu, err) ||
               fail_within(err, "--device cuda");
    }
    if (options->planned_gpu_bytes)
        return fail(err, ERROR_INVALID, "--plan-for-gpu cannot go with --device %s", asked);
    // The CPU stays the default until `make gpu-check` has passed on hardware.
    options->device = DEVICE_CPU;
    bool is_chosen = options->kernel_tier || (asked && strcmp(asked, "cpu") == 0);
    if (!is_chosen && cuda_is_present())
        report_notice(reporter, "this machine has a GPU, but qvl runs on the CPU unless given --device cuda");
    return options->offload_bytes == 0 || fail(err, ERROR_INVALID,
                                               "--cpu-offload-gb makes room on a GPU, but the model would "
                                               "run on the CPU; add --device cuda, or leave it out");
}

bool engine_choose_device(struct engine_options *options, const char *asked, const struct reporter *reporter,
                          struct error *err) {
    if (options->quant && options->float32)
        return fail(err, ERROR_INVALID, "--quant rounds the weights, so it cannot go with --dtype float32");
    if (!choose_kind(options, asked, reporter, err))
        return false;
    if (!has_ranks(options))
        return true;
    const struct ops *local = plan_find_ops(options, err);
    if (!local)
        return false;
    struct cluster_options cluster = {
        .ranks = MAX(options->ranks, 1),
        .replicas = MAX(options->replicas, 1),
        .is_cuda = local->is_device,
        .is_float32 = options->float32,
        .threads = options->threads,
        .timeout_s = options->rank_timeout_s > 0 ? options->rank_timeout_s : CLUSTER_TIMEOUT_S,
    };
    if (!local->is_device)
        snprintf(cluster.kernel_tier, sizeof cluster.kernel_tier, "%s",
                 cpu_find_tier(options->kernel_tier, err)->name);
    options->cluster = cluster_create(&cluster, local, err);
    return options->cluster != NULL;
}

const struct ops *plan_find_ops(const struct engine_options *options, struct error *err) {
    if (options->cluster)
        return cluster_ops(options->cluster);

    if (options->device == DEVICE_CUDA) {
        const struct ops *ops = cuda_find_ops(options->float32);
        if (!ops)
            error_set(err, ERROR_UNSUPPORTED, "this qvl was built without CUDA");
        return ops;
    }
    const struct cpu_tier *tier = cpu_find_tier(options->kernel_tier, err);
    return !tier ? NULL : options->float32 ? tier->float32 : tier->int16;
}

struct backend *plan_create_backend(const struct ops *ops, int threads, struct error *err) {
    if (ops->ranks)
        return cluster_create_backend(ops, err);
    return ops->is_device ? cuda_create(ops, threads, err) : cpu_create(ops, threads, err);
}
