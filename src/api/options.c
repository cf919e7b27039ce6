#include "api/options.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "api/export.h"
#include "api/schema.h"
#include "api/training_options.h"
#include "media/document.h"
#include "media/pages.h"
#include "ranks/cluster.h"

#define DEFAULT_MODEL "Qwen/Qwen3-VL-2B-Instruct"

// The formatter would give each member of a row its own line.
// clang-format off
#define OBJECT {.type = RULE_OBJECT}
#define UNSUPPORTED {.supported = "[]"}
#define ONE_RANK {.type = RULE_INTEGER, .min = 1, .max = INT32_MAX, .supported = "[1]"}

static const struct option OPTIONS[] = {
    {{"model", "MODEL", "a Hugging Face id or a checkpoint folder (" DEFAULT_MODEL ")"}, TEXT, false},
    {{"revision", "REV", "the model's branch, tag or commit on the hub (main)"}, TEXT, false},
    {{"served_model_name", "NAME...", "the model's names in requests; replies have the first (MODEL)"},
     TEXT, true},
    {{"adapter", "DIR", "a PEFT LoRA folder or hub id, for requests that name no model"}, TEXT, false},
    {{"lora_modules", "NAME=DIR...", "adapters that a request's \"model\" can name"}, TEXT, false},
    {{"device", "cpu|cuda", "where the model runs (cpu); CUDA_VISIBLE_DEVICES picks the GPU"},
     {.choices = "[\"auto\", \"cpu\", \"cuda\"]"}, false},
    {{"dtype", "auto|float32", "float32 is slower, and closest to the reference (auto)"},
     {.choices = "[\"auto\", \"bfloat16\", \"float16\", \"half\", \"float32\", \"float\"]"}, false},
    {{"quant", "q8|q4", "round the weights to 8 or 4 bits as they load: smaller, faster, less exact (off)"},
     {.choices = "[\"q8\", \"q4\"]"}, true},
    {{"threads", "N", "CPU threads (one for each core that qvl may use)"}, COUNT(1024), false},
    {{"kernel_tier", "TIER", "the CPU kernels to use, such as generic or avx2 (the best)"}, TEXT, true},
    {{"max_model_len", "N", "the most tokens in a prompt and its reply (what fits)"}, COUNT(INT32_MAX), true},
    {{"max_num_seqs", "N", "the most replies that run together"}, COUNT(1 << 16), false},
    {{"max_num_batched_tokens", "N", "the most tokens in one step"}, COUNT(1 << 20), false},
    {{"kv_cache_memory_bytes", "N", "the KV cache's bound, such as 4G"}, COUNT(0x1p50), false},
    {{"gpu_memory_utilization", "X", "the share of a GPU's memory to use; it sizes the KV cache (0.9)"},
     {.type = RULE_NUMBER, .min = 1e-6, .max = 1}, false},
    {{"plan_for_gpu", "N", "for inspect: the memory of a GPU to plan for, such as 80G, in place of a real one"},
     COUNT(0x1p50), false},
    {{"cpu_offload_gb", "N", "GiB of layers to keep on the host and stream through the GPU (0)"},
     {.type = RULE_NUMBER, .max = 1 << 20}, false},
        {{"tensor_parallel_size", "N", "split the model among this many processes, each with its own GPU (1)"},
     COUNT(CLUSTER_MAX_RANKS), false},
    {{"data_parallel_size", "N", "run this many copies of the model side by side (1)"},
     COUNT(CLUSTER_MAX_RANKS), false},
    {{"rank_timeout", "SECONDS", "how long one of several processes may stall before all fail (120)"},
     {.type = RULE_NUMBER, .min = 1, .max = 1e6}, false},
    {{"no_enable_prefix_caching", NULL, "compute every prompt from its start"}, SWITCH, false},
    {{"no_speculative_decoding", NULL, "decode one token a step; replies are the same"}, SWITCH, false},
    {{"logprobs_mode", "MODE", "raw_logprobs, or processed_logprobs for those sampled from (raw_logprobs)"},
     {.choices = "[\"raw_logprobs\", \"processed_logprobs\"]"}, true},
    {{"update_staging", "auto|memory|disk", "where weight updates are kept (memory while there is plenty)"},
     {.choices = "[\"auto\", \"memory\", \"disk\"]"}, false},
    {{"update_dir", "DIR", "the folder for weight updates on disk ($TMPDIR or /var/tmp)"}, TEXT, false},

    {{"min_pixels", "N", "enlarge smaller pictures to this area"}, COUNT(INT32_MAX), true},
    {{"max_pixels", "N", "shrink larger pictures to this area"}, COUNT(INT32_MAX), true},
    {{"pages", "LIST", "the pages of a PDF or TIFF to read, such as 1-3,7 (all)"}, TEXT, true},
    {{"dpi", "N", "the resolution of PDF pages (150)"}, COUNT(DOCUMENT_MAX_DPI), true},
    {{"fps", "X", "frames to take from each second of video"},
     {.type = RULE_NUMBER, .min = 0.001, .max = 1000}, true},

    {{"max_tokens", "N", "the most tokens in a reply (until the model stops)"}, {0}, true},
    {{"temperature", "X", "0 always takes the likeliest token (the checkpoint's)"}, {0}, true},
    {{"top_p", "X", "sample from this share of the probability (the checkpoint's)"}, {0}, true},
    {{"top_k", "N", "sample from this many tokens; 0 for all (the checkpoint's)"}, {0}, true},
    {{"min_p", "X", "drop tokens below this share of the likeliest (the checkpoint's)"}, {0}, true},
    {{"repetition_penalty", "X", "above 1 discourages tokens already seen (the checkpoint's)"}, {0}, true},
    {{"presence_penalty", "X", "above 0 discourages tokens already in the reply (0)"}, {0}, true},
    {{"generation_config", "auto|vllm", "vllm leaves out the checkpoint's sampling defaults (auto)"},
     {.choices = "[\"auto\", \"vllm\"]"}, true},
    {{"default_chat_template_kwargs", "OBJECT", "template variables, such as {\"enable_thinking\": false}"},
     OBJECT, true},
    {{"seed", "N", "makes sampling repeatable (fresh for each request)"}, {0}, true},

    {{"allowed_local_media_path", "DIR", "the folder whose files a server's requests may read (none)"},
     TEXT, false},
    {{"allowed_media_domains", "HOST...", "the only hosts that media URLs may name (any)"}, TEXT, false},
    {{"allow_private_media_urls", NULL, "let a server's requests fetch from loopback and private addresses"},
     SWITCH, false},

    // For front ends to set.
    {{"untrusted", NULL, NULL}, SWITCH, false}, // requests come from others: the allow options bind them
    {{"media_folder", "DIR", NULL}, TEXT, false},
    {{"interactive", NULL, NULL}, SWITCH, true},
    {{"fixed_weights", NULL, NULL}, SWITCH, false}, // no updates and no sleep, so no copies are kept for them

    // vLLM's spellings of those above: see BUNDLED.
    {{"mm_processor_kwargs", "JSON", NULL}, OBJECT, false},
    {{"media_io_kwargs", "JSON", NULL}, OBJECT, false},
    {{"override_generation_config", "JSON", NULL}, OBJECT, false},

    // vLLM's --speculative-config, and its members.
    {{"speculative_config", "JSON", NULL}, OBJECT, false},
    {{"speculative_method", "METHOD", NULL}, {.supported = "[\"ngram\"]"}, false},
    {{"num_speculative_tokens", "N", NULL}, COUNT(1024), false},
    {{"ngram_prompt_lookup_min", "N", NULL}, COUNT(1024), false},
    {{"ngram_prompt_lookup_max", "N", NULL}, COUNT(1024), false},

    // Not built.
    {{"chat_template", "FILE", NULL}, UNSUPPORTED, false},
    {{"hf_overrides", "JSON", NULL}, UNSUPPORTED, false},
    {{"kv_cache_dtype", "DTYPE", NULL}, {.supported = "[\"auto\"]"}, false},
    {{"load_format", "FORMAT", NULL}, {.supported = "[\"auto\", \"safetensors\"]"}, false},
    {{"tokenizer_mode", "MODE", NULL}, {.supported = "[\"auto\", \"hf\", \"slow\"]"}, false},
    {{"task", "TASK", NULL}, {.supported = "[\"auto\", \"generate\", \"embed\", \"classify\", \"score\"]"}, false},
    {{"runner", "RUNNER", NULL}, {.supported = "[\"auto\", \"generate\", \"pooling\"]"}, false},
    {{"quantization", "MODE", NULL}, UNSUPPORTED, false},
    
    {{"pipeline_parallel_size", "N", NULL}, ONE_RANK, false},

    // vLLM's, which qvl has no need of.
    {{"trust_remote_code", NULL, NULL}, SWITCH, false},
    {{"enforce_eager", NULL, NULL}, SWITCH, false},
    {{"enable_prefix_caching", NULL, NULL}, SWITCH, false},
    {{"enable_chunked_prefill", NULL, NULL}, SWITCH, false},
    {{"enable_expert_parallel", NULL, NULL}, SWITCH, false},
    {{"enable_sleep_mode", NULL, NULL}, SWITCH, false},
    {{"enable_lora", NULL, NULL}, SWITCH, false},
    {{"enable_tower_connector_lora", NULL, NULL}, SWITCH, false},
    {{"fully_sharded_loras", NULL, NULL}, SWITCH, false},
    {{"enable_auto_tool_choice", NULL, NULL}, SWITCH, false},
    {{"enable_reasoning", NULL, NULL}, SWITCH, false},
    {{"enable_prompt_tokens_details", NULL, NULL}, SWITCH, false},
    {{"tool_call_parser", "NAME", NULL}, TEXT, false},
    {{"reasoning_parser", "NAME", NULL}, TEXT, false},
    {{"guided_decoding_backend", "NAME", NULL}, TEXT, false},
    {{"lora_dtype", "DTYPE", NULL}, TEXT, false},
    {{"async_scheduling", NULL, NULL}, SWITCH, false},
    {{"disable_log_requests", NULL, NULL}, SWITCH, false},
    {{"disable_log_stats", NULL, NULL}, SWITCH, false},
    {{"enable_log_requests", NULL, NULL}, SWITCH, false},
    {{"no_enable_log_requests", NULL, NULL}, SWITCH, false},
    {{"no_enable_chunked_prefill", NULL, NULL}, SWITCH, false},
    {{"no_async_scheduling", NULL, NULL}, SWITCH, false},
    {{"disable_custom_all_reduce", NULL, NULL}, SWITCH, false},
    {{"disable_mm_preprocessor_cache", NULL, NULL}, SWITCH, false},
    {{"skip_mm_profiling", NULL, NULL}, SWITCH, false},
    {{"compilation_config", "JSON", NULL}, TEXT, false},
    {{"attention_backend", "NAME", NULL}, TEXT, false},
    {{"chat_template_content_format", "FORMAT", NULL}, TEXT, false},
    {{"max_seq_len_to_capture", "N", NULL}, TEXT, false},
    {{"mm_processor_cache_type", "TYPE", NULL}, TEXT, false},
    {{"max_lora_rank", "N", NULL}, TEXT, false},
    {{"max_loras", "N", NULL}, TEXT, false},
    {{"max_cpu_loras", "N", NULL}, TEXT, false},
    {{"max_logprobs", "N", NULL}, TEXT, false},
    {{"block_size", "N", NULL}, TEXT, false},
    {{"swap_space", "N", NULL}, TEXT, false},
    {{"limit_mm_per_prompt", "JSON", NULL}, TEXT, false},
    {{"mm_encoder_tp_mode", "MODE", NULL}, TEXT, false},
    {{"mm_processor_cache_gb", "N", NULL}, TEXT, false},
    {{"distributed_executor_backend", "NAME", NULL}, TEXT, false},
};
// clang-format on

// The members of vLLM's JSON options, by their paths.
static const struct {
    const char *path, *option;
} BUNDLED[] = {
    {"mm_processor_kwargs.min_pixels", "min_pixels"},
    {"mm_processor_kwargs.max_pixels", "max_pixels"},
    {"mm_processor_kwargs.fps", "fps"},
    {"media_io_kwargs.video.fps", "fps"},
    {"override_generation_config.max_new_tokens", "max_tokens"},
    {"override_generation_config.temperature", "temperature"},
    {"override_generation_config.top_p", "top_p"},
    {"override_generation_config.top_k", "top_k"},
    {"override_generation_config.min_p", "min_p"},
    {"override_generation_config.repetition_penalty", "repetition_penalty"},
    {"override_generation_config.presence_penalty", "presence_penalty"},
    {"speculative_config.method", "speculative_method"},
    {"speculative_config.num_speculative_tokens", "num_speculative_tokens"},
    {"speculative_config.prompt_lookup_min", "ngram_prompt_lookup_min"},
    {"speculative_config.prompt_lookup_max", "ngram_prompt_lookup_max"},
};

// Returns what follows `name` in `spelling`, or NULL if that does not start with it.
static const char *past_name(const char *spelling, const char *name) {
    spelling += strspn(spelling, "-");
    while (*name && (*spelling == *name || (*spelling == '-' && *name == '_'))) {
        spelling++;
        name++;
    }
    return *name ? NULL : spelling;
}

static bool is_spelling_of(const char *spelling, const char *name) {
    const char *rest = past_name(spelling, name);
    return rest && !*rest;
}

// As in vLLM, a JSON option may be set one member at a time: --limit-mm-per-prompt.video 0.
bool option_is_spelt(const struct option *option, const char *spelling) {
    const qvl_option_info *info = &option->info;
    const char *rest = past_name(spelling, info->name);
    return rest && (!*rest || (*rest == '.' && info->value && strcmp(info->value, "JSON") == 0));
}

bool option_is_list(const struct option *option) {
    return option->info.value && strstr(option->info.value, "...");
}

static const struct option *find_option(const char *spelling) {
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++)
        if (option_is_spelt(&OPTIONS[i], spelling))
            return &OPTIONS[i];
    return NULL;
}

const struct option *options_find(const qvl_options *options, const char *spelling, struct error *err) {
    const struct option *option = options->method ? training_option_find(spelling) : NULL;
    if (option)
        return training_option_check(option, options->method, spelling, err) ? option : NULL;
    option = find_option(spelling);
    if (!option)
        error_set(err, ERROR_INVALID, "%s is not an option", spelling);
    return option;
}

const qvl_option_info *qvl_option_at(int index) {
    return (size_t)index < COUNT_OF(OPTIONS) ? &OPTIONS[index].info : NULL;
}

const qvl_option_info *qvl_option_find(const char *name) {
    const struct option *option = find_option(name);
    return option ? &option->info : NULL;
}

qvl_options *qvl_options_create(qvl_error *err) {
    qvl_options *options = calloc(1, sizeof *options);
    if (options)
        options->values = json_object();
    if (options && options->values)
        return options;
    free(options);
    export_memory_error(err);
    return NULL;
}

void qvl_options_destroy(qvl_options *options) {
    if (options)
        json_decref(options->values);
    free(options);
}

void qvl_options_set_callbacks(qvl_options *options, qvl_progress_callback *progress,
                               qvl_notice_callback *notice, void *user) {
    options->callbacks = (struct reporter){.progress = progress, .notice = notice, .user = user};
}

// vLLM's suffixes: k, m and g are powers of 1000, and K, M and G of 1024. 0 for anything else.
static double scale_of(const char *suffix) {
    static const char letters[] = "kmgKMG";
    static const double scales[] = {1e3, 1e6, 1e9, 0x1p10, 0x1p20, 0x1p30};
    if (!*suffix)
        return 1;
    const char *letter = suffix[1] ? NULL : strchr(letters, *suffix);
    return letter ? scales[letter - letters] : 0;
}

// Text that does not spell the type stays a string, for the rule to refuse.
static json_t *parse_value(enum rule_type type, const char *text) {
    if (type == RULE_BOOLEAN && (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0))
        return json_boolean(strcasecmp(text, "true") == 0);
    if ((type == RULE_INTEGER || type == RULE_NUMBER) && *text) {
        char *end;
        errno = 0;
        long long integer = strtoll(text, &end, 10);
        if (!*end && errno == 0)
            return type == RULE_INTEGER ? json_integer(integer) : json_real((double)integer);
        double number = strtod(text, &end);
        double scale = scale_of(end);
        if (end != text && scale > 0 && isfinite(number * scale))
            return json_real(number * scale);
    }
    json_t *object = type == RULE_OBJECT ? json_loads(text, JSON_REJECT_DUPLICATES, NULL) : NULL;
    return object ? object : json_string_nocheck(text); // a path need not be UTF-8
}

// NAME=DIR, or vLLM's {"name": ..., "path": ..., "base_model_name": ...}, to the latter.
static json_t *parse_module(const char *text) {
    const char *equals = strchr(text, '=');
    if (text[strspn(text, " \t\r\n")] == '{' || !equals)
        return json_loads(text, JSON_REJECT_DUPLICATES, NULL);
    return json_pack("{ss% so}", "name", text, (size_t)(equals - text), "path",
                     json_string_nocheck(equals + 1));
}

static bool check_module(const json_t *module, const char *spelling, const char *text, struct error *err) {
    if (json_string_length(json_member(module, "name")) && json_string_length(json_member(module, "path")))
        return true;
    return fail(err, ERROR_INVALID, "%s must be NAME=DIR or {\"name\": NAME, \"path\": DIR}, not \"%s\"",
                spelling, text);
}

// Takes over `value`.
static bool store(qvl_options *options, const struct option *option, json_t *value) {
    const qvl_option_info *info = &option->info;
    if (!option_is_list(option))
        return json_object_set_new(options->values, info->name, value) == 0;
    json_t *list = json_object_get(options->values, info->name);
    if (list)
        return json_array_append_new(list, value) == 0;
    return json_object_set_new(options->values, info->name, with_item(json_array(), value)) == 0;
}

static bool set_value(qvl_options *options, const struct option *option, const char *spelling,
                      const char *text, struct error *err) {
    const char *name = option->info.name;
    if (strcmp(name, "max_model_len") == 0 && (strcmp(text, "auto") == 0 || strcmp(text, "-1") == 0)) {
        json_object_del(options->values, name);
        return true;
    }
    if (strcmp(name, "pages") == 0 && !pages_check(text, err))
        return fail_within(err, "%s", spelling);
    const struct rule *rule =
        option == find_option(name) && schema_rule(name) ? schema_rule(name) : &option->rule;
    bool is_module = strcmp(name, "lora_modules") == 0;
    json_t *value = is_module ? parse_module(text) : parse_value(rule->type, text);
    if (is_module ? !check_module(value, spelling, text, err)
                  : value && !rule_check(rule, spelling, value, err)) {
        json_decref(value);
        return false;
    }
    return store(options, option, value) || fail_memory(err);
}

static bool is_bundle(const struct option *option) {
    for (size_t i = 0; i < COUNT_OF(BUNDLED); i++)
        if (past_name(BUNDLED[i].path, option->info.name))
            return true;
    return false;
}

// `path` is a bundle's name and then any keys, parted by dots.
static bool set_bundled(qvl_options *options, const char *path, const char *text, struct error *err) {
    for (size_t i = 0; i < COUNT_OF(BUNDLED); i++)
        if (is_spelling_of(path, BUNDLED[i].path))
            return set_value(options, find_option(BUNDLED[i].option), path, text, err);
    if (is_spelling_of(path, "media_io_kwargs.video.num_frames") && strcmp(text, "-1") == 0)
        return true; // it lifts a limit that only vLLM has

    json_t *object = json_loads(text, JSON_REJECT_DUPLICATES, NULL), *member;
    bool ok =
        json_is_object(object) ||
        (strchr(path, '.') ? fail(err, ERROR_UNSUPPORTED, "%s is not supported by this version of qvl", path)
                           : fail(err, ERROR_INVALID, "%s must be a JSON object", path));
    const char *key;
    json_object_foreach(object, key, member) {
        struct buffer inner = {};
        buffer_printf(&inner, "%s.%s", path, key);
        char *value =
            json_is_string(member) ? strdup(json_string_value(member)) : json_dumps(member, JSON_ENCODE_ANY);
        ok = ok && (value && !inner.failed ? set_bundled(options, inner.data, value, err) : fail_memory(err));
        free(value);
        buffer_free(&inner);
    }
    json_decref(object);
    return ok;
}

bool options_set(qvl_options *options, const char *spelling, const char *text, struct error *err) {
    const struct option *option = options_find(options, spelling, err);
    if (!option)
        return false;
    return is_bundle(option) ? set_bundled(options, spelling, text, err)
                             : set_value(options, option, spelling, text, err);
}

bool qvl_options_set(qvl_options *options, const char *name, const char *value, qvl_error *err) {
    struct error cause;
    bool ok = options_set(options, name, value, &cause);
    if (!ok)
        export_error(err, &cause);
    return ok;
}

int64_t options_integer(const qvl_options *options, const char *name) {
    return rule_integer(json_object_get(options->values, name));
}

double options_number(const qvl_options *options, const char *name) {
    return json_number_value(json_object_get(options->values, name));
}

const char *options_string(const qvl_options *options, const char *name) {
    return json_string_value(json_object_get(options->values, name));
}

const json_t *options_list(const qvl_options *options, const char *name) {
    return json_object_get(options->values, name);
}

bool options_switch(const qvl_options *options, const char *name) {
    return json_is_true(json_object_get(options->values, name));
}

bool options_equal(const qvl_options *options, const char *name, const char *value) {
    const char *given = options_string(options, name);
    return given && strcmp(given, value) == 0;
}

const char *options_served_name(const qvl_options *options, size_t index) {
    const char *name = json_string_value(json_array_get(options_list(options, "served_model_name"), index));
    return name || index > 0 ? name : options_model(options);
}

const char *options_model(const qvl_options *options) {
    const char *model = options_string(options, "model");
    return model ? model : DEFAULT_MODEL;
}

// Paths and names need not be UTF-8.
static json_t *export_value(const json_t *value) {
    if (!json_is_array(value))
        return json_is_string(value) ? export_string(json_string_value(value)) : json_deep_copy(value);
    json_t *list = json_array();
    for (size_t i = 0; i < json_array_size(value); i++)
        list = with_item(list, export_value(json_array_get(value, i)));
    return list;
}

json_t *options_export(const qvl_options *options, const char *name) {
    return export_value(json_object_get(options->values, name));
}

json_t *options_affecting_replies(const qvl_options *options) {
    json_t *chosen = json_object();
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++) {
        const char *name = OPTIONS[i].info.name;
        const json_t *value = json_object_get(options->values, name);
        if (value && OPTIONS[i].affects_results)
            chosen = with_member(chosen, name, export_value(value));
    }
    return chosen;
}
