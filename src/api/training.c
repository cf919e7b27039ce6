// From a run's options to its settings.
#include <stdlib.h>
#include <string.h>

#include "api/export.h"
#include "api/instance.h"
#include "api/training_options.h"
#include "checkpoint/hub.h"
#include "checkpoint/pixel_defaults.h"
#include "train/train.h"

static constexpr double DEFAULT_SAVE_MINUTES = 10;

// The settings, and what they point to.
struct setup {
    const qvl_engine *instance;
    bool has_fetch_failed; // so that an error of the network is the hub's
    struct train_settings settings;
    struct grpo_settings grpo;
    struct prompt_context prompts;
    char adapter[PATH_MAX];
    struct buffer targets, excluded, rewards; // the last of const char *
    int32_t eos[INSTANCE_MAX_EOS];
};

static bool fetch(struct setup *setup, const char *source, const char *revision, enum hub_files files,
                  char folder[PATH_MAX], struct error *err) {
    setup->has_fetch_failed = !hub_resolve(source, revision, files, &setup->instance->reporter, folder, err);
    return !setup->has_fetch_failed;
}

static bool fetch_weights(void *fetcher, struct error *err) {
    struct setup *setup = fetcher;
    const qvl_options *options = &setup->instance->options;
    char folder[PATH_MAX];
    return fetch(setup, options_model(options), options_string(options, "revision"), HUB_EVERYTHING, folder,
                 err) &&
           (strcmp(folder, setup->instance->folder) == 0 ||
            fail(err, ERROR_NETWORK, "%s changed on the hub while it was fetched; try again",
                 options_model(options)));
}

// The place of an option's value among `names`, which hold every value that its rule lets through.
static int choice_of(const qvl_options *options, const char *option, const char *const *names, int count) {
    int index = count - 1;
    while (index > 0 && !options_equal(options, option, names[index]))
        index--;
    return index;
}

// NULL stands for k1.
static enum kl_estimator estimator_of(const char *kl) {
    static const struct {
        const char *name;
        enum kl_estimator estimator;
    } estimators[] = {{"k1", KL_K1},  {"kl", KL_K1}, {"abs", KL_ABS},      {"k2", KL_K2},
                      {"mse", KL_K2}, {"k3", KL_K3}, {"low_var_kl", KL_K3}};
    size_t found = 0;
    while (kl && strncmp(kl, estimators[found].name, strcspn(kl, "+")) != 0)
        found++;
    return estimators[found].estimator;
}

static struct objective objective_of(const qvl_options *options) {
    static const char *const aggregations[] = {
        [AGGREGATE_TOKEN_MEAN] = "token-mean",
        [AGGREGATE_TOKEN_SUM] = "token-sum",
        [AGGREGATE_SEQ_MEAN_TOKEN_SUM] = "seq-mean-token-sum",
        [AGGREGATE_SEQ_MEAN_TOKEN_MEAN] = "seq-mean-token-mean",
        [AGGREGATE_SEQ_MEAN_TOKEN_SUM_NORM] = "seq-mean-token-sum-norm",
    };
    const char *kl = options_string(options, "kl_loss_type");
    return (struct objective){
        .is_gspo = options_equal(options, "loss_mode", "gspo"),
        .clip_low = options_number(options, "clip_ratio_low"),
        .clip_high = options_number(options, "clip_ratio_high"),
        .dual_clip = options_number(options, "clip_ratio_c"),
        .aggregation =
            (enum aggregation)choice_of(options, "loss_agg_mode", aggregations, COUNT_OF(aggregations)),
        .scale_factor = options_number(options, "loss_scale_factor"),
        .kl_coef = options_number(options, "kl_coef"),
        .entropy_coef = options_number(options, "entropy_coef"),
        .kl_estimator = estimator_of(kl),
        .kl_takes_k2_gradient = strchr(kl, '+') != NULL,
    };
}

// The result points into `specs`, and is of no use if that has failed.
static struct reward_options rewards_of(const qvl_options *options, struct buffer *specs) {
    const json_t *rewards = options_list(options, "reward");
    for (size_t i = 0; i < json_array_size(rewards); i++) {
        const char *spec = json_string_value(json_array_get(rewards, i));
        buffer_append(specs, (const void *)&spec, sizeof spec);
    }
    return (struct reward_options){.specs = (const char *const *)specs->data,
                                   .spec_count = (int)json_array_size(rewards),
                                   .format_regex = options_string(options, "reward_regex"),
                                   .command = options_string(options, "reward_cmd"),
                                   .timeout_seconds = options_number(options, "reward_timeout")};
}

static void set_up_grpo(struct setup *setup, const qvl_options *options, const qvl_engine *instance) {
    setup->grpo = (struct grpo_settings){
        .rewards = rewards_of(options, &setup->rewards),
        .objective = objective_of(options),
        .group_size = (int)options_integer(options, "group_size"),
        .ppo_epochs = (int)options_integer(options, "ppo_epochs"),
        .mini_batch_size = options_integer(options, "mini_batch_size"),
        .max_tokens = options_integer(options, "max_tokens"),
        .temperature = (float)options_number(options, "temperature"),
        .stop_tokens = setup->eos,
        .stop_token_count =
            options_switch(options, "ignore_eos") ? 0 : instance_list_eos(instance, setup->eos),
        .divides_by_std = !options_switch(options, "no_norm_adv_by_std"),
        .filters_groups = options_switch(options, "filter_groups"),
        .filter_metric = options_string(options, "filter_metric"),
        .max_gen_batches = (int)options_integer(options, "max_num_gen_batches"),
        .overlong_buffer = options_integer(options, "overlong_buffer"),
        .overlong_penalty = options_number(options, "overlong_penalty"),
        .kl_reward_coef = options_number(options, "kl_reward_coef"),
        .kl_reward_estimator = estimator_of(options_string(options, "kl_reward_type")),
        .validation = {.group_size = (int)options_integer(options, "val_group_size"),
                       .top_k = (int)options_integer(options, "val_top_k"),
                       .temperature = (float)options_number(options, "val_temperature"),
                       .top_p = (float)options_number(options, "val_top_p")},
    };
    setup->settings.grpo = &setup->grpo;
}

// NULL for an empty list.
static const char *join_list(const qvl_options *options, const char *name, struct buffer *text) {
    const json_t *items = options_list(options, name);
    for (size_t i = 0; i < json_array_size(items); i++)
        buffer_printf(text, "%s%s", i ? "," : "", json_string_value(json_array_get(items, i)));
    return text->data;
}

static struct trainable_options weights_of(struct setup *setup, const qvl_options *options) {
    return (struct trainable_options){
        .lora_rank = (int)options_integer(options, "lora_rank"),
        .lora_alpha = options_number(options, "lora_alpha"),
        .lora_target = join_list(options, "lora_target", &setup->targets),
        .lora_exclude = join_list(options, "lora_exclude", &setup->excluded),
        .adapter = options_string(options, "adapter") ? setup->adapter : NULL,
        .freeze_vision = options_switch(options, "freeze_vision"),
        .freeze_aligner = options_switch(options, "freeze_aligner"),
        .seed = (uint64_t)options_integer(options, "seed"),
        .has_reference =
            options_number(options, "kl_coef") != 0 || options_number(options, "kl_reward_coef") != 0,
        .offload_optimizer = options_switch(options, "offload_optimizer"),
        .offload_reference = options_switch(options, "offload_reference"),
    };
}

static bool set_up(struct setup *setup, const qvl_options *options, const qvl_engine *instance,
                   struct error *err) {
    static const char *const schedules[] = {
        [SCHEDULE_CONSTANT] = "constant", [SCHEDULE_LINEAR] = "linear", [SCHEDULE_COSINE] = "cosine"};
    setup->settings = (struct train_settings){
        .out = options_string(options, "out"),
        .data = options_string(options, "data"),
        .val_data = options_string(options, "val_data"),
        .resumes = options_switch(options, "resume"),
        .model = options_model(options),
        .folder = instance->folder,
        .fetch_weights = fetch_weights,
        .fetcher = setup,
        .engine = &instance->engine_options,
        .rows = {.prompts = &setup->prompts,
                 .template_variables = json_member(options->values, "default_chat_template_kwargs"),
                 .max_prompt_length = options_integer(options, "max_prompt_length"),
                 .filter_overlong = options_switch(options, "filter_overlong")},
        .weights = weights_of(setup, options),
        .optimizer = {.rate = options_number(options, "lr"),
                      .beta1 = options_number(options, "adam_beta1"),
                      .beta2 = options_number(options, "adam_beta2"),
                      .eps = options_number(options, "adam_eps"),
                      .decay = options_number(options, "weight_decay"),
                      .max_norm = options_number(options, "max_grad_norm")},
        .schedule = {.shape = (enum schedule_shape)choice_of(options, "lr_schedule", schedules,
                                                             COUNT_OF(schedules)),
                     .warmup_ratio = options_number(options, "warmup_ratio"),
                     .warmup_steps = options_number(options, "warmup_steps"),
                     .least = options_number(options, "min_lr_ratio")},
        .steps = options_integer(options, "steps"),
        .epochs = options_integer(options, "epochs"),
        .max_epochs = options_integer(options, "max_epochs"),
        .drops_last = options_switch(options, "drop_last"),
        .batch_size = options_integer(options, "batch_size"),
        .shuffles = !options_switch(options, "no_shuffle"),
        .val_every = options_integer(options, "val_every"),
        .save_every = options_integer(options, "save_every"),
        .save_interval_s =
            60 * (json_member(options->values, "save_minutes") ? options_number(options, "save_minutes")
                                                               : DEFAULT_SAVE_MINUTES),
        .keep_last = options_integer(options, "keep_last"),
        .validates_first = options_switch(options, "val_before_train"),
        .identity = training_options_identity(options),
        .reporter = &instance->reporter,
    };
    if (options->method == QVL_TRAINING_GRPO)
        set_up_grpo(setup, options, instance);
    return (setup->settings.identity && !setup->targets.failed && !setup->excluded.failed &&
            !setup->rewards.failed) ||
           fail_memory(err);
}

// A run from an adapter goes on at the pixel limits that it was trained at.
static bool set_up_prompts(struct setup *setup, const qvl_options *options, struct error *err) {
    const char *adapter = options_string(options, "adapter");
    struct pixel_defaults pixels = {};
    if (adapter && (!fetch(setup, adapter, NULL, HUB_ADAPTER, setup->adapter, err) ||
                    !pixel_defaults_read(setup->adapter, &pixels, err)))
        return false;
    setup->prompts = instance_prompts(setup->instance, pixels);
    // Which rows are too long must not depend on the memory that happens to be free.
    int64_t context = options_integer(options, "max_model_len");
    setup->prompts.max_tokens = context ? context : setup->instance->config.decoder.max_positions;
    return true;
}

static bool run(const qvl_options *options, qvl_engine *instance, const qvl_training_callbacks *callbacks,
                qvl_error *err) {
    struct setup setup = {.instance = instance};
    struct error cause;
    bool ok = config_check_generates(&instance->config, &cause) && instance_start_ranks(instance, &cause) &&
              set_up_prompts(&setup, options, &cause) && set_up(&setup, options, instance, &cause);
    if (callbacks) {
        setup.grpo.rewards.function = (struct reward_function){callbacks->reward, callbacks->user};
        setup.settings.listener =
            (struct train_listener){callbacks->plan, callbacks->metrics, callbacks->progress,
                                    callbacks->should_stop, callbacks->user};
    }
    ok = ok && train(&setup.settings, &cause);
    if (!ok)
        (setup.has_fetch_failed ? export_loading_error : export_error)(err, &cause);
    json_decref(setup.settings.identity);
    buffer_free(&setup.targets);
    buffer_free(&setup.excluded);
    buffer_free(&setup.rewards);
    return ok;
}

// Of the built-in ones, so that no command is started.
static bool check_rewards(const qvl_options *options, struct error *err) {
    struct buffer specs = {};
    struct reward_options built_in = rewards_of(options, &specs);
    built_in.command = NULL;
    bool ok = !specs.failed || fail_memory(err);
    if (ok && built_in.spec_count > 0) {
        struct rewards *rewards = rewards_create(&built_in, err);
        ok = rewards != NULL;
        rewards_destroy(rewards);
    }
    buffer_free(&specs);
    return ok;
}

static qvl_options *settle(const qvl_options *given, qvl_error *err) {
    struct error cause;
    qvl_options *options = training_options_settle(given, &cause);
    if (options && check_rewards(options, &cause))
        return options;
    qvl_options_destroy(options);
    export_error(err, &cause);
    return NULL;
}

bool qvl_training_check(const qvl_options *options, qvl_error *err) {
    qvl_options *settled = settle(options, err);
    bool ok = settled != NULL;
    qvl_options_destroy(settled);
    return ok;
}

bool qvl_train(const qvl_options *options, const qvl_training_callbacks *callbacks, qvl_error *err) {
    qvl_options *settled = settle(options, err);
    qvl_engine *instance = settled ? instance_open_metadata(settled, err) : NULL;
    if (instance && options_string(options, "adapter") &&
        (options_integer(options, "lora_rank") > 0 || options_number(options, "lora_alpha") > 0))
        report_notice(
            &instance->reporter,
            "--adapter keeps its own rank and alpha, so --lora-rank and --lora-alpha have no effect");
    bool ok = instance && run(settled, instance, callbacks, err);
    instance_release(instance);
    qvl_options_destroy(settled);
    return ok;
}
