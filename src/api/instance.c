#include "api/instance.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

#include "api/export.h"
#include "checkpoint/hub.h"
#include "checkpoint/pixel_defaults.h"
#include "prompt/thinking.h"
#include "text/template.h"
#include "text/tokenizer.h"

enum {
    INTERACTIVE_MAX_PIXELS = 1 << 20 // a phone photo at the checkpoint's limit takes minutes on a CPU
};

static qvl_engine *create(const qvl_options *options) {
    qvl_engine *instance = calloc(1, sizeof *instance);
    json_t *values = json_deep_copy(options->values);
    if (!instance || !values) {
        free(instance);
        json_decref(values);
        return NULL;
    }
    atomic_init(&instance->references, 1);
    instance->options = (qvl_options){.values = values, .callbacks = options->callbacks};
    instance->reporter = export_reporter(&instance->options.callbacks);
    export_text(instance->name, sizeof instance->name, options_served_name(options, 0));
    return instance;
}

void instance_retain(qvl_engine *instance) {
    atomic_fetch_add(&instance->references, 1);
}

void instance_release(qvl_engine *instance) {
    if (!instance || atomic_fetch_sub(&instance->references, 1) > 1)
        return;
    adapters_destroy(instance->adapters);
    engine_destroy(instance->engine);
    cluster_destroy(instance->engine_options.cluster);
    free(instance->metrics);
    buffer_free(&instance->media_hosts);
    grammar_vocabulary_destroy(instance->vocabulary);
    if (instance->template)
        template_destroy(instance->template);
    if (instance->tokenizer)
        tokenizer_destroy(instance->tokenizer);
    json_decref(instance->labels);
    json_decref(instance->options.values);
    free(instance);
}

json_t *instance_parse_request(const qvl_engine *instance, const char *text, enum request_kind kind,
                               struct error *err) {
    json_t *body = schema_parse(text, kind, err), *given = json_member(body, "chat_template_kwargs");
    const json_t *defaults = json_member(instance->options.values, "default_chat_template_kwargs");
    if (!defaults || !json_member(body, "messages") || (given && !json_is_object(given)))
        return body;
    json_t *variables = json_deep_copy(defaults);
    bool ok = !given || json_object_update(variables, given) == 0;
    body = with_member(body, "chat_template_kwargs", variables);
    if (body && ok)
        return body;
    json_decref(body);
    (void)fail_memory(err);
    return NULL;
}

int instance_list_eos(const qvl_engine *instance, int32_t tokens[INSTANCE_MAX_EOS]) {
    const struct generation_config *checkpoint = &instance->config.generation;
    int count = 0;
    for (int i = 0; i <= checkpoint->eos_count; i++) {
        int32_t eos = i < checkpoint->eos_count ? checkpoint->eos[i] : tokenizer_eos(instance->tokenizer);
        if (eos >= 0 && eos < instance->config.decoder.vocab_size)
            tokens[count++] = eos;
    }
    return count;
}

static bool load_text(qvl_engine *instance, struct error *err) {
    instance->tokenizer = tokenizer_load(instance->folder, err);
    if (instance->tokenizer)
        instance->vocabulary = grammar_vocabulary_create(instance->tokenizer, err);
    if (!instance->vocabulary)
        return false;
    instance->template = template_load(instance->folder, err);
    instance->has_thinking_switch = thinking_has_switch(instance->template);
    return instance->template || err->kind == ERROR_NOT_FOUND; // token ids need no template
}

// Before anything is fetched, so that a missing GPU is known at once.
static bool choose_device(qvl_engine *instance, struct error *err) {
    const qvl_options *options = &instance->options;
    instance->engine_options = (struct engine_options){
        .float32 = options_equal(options, "dtype", "float32") || options_equal(options, "dtype", "float"),
        .quant = options_equal(options, "quant", "q8")   ? QUANT_Q8
                 : options_equal(options, "quant", "q4") ? QUANT_Q4
                                                         : QUANT_NONE,
        .kernel_tier = options_string(options, "kernel_tier"),
        .threads = (int)options_integer(options, "threads"),
        .max_model_len = options_integer(options, "max_model_len"),
        .max_num_seqs = (int)options_integer(options, "max_num_seqs"),
        .max_num_batched_tokens = (int)options_integer(options, "max_num_batched_tokens"),
        .kv_cache_memory_bytes = options_integer(options, "kv_cache_memory_bytes"),
        .gpu_memory_utilization = options_number(options, "gpu_memory_utilization"),
        .offload_bytes = (int64_t)ceil(options_number(options, "cpu_offload_gb") * 0x1p30),
        .planned_gpu_bytes = options_integer(options, "plan_for_gpu"),
        .folder = instance->folder,
        .no_prefix_caching = options_switch(options, "no_enable_prefix_caching"),
        .drafts = {.is_off = options_switch(options, "no_speculative_decoding"),
                   .most_tokens = (int)options_integer(options, "num_speculative_tokens"),
                   .shortest_match = (int)options_integer(options, "ngram_prompt_lookup_min"),
                   .longest_match = (int)options_integer(options, "ngram_prompt_lookup_max")},
        .processed_logprobs = options_equal(options, "logprobs_mode", "processed_logprobs"),
        .fixed_weights = options_switch(options, "fixed_weights"),
        .staging = options_equal(options, "update_staging", "memory") ? STASH_MEMORY
                   : options_equal(options, "update_staging", "disk") ? STASH_DISK
                                                                      : STASH_AUTO,
        .staging_folder = options_string(options, "update_dir"),
        .ranks = (int)options_integer(options, "tensor_parallel_size"),
        .replicas = (int)options_integer(options, "data_parallel_size"),
        .rank_timeout_s = options_number(options, "rank_timeout"),
    };
    return engine_choose_device(&instance->engine_options, options_string(options, "device"),
                                &instance->reporter, err);
}

bool instance_start_ranks(qvl_engine *instance, struct error *err) {
    if (instance->engine_options.planned_gpu_bytes)
        return fail(err, ERROR_INVALID, "--plan-for-gpu is only for qvl inspect");
    return !instance->engine_options.cluster || cluster_start(instance->engine_options.cluster, err);
}

static bool make_plan(qvl_engine *instance, struct error *err) {
    instance->engine_options.tokenizer_size = tokenizer_size(instance->tokenizer);
    return engine_make_plan(&instance->config, &instance->engine_options, &instance->plan, err);
}

static bool set_up_sources(qvl_engine *instance, struct error *err) {
    const qvl_options *options = &instance->options;
    const char *folder = options_string(options, "allowed_local_media_path");
    struct stat info;
    if (folder && (stat(folder, &info) != 0 || !S_ISDIR(info.st_mode)))
        return fail(err, ERROR_INVALID, "--allowed-local-media-path: %s is not a folder", folder);
    const json_t *hosts = options_list(options, "allowed_media_domains");
    for (size_t i = 0; i < json_array_size(hosts); i++)
        buffer_printf(&instance->media_hosts, "%s%s", i ? "," : "",
                      json_string_value(json_array_get(hosts, i)));
    bool is_trusted = !options_switch(options, "untrusted");
    instance->sources = (struct source_policy){
        .allow_files = is_trusted || folder,
        .allow_urls = true,
        .base_folder = options_string(options, "media_folder"),
        .only_folder = folder,
        .only_hosts = instance->media_hosts.data,
        .only_public = !is_trusted && !options_switch(options, "allow_private_media_urls"),
    };
    return !instance->media_hosts.failed || fail_memory(err);
}

// The options' limits, or else those that the adapter or the model was trained at.
static struct pixel_defaults choose_pixels(const qvl_engine *instance, struct pixel_defaults adapter) {
    struct pixel_defaults given = {options_integer(&instance->options, "min_pixels"),
                                   options_integer(&instance->options, "max_pixels")};
    return pixel_defaults_override(
        pixel_defaults_override(instance->config.processor.default_pixels, adapter), given);
}

struct prompt_context instance_prompts(const qvl_engine *instance, struct pixel_defaults adapter) {
    struct prompt_context context = instance->prompts;
    struct pixel_defaults pixels = choose_pixels(instance, adapter);
    context.defaults.min_pixels = pixels.min;
    // The interactive cap holds unless the adapter has a maximum, or a minimum above it.
    context.notice_shrinking &= !pixels.max && pixels.min <= context.defaults.max_pixels;
    if (!context.notice_shrinking)
        context.defaults.max_pixels = pixels.max;
    return context;
}

static void set_up_prompts(qvl_engine *instance) {
    const qvl_options *options = &instance->options;
    struct pixel_defaults pixels = choose_pixels(instance, (struct pixel_defaults){});
    struct media_defaults defaults = {
        .min_pixels = pixels.min,
        .max_pixels = pixels.max,
        .pages = options_string(options, "pages"),
        .dpi = options_number(options, "dpi"),
        .fps = options_number(options, "fps"),
    };
    const struct processor_config *processor = &instance->config.processor;
    int64_t cap = MAX(INTERACTIVE_MAX_PIXELS, MAX(defaults.min_pixels, processor->image_min_pixels));
    bool is_slow = instance->engine_options.device == DEVICE_CPU;
    instance->interactive_max_pixels =
        is_slow && !defaults.max_pixels && processor->image_max_pixels > cap ? cap : 0;
    bool capped = options_switch(options, "interactive") && instance->interactive_max_pixels;
    if (capped)
        defaults.max_pixels = cap;
    instance->prompts = (struct prompt_context){
        .config = &instance->config,
        .tokenizer = instance->tokenizer,
        .chat_template = instance->template,
        .sources = &instance->sources,
        .defaults = defaults,
        .max_tokens = instance->plan.max_model_len,
        .reporter = &instance->reporter,
        .notice_shrinking = capped,
    };
}

static bool load_weights(qvl_engine *instance, struct error *err) {
    instance->metrics = calloc(1, sizeof *instance->metrics);
    if (!instance->metrics)
        return fail_memory(err);
    instance->engine = engine_create(instance->folder, &instance->config, &instance->engine_options,
                                     &instance->plan, &instance->reporter, err);
    instance->created = time(NULL);
    return instance->engine && adapters_load_located(instance, err);
}

static bool load(qvl_engine *instance, enum hub_files files, struct error *err) {
    const qvl_options *options = &instance->options;
    instance->adapters = adapters_create(err);
    if (!instance->adapters || !choose_device(instance, err) || !set_up_sources(instance, err) ||
        !adapters_locate(instance, err) ||
        !hub_resolve(options_model(options), options_string(options, "revision"), files, &instance->reporter,
                     instance->folder, err) ||
        !config_load(instance->folder, &instance->config, err) ||
        !(instance->labels = config_label_names(instance->folder, &instance->config.head, err)) ||
        !load_text(instance, err) || (files == HUB_EVERYTHING && !instance_start_ranks(instance, err)) ||
        !make_plan(instance, err) || (files == HUB_EVERYTHING && !load_weights(instance, err)))
        return false;
    set_up_prompts(instance);
    return true;
}

static qvl_engine *open_instance(const qvl_options *options, enum hub_files files, qvl_error *err) {
    struct error cause;
    qvl_engine *instance = create(options);
    if (instance ? load(instance, files, &cause) : fail_memory(&cause))
        return instance;
    instance_release(instance);
    export_loading_error(err, &cause);
    return NULL;
}

qvl_engine *instance_open_metadata(const qvl_options *options, qvl_error *err) {
    return open_instance(options, HUB_METADATA, err);
}

qvl_engine *qvl_open(const qvl_options *options, qvl_error *err) {
    return open_instance(options, HUB_EVERYTHING, err);
}

bool qvl_join(const qvl_options *options, qvl_error *err) {
    struct error cause;
    int64_t count = MAX(options_integer(options, "tensor_parallel_size"), 1) *
                    MAX(options_integer(options, "data_parallel_size"), 1);
    return export_outcome(cluster_join((int)count, &cause), &cause, err);
}

bool qvl_check_health(const qvl_engine *engine, qvl_error *err) {
    struct error cause;
    return export_outcome(engine_check_health(engine->engine, &cause), &cause, err);
}

void qvl_close(qvl_engine *engine) {
    if (!engine)
        return;
    adapters_unload_all(engine->adapters);
    engine_destroy(engine->engine);
    engine->engine = NULL;
    cluster_destroy(engine->engine_options.cluster);
    engine->engine_options.cluster = NULL;

    instance_release(engine);
}
