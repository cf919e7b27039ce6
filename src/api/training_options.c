#include "api/training_options.h"

#include <stdio.h>
#include <string.h>

#include "api/export.h"

enum {
    SFT = QVL_TRAINING_SFT,
    GRPO = QVL_TRAINING_GRPO,
    BOTH = SFT | GRPO,
};

// The formatter would give each member of a row its own line.
// clang-format off
#define FROM_0(most) {.type = RULE_INTEGER, .max = (most)}
#define NUMBER(least, most) {.type = RULE_NUMBER, .min = (least), .max = (most)}
#define NEUTRAL(name, values) {{{name, "X", NULL}, {.type = RULE_NUMBER, .min = -1e9, .max = 1e9, \
                                                    .supported = (values)}, false}, GRPO, NULL}
#define KL_TYPES {.choices = "[\"k1\", \"k1+\", \"kl\", \"abs\", \"abs+\", \"k2\", \"mse\", \"k3\", \"k3+\", " \
                             "\"low_var_kl\", \"low_var_kl+\"]"}
// The help ends with the default.
#define DEFAULTED(name, value, help, fallback, rule, methods) \
    {{{name, value, help " (" fallback ")"}, rule, true}, methods, fallback}

static const struct training_option {
    struct option option; // files count by their content, so their names do not affect the result
    int methods;
    const char *fallback; // NULL where there is none, or other options decide it
} OPTIONS[] = {
    {{{"data", "FILE", "the rows to train on, as JSONL"}, TEXT, false}, BOTH, NULL},
    {{{"out", "DIR", "the run's folder, which must be new or empty"}, TEXT, false}, BOTH, NULL},
    {{{"resume", NULL, "carry on with the run in --out, from its latest checkpoint"}, SWITCH, false}, BOTH, NULL},
    {{{"reward", "NAME[=WEIGHT]...", "built-in rewards: exact, math, format, iou"}, TEXT, true}, GRPO, NULL},
    {{{"reward_regex", "REGEX", "what the reward \"format\" must match"}, TEXT, true}, GRPO, NULL},
    // A run that its command has stopped must be able to resume with a better one.
    {{{"reward_cmd", "COMMAND", "reads a JSON line for each completion, and writes a score for each"}, TEXT, false},
     GRPO, NULL},
    {{{"reward_timeout", "SECONDS", "the longest wait for the command's next score (120)"}, NUMBER(0.001, 1e6),
      false}, GRPO, NULL},

    DEFAULTED("lora_rank", "N", "the adapter's rank; 0 trains every weight", "16", FROM_0(1024), BOTH),
    DEFAULTED("lora_alpha", "X", "the adapter's scale is this over its rank", "32", NUMBER(1e-6, 1e6), BOTH),
    {{{"lora_target", "NAME...", "the modules that get an adapter (the decoder's linears)"}, TEXT, true}, BOTH, NULL},
    {{{"lora_exclude", "NAME...", "modules to leave out of those"}, TEXT, true}, BOTH, NULL},
    {{{"adapter", "DIR", "a PEFT folder or hub id to start from; also the KL reference"}, TEXT, false}, BOTH, NULL},
    {{{"freeze_vision", NULL, "leave the vision tower as it is"}, SWITCH, true}, BOTH, "false"},
    {{{"freeze_aligner", NULL, "leave the tower's mergers as they are"}, SWITCH, true}, BOTH, "false"},

    {{{"lr", "X", "the rate (1e-4 in SFT and 1e-5 in GRPO; a tenth of that for every weight)"}, NUMBER(0, 1e3), true},
     BOTH, NULL},
    DEFAULTED("lr_schedule", "NAME", "constant, linear or cosine, after the warm-up", "constant",
              {.choices = "[\"constant\", \"linear\", \"cosine\"]"}, BOTH),
    DEFAULTED("warmup_ratio", "X", "the share of the steps over which the rate rises", "0", NUMBER(0, 1), BOTH),
    {{{"warmup_steps", "X", "those steps by their number; under 1, by their share, rounded down"},
      NUMBER(0, INT32_MAX), true}, BOTH, NULL},
    {{{"min_lr_ratio", "X", "the share of the rate at which a decay ends (0)"}, NUMBER(0, 1), true}, BOTH, NULL},
    DEFAULTED("weight_decay", "X", "AdamW's, on all that trains", "0.01", NUMBER(0, 1e3), BOTH),
    DEFAULTED("adam_beta1", "X", "the decay of the gradient's mean", "0.9", NUMBER(0, 0.999999), BOTH),
    DEFAULTED("adam_beta2", "X", "the decay of its square's", "0.999", NUMBER(0, 0.999999), BOTH),
    DEFAULTED("adam_eps", "X", "added to the root of that", "1e-8", NUMBER(1e-30, 1), BOTH),
    DEFAULTED("max_grad_norm", "X", "clip the gradient to this norm; 0 never clips", "1", NUMBER(0, 1e38), BOTH),

    {{{"steps", "N", "the batches to train on; overrides --epochs"}, COUNT(INT32_MAX), false}, BOTH, NULL},
    {{{"epochs", "N", "the passes over the rows (1)"}, COUNT(1 << 20), false}, BOTH, "1"},
    {{{"max_epochs", "N", "end after this many passes, even short of --steps"}, COUNT(1 << 20), false}, BOTH, NULL},
    DEFAULTED("batch_size", "N", "the examples, or prompts, in a step", "8", COUNT(1 << 20), BOTH),
    DEFAULTED("seed", "N", "of the adapter's start, the rows' order and the rollouts", "0", FROM_0(0x1p63), BOTH),
    {{{"no_shuffle", NULL, "take the rows in the file's order"}, SWITCH, true}, BOTH, "false"},
    {{{"drop_last", NULL, "leave out each epoch's last rows if they fill no batch"}, SWITCH, true}, BOTH, NULL},
    {{{"max_prompt_length", "N", "the most tokens in a row, with its media (the model's context)"},
      COUNT(INT32_MAX), true}, BOTH, NULL},
    {{{"filter_overlong", NULL, "leave out longer rows, rather than refuse them"}, SWITCH, false}, BOTH, NULL},
    {{{"val_data", "FILE", "rows to validate on"}, TEXT, false}, BOTH, NULL},
    {{{"val_every", "N", "the steps between validations (only after the last)"}, COUNT(INT32_MAX), false}, BOTH, NULL},
    {{{"val_before_train", NULL, "also validate the starting weights, as step 0"}, SWITCH, false}, BOTH, NULL},
    {{{"val_group_size", "N", "the replies to each validation row (1)"}, COUNT(1024), false}, GRPO, "1"},
    {{{"val_temperature", "X", "of those replies (0)"}, NUMBER(0, 100), false}, GRPO, "0"},
    {{{"val_top_p", "X", "their top-p (1)"}, NUMBER(1e-9, 1), false}, GRPO, "1"},
    {{{"val_top_k", "N", "their top-k; 0 is off (0)"}, FROM_0(INT32_MAX), false}, GRPO, "0"},
    {{{"save_every", "N", "the steps between checkpoints (see --save-minutes)"}, COUNT(INT32_MAX), false}, BOTH, NULL},
    {{{"save_minutes", "X", "without --save-every, keep one checkpoint about this fresh; 0 keeps none (10)"},
      NUMBER(0, 1e6), false}, BOTH, NULL},
    {{{"keep_last", "N", "the checkpoints to keep (all)"}, COUNT(INT32_MAX), false}, BOTH, NULL},
    {{{"offload_optimizer", NULL, "keep the optimiser's state off the GPU"}, SWITCH, false}, BOTH, NULL},
    {{{"offload_reference", NULL, "keep the reference model's layers off the GPU"}, SWITCH, false}, GRPO, NULL},

    {{{"preset", "NAME", "dapo, dr_grpo or gspo: other defaults for what follows"},
      {.choices = "[\"dapo\", \"dr_grpo\", \"gspo\"]"}, false}, GRPO, NULL},
    DEFAULTED("group_size", "N", "the replies to each prompt", "8", COUNT(1024), GRPO),
    {{{"mini_batch_size", "N", "the prompts in one update (the batch)"}, COUNT(1 << 20), true}, GRPO, NULL},
    DEFAULTED("ppo_epochs", "N", "the passes over each rollout", "1", COUNT(1024), GRPO),
    DEFAULTED("max_tokens", "N", "the most tokens in a reply", "512", COUNT(1 << 24), GRPO),
    DEFAULTED("temperature", "X", "of the rollouts, and of the loss", "1", NUMBER(0.01, 100), GRPO),
    {{{"ignore_eos", NULL, "run every reply to --max-tokens"}, SWITCH, true}, GRPO, "false"},
    DEFAULTED("kl_coef", "X", "the weight of the KL loss; 0 runs no reference", "0", NUMBER(0, 1e6), GRPO),
    DEFAULTED("kl_loss_type", "TYPE", "k1, abs, k2 or k3; with + after it, k2's gradient", "low_var_kl",
              KL_TYPES, GRPO),
    {{{"kl_reward_coef", "X", "take this times a reply's KL off its reward (0)"}, NUMBER(0, 1e6), true}, GRPO, NULL},
    {{{"kl_reward_type", "TYPE", "that KL's estimator: k1, abs, k2 or k3 (k1)"}, KL_TYPES, true}, GRPO, NULL},
    DEFAULTED("entropy_coef", "X", "the weight of the entropy bonus", "0", NUMBER(-1e6, 1e6), GRPO),
    DEFAULTED("clip_ratio_low", "X", "clip the ratio this far below 1", "0.2", NUMBER(0, 1), GRPO),
    DEFAULTED("clip_ratio_high", "X", "and this far above", "0.2", NUMBER(0, 1e6), GRPO),
    DEFAULTED("clip_ratio_c", "X", "the dual clip: the ratio's cap for a negative advantage", "3",
              NUMBER(1.000001, 1e9), GRPO),
    DEFAULTED("loss_mode", "MODE", "vanilla, or gspo for one ratio a reply", "vanilla",
              {.choices = "[\"vanilla\", \"gspo\"]"}, GRPO),
    {{{"loss_agg_mode", "MODE", "how tokens' losses are averaged (token-mean; seq-mean-token-mean for gspo)"},
      {.choices = "[\"token-mean\", \"token-sum\", \"seq-mean-token-sum\", \"seq-mean-token-mean\", "
                  "\"seq-mean-token-sum-norm\"]"}, true}, GRPO, NULL},
    {{{"loss_scale_factor", "X", "what seq-mean-token-sum-norm divides by (--max-tokens)"}, NUMBER(1e-6, 1e9), true},
     GRPO, NULL},
    {{{"no_norm_adv_by_std", NULL, "only subtract the group's mean from each reward"}, SWITCH, true}, GRPO, "false"},
    {{{"filter_groups", NULL, "replace groups whose replies all score alike"}, SWITCH, true}, GRPO, "false"},
    {{{"filter_metric", "NAME", "compare this number of a reward function's instead"}, TEXT, true}, GRPO, NULL},
    // A run that this has stopped must be able to resume with a higher one.
    {{{"max_num_gen_batches", "N", "the most batches that a step draws for that (10)"}, COUNT(1 << 20), false},
     GRPO, "10"},
    DEFAULTED("overlong_buffer", "N", "the last tokens of --max-tokens, over which a penalty grows", "0",
              FROM_0(1 << 24), GRPO),
    DEFAULTED("overlong_penalty", "X", "that penalty at --max-tokens", "1", NUMBER(0, 1e6), GRPO),

    // The engine's that a run cannot follow: its loss is of the whole distribution, under one adapter.
    NEUTRAL("top_p", "[1]"),
    NEUTRAL("top_k", "[0, -1]"),
    NEUTRAL("min_p", "[0]"),
    NEUTRAL("repetition_penalty", "[1]"),
    NEUTRAL("presence_penalty", "[0]"),
    {{{"lora_modules", "NAME=DIR...", NULL}, TEXT, false}, 0, NULL},
    {{{"override_generation_config", "JSON", NULL}, TEXT, false}, 0, NULL},
};

static const struct {
    const char *preset, *name, *value;
} PRESETS[] = {
    {"dapo", "clip_ratio_high", "0.28"},
    {"dapo", "filter_groups", "true"},
    {"dr_grpo", "no_norm_adv_by_std", "true"},
    {"dr_grpo", "loss_agg_mode", "seq-mean-token-sum-norm"},
    {"gspo", "loss_mode", "gspo"},
    {"gspo", "clip_ratio_low", "3e-4"},
    {"gspo", "clip_ratio_high", "4e-4"},
};
// clang-format on

// The engine's options that bear on a run, other than through its rows' digest or the device.
static const char *const ENGINE_OPTIONS[] = {"quant", "max_model_len", "max_num_batched_tokens", "min_pixels",
                                             "max_pixels"};

const struct option *training_option_find(const char *spelling) {
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++)
        if (option_is_spelt(&OPTIONS[i].option, spelling))
            return &OPTIONS[i].option;
    return NULL;
}

bool training_option_check(const struct option *option, qvl_training_method method, const char *spelling,
                           struct error *err) {
    int methods = ((const struct training_option *)option)->methods;
    return (methods & method) || fail(err, ERROR_INVALID, "%s is an option of %s", spelling,
                                      methods == GRPO ? "grpo, not of sft" : "serving, not of training");
}

const qvl_option_info *qvl_training_option_at(qvl_training_method method, int index) {
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++)
        if ((OPTIONS[i].methods & method) && index-- == 0)
            return &OPTIONS[i].option.info;
    return NULL;
}

const qvl_option_info *qvl_training_option_find(const char *name) {
    const struct option *option = training_option_find(name);
    return option ? &option->info : qvl_option_find(name);
}

qvl_options *qvl_training_options_create(qvl_training_method method, qvl_error *err) {
    if (method != QVL_TRAINING_SFT && method != QVL_TRAINING_GRPO) {
        export_error(err, &(struct error){ERROR_INVALID, "there is no such training method"});
        return NULL;
    }
    qvl_options *options = qvl_options_create(err);
    if (options)
        options->method = method;
    return options;
}

// ---- Settling

static bool is_set(const qvl_options *options, const char *name) {
    return json_object_get(options->values, name) != NULL;
}

static bool fall_back(qvl_options *options, const char *name, const char *value, struct error *err) {
    return is_set(options, name) || options_set(options, name, value, err);
}

static bool fall_back_on_count(qvl_options *options, const char *name, int64_t count, struct error *err) {
    char text[32];
    snprintf(text, sizeof text, "%lld", (long long)count);
    return fall_back(options, name, text, err);
}

static bool fill_defaults(qvl_options *options, struct error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(PRESETS); i++)
        if (options_equal(options, "preset", PRESETS[i].preset))
            ok = fall_back(options, PRESETS[i].name, PRESETS[i].value, err);
    if (ok && options_equal(options, "preset", "dapo")) { // its recipe's share: 4,096 tokens of 20,480
        const struct training_option *limit =
            (const struct training_option *)training_option_find("max_tokens");
        ok = fall_back(options, "max_tokens", limit->fallback, err) &&
             fall_back_on_count(options, "overlong_buffer", options_integer(options, "max_tokens") / 5, err);
    }
    for (size_t i = 0; ok && i < COUNT_OF(OPTIONS); i++)
        if ((OPTIONS[i].methods & options->method) && OPTIONS[i].fallback)
            ok = fall_back(options, OPTIONS[i].option.info.name, OPTIONS[i].fallback, err);

    bool is_full = options_integer(options, "lora_rank") == 0;
    if (options->method == QVL_TRAINING_SFT)
        return ok && fall_back(options, "lr", is_full ? "1e-5" : "1e-4", err);
    return ok && fall_back(options, "lr", is_full ? "1e-6" : "1e-5", err) &&
           fall_back_on_count(options, "mini_batch_size", options_integer(options, "batch_size"), err) &&
           fall_back_on_count(options, "loss_scale_factor", options_integer(options, "max_tokens"), err) &&
           fall_back(options, "loss_agg_mode",
                     options_equal(options, "loss_mode", "gspo") ? "seq-mean-token-mean" : "token-mean", err);
}

static bool check_together(const qvl_options *options, struct error *err) {
    bool is_grpo = options->method == QVL_TRAINING_GRPO;
    bool validates = is_set(options, "val_every") || options_switch(options, "val_before_train");
    const struct {
        bool is_wrong;
        const char *message;
    } faults[] = {
        {!is_set(options, "data"), "name the rows to train on, with --data FILE"},
        {!is_set(options, "out"), "name a folder for the run, with --out DIR"},
        {is_grpo && !is_set(options, "reward") && !is_set(options, "reward_cmd"),
         "GRPO needs a reward: give --reward NAME or --reward-cmd COMMAND"},
        {validates && !is_set(options, "val_data"), "--val-every and --val-before-train need --val-data"},
        {options_integer(options, "lora_rank") == 0 && is_set(options, "lora_target"),
         "--lora-target picks an adapter's modules, and --lora-rank 0 trains no adapter"},
        {options_integer(options, "lora_rank") == 0 && is_set(options, "quant"),
         "--quant would round away what --lora-rank 0 learns: train an adapter, or leave --quant out"},
        {(options_integer(options, "lora_rank") == 0 || is_set(options, "adapter")) &&
             is_set(options, "lora_exclude"),
         "--lora-exclude is for a new adapter, so it goes with neither --lora-rank 0 nor --adapter"},
        {options_number(options, "warmup_ratio") > 0 && options_number(options, "warmup_steps") > 0,
         "give --warmup-ratio or --warmup-steps, not both"},
        {is_set(options, "filter_metric") && !options_switch(options, "filter_groups"),
         "--filter-metric needs --filter-groups"},
        {options_integer(options, "mini_batch_size") > options_integer(options, "batch_size"),
         "--mini-batch-size counts prompts, so it can be at most --batch-size"},
        {options_integer(options, "overlong_buffer") > options_integer(options, "max_tokens"),
         "--overlong-buffer can be at most --max-tokens"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        if (faults[i].is_wrong)
            return fail(err, ERROR_INVALID, "%s", faults[i].message);
    return true;
}

qvl_options *training_options_settle(const qvl_options *given, struct error *err) {
    if (!given->method) {
        error_set(err, ERROR_INVALID, "a run's options come from qvl_training_options_create");
        return NULL;
    }
    qvl_options *options = qvl_training_options_create(given->method, NULL);
    if ((options && json_object_update(options->values, given->values) == 0) || fail_memory(err)) {
        options->callbacks = given->callbacks;
        if (fill_defaults(options, err) && check_together(options, err))
            return options;
    }
    qvl_options_destroy(options);
    return NULL;
}

static json_t *with_flag(json_t *identity, const qvl_options *options, const char *name) {
    char flag[64];
    snprintf(flag, sizeof flag, "--%s", name);
    for (char *c = strchr(flag, '_'); c; c = strchr(c, '_'))
        *c = '-';
    return is_set(options, name) ? with_member(identity, flag, options_export(options, name)) : identity;
}

json_t *training_options_identity(const qvl_options *settled) {
    json_t *identity = json_pack("{ss}", "the method", settled->method == QVL_TRAINING_SFT ? "sft" : "grpo");
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++)
        if (OPTIONS[i].option.affects_results)
            identity = with_flag(identity, settled, OPTIONS[i].option.info.name);
    for (size_t i = 0; i < COUNT_OF(ENGINE_OPTIONS); i++)
        identity = with_flag(identity, settled, ENGINE_OPTIONS[i]);
    if (is_set(settled, "adapter")) { // it has its own
        json_object_del(identity, "--lora-rank");
        json_object_del(identity, "--lora-alpha");
    }
    return identity;
}
