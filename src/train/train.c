// A run from start to end: what it opens, and its loop.
#include "train/train.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/machine.h"
#include "engine/plan.h"
#include "train/report.h"
#include "train/resume.h"

// The report is redrawn this often, unless that would take more than a hundredth of the time.
static constexpr double REPORT_INTERVAL_S = 30;
static constexpr double REPORT_COST_RATIO = 100;

static bool should_stop(void *user) {
    const struct train_listener *listener = &((const struct run *)user)->settings->listener;
    return listener->should_stop && listener->should_stop(listener->user);
}

// ---- Opening

static bool open_rewards(struct run *run, struct error *err) {
    if (!run->settings->grpo)
        return true;
    struct reward_options options = run->settings->grpo->rewards;
    options.cancelled = should_stop;
    options.user = run;
    run->rewards = rewards_create(&options, err);
    return run->rewards && rewards_check_function(run->rewards, err);
}

static bool open_data(struct run *run, struct error *err) {
    const struct train_settings *settings = run->settings;
    struct dataset_options options = settings->rows;
    options.kind = settings->grpo ? DATASET_PROMPTS : DATASET_LABELLED;
    options.threads = settings->engine->threads ? settings->engine->threads : machine_probe("").threads;
    options.reporter = settings->reporter;
    options.check = settings->grpo ? rewards_check_example : NULL;
    options.user = run->rewards;
    if (settings->grpo) { // a prompt leaves room for a token
        int64_t most = options.prompts->max_tokens - 1;
        options.max_prompt_length = options.max_prompt_length ? MIN(options.max_prompt_length, most) : most;
    }
    run->data = dataset_open(settings->data, &options, err);
    if (run->data && settings->val_data)
        run->val_data = dataset_open(settings->val_data, &options, err);
    return run->data && (!settings->val_data || run->val_data);
}

static bool count_steps(struct run *run, struct error *err) {
    const struct train_settings *settings = run->settings;
    int64_t rows = dataset_summary(run->data)->count;
    run->epoch_batches = settings->drops_last ? rows / settings->batch_size
                                              : batches_in_epoch(run->data, settings->batch_size);
    run->steps = run->scheduled_steps =
        settings->steps ? settings->steps : settings->epochs * run->epoch_batches;
    if (settings->max_epochs)
        run->steps = MIN(run->steps, settings->max_epochs * run->epoch_batches);
    return run->epoch_batches > 0 ||
           fail(err, ERROR_INVALID,
                "%s has %lld rows to train on, too few to fill a batch; lower --batch-size", settings->data,
                (long long)rows);
}

static bool make_plan(struct run *run, struct error *err) {
    const struct train_settings *settings = run->settings;
    struct dataset_summary rows = *dataset_summary(run->data);
    if (run->val_data) {
        const struct dataset_summary *val = dataset_summary(run->val_data);
        rows.longest_prompt = MAX(rows.longest_prompt, val->longest_prompt);
        rows.media_tokens = MAX(rows.media_tokens, val->media_tokens);
        rows.slice_tokens = MAX(rows.slice_tokens, val->slice_tokens);
    }
    if (!budget_make(&run->budget, settings, &rows, err))
        return false;
    json_t *plan = with_member(budget_describe(&run->budget), "rows", json_integer(rows.count));
    plan = with_member(plan, "longest_row", json_integer(rows.longest_prompt));
    char *text = log_format(with_member(plan, "steps", json_integer(run->steps)), err);
    bool ok = text != NULL;
    if (ok && settings->listener.plan)
        settings->listener.plan(settings->listener.user, text);
    free(text);
    // What a resumed run has already saved may yet make room.
    return ok && budget_check(&run->budget, settings, err) &&
           (run->output.record || output_check_room(&run->output, run->budget.saved_bytes, err));
}

// Cores that the model leaves idle decode the next batch. Without any, all decode this one.
static struct feeder *open_feeder(const struct run *run, const struct dataset *dataset, struct error *err) {
    const struct train_settings *settings = run->settings;
    int threads = run->budget.engine.threads;
    int ranks = settings->engine->cluster ? cluster_room(settings->engine->cluster).local_ranks : 1;
    int spare = machine_probe("").threads - ranks * (run->budget.ops->is_device ? 1 : threads);
    bool trains = dataset == run->data, works_ahead = trains && spare > 0;
    struct feeder_options options = {
        .batch_size = settings->batch_size,
        .epoch_batches = trains ? run->epoch_batches : batches_in_epoch(dataset, settings->batch_size),
        .shuffles = trains && settings->shuffles,
        .seed = settings->weights.seed,
        .threads = works_ahead ? MIN(spare, threads) : threads,
        .works_ahead = works_ahead,
    };
    return feeder_create(dataset, &options, err);
}

static bool open_model(struct run *run, struct error *err) {
    const struct train_settings *settings = run->settings;
    run->model = model_open(settings->folder, settings->rows.prompts->config, err);
    if (!run->model)
        return false;
    model_quantise(run->model, settings->engine->quant);
    run->backend = plan_create_backend(run->budget.ops, run->budget.engine.threads, err);
    if (run->backend &&
        model_pack(run->model, run->backend, settings->engine->offload_bytes, settings->reporter, err))
        run->trainable =
            trainable_create(run->model, settings->folder, &settings->weights, settings->reporter, err);
    if (run->trainable)
        run->feeder = open_feeder(run, run->data, err);
    return run->feeder != NULL;
}

static void close_run(struct run *run) {
    feeder_destroy(run->feeder);
    run_free_learners(run);
    trainable_destroy(run->trainable);
    model_destroy(run->model);
    backend_destroy(run->backend);
    dataset_close(run->data);
    dataset_close(run->val_data);
    rewards_destroy(run->rewards);
    json_decref(run->unlogged);
    output_close(&run->output);
}

// ---- The loop

static const struct method *method_of(const struct run *run) {
    return run->settings->grpo ? &grpo_method : &sft_method;
}

// What is done every so many steps is also done after the last.
static bool is_due(const struct run *run, int64_t every) {
    return every > 0 && (run->step % every == 0 || run->step == run->steps);
}

static bool take_step(struct run *run, struct error *err) {
    double started = clock_seconds();
    int64_t batches = run->batches;
    json_t *metrics = json_object();
    if (!method_of(run)->step(run, &batches, &metrics, err)) {
        json_decref(metrics);
        return false;
    }
    double seconds = clock_seconds() - started;
    add_metric(&metrics, "timing_s/step", seconds);
    add_metric(&metrics, "perf/time_per_step", seconds);
    add_metric(&metrics, "perf/throughput",
               json_number_value(json_member(metrics, "perf/total_num_tokens")) / seconds);
    if (!metrics)
        return fail_memory(err);
    run->step++;
    run->batches = batches;
    run->unlogged = metrics;
    run->is_mid_step = false;
    return true;
}

static bool validate(struct run *run, json_t **metrics, struct error *err) {
    double started = clock_seconds();
    run_begin_phase(run, "validation", 0, 1);
    struct feeder *feeder = open_feeder(run, run->val_data, err);
    bool ok = feeder && method_of(run)->validate(run, feeder, metrics, err);
    feeder_destroy(feeder);
    add_metric(metrics, "timing_s/testing", clock_seconds() - started);
    return ok;
}

static bool log_step(struct run *run, struct error *err) {
    const struct train_settings *settings = run->settings;
    bool validates = run->val_data && is_due(run, settings->val_every ? settings->val_every : run->steps);
    json_t *metrics = json_pack("{sI}", "step", (json_int_t)run->step);
    if (json_object_update_missing(metrics, run->unlogged) != 0) {
        json_decref(metrics);
        return fail_memory(err);
    }
    if (validates && !validate(run, &metrics, err)) {
        json_decref(metrics);
        return false;
    }
    char *line = log_format(metrics, err);
    bool ok =
        line && log_append(&run->output.metrics, line, err) && log_flush(&run->output.metrics, false, err);
    if (ok) {
        json_decref(run->unlogged);
        run->unlogged = NULL;
    }
    if (ok && settings->listener.metrics)
        settings->listener.metrics(settings->listener.user, line);
    free(line);
    return ok;
}

// The report is no reason to lose a run.
static void draw_report(const struct run *run) {
    struct error err;
    if (!report_write(run, &err))
        report_notice(run->settings->reporter, "the report was not written: %s", err.message);
}

// So that a run that is killed loses only minutes, even if it asked for no checkpoints.
static bool save_by_clock(struct run *run, double *saved_at, struct error *err) {
    const struct train_settings *settings = run->settings;
    if (settings->save_every || settings->save_interval_s == 0 || run->step == run->steps ||
        clock_seconds() < *saved_at + settings->save_interval_s)
        return true;
    if (!resume_save_checkpoint(run, err))
        return false;
    run->stale_step = run->timed_step;
    run->timed_step = run->step;
    *saved_at = clock_seconds();
    return true;
}

static bool take_steps(struct run *run, struct error *err) {
    if (run->unlogged && !log_step(run, err))
        return false;
    double saved_at = clock_seconds(), report_time = saved_at + REPORT_INTERVAL_S;
    while (run->step < run->steps) {
        if (should_stop(run))
            return fail(err, ERROR_CANCELLED, "cancelled");
        // Older checkpoints go only once a step has shown that the latest one's weights still compute.
        bool is_saved = run->saved_step == run->step;
        if (!take_step(run, err) || (is_saved && !resume_prune(run, err)) || !log_step(run, err) ||
            (is_due(run, run->settings->save_every) && !resume_save_checkpoint(run, err)) ||
            !save_by_clock(run, &saved_at, err))
            return false;
        double now = clock_seconds();
        if (now > report_time) {
            draw_report(run);
            report_time = now + MAX(REPORT_INTERVAL_S, REPORT_COST_RATIO * (clock_seconds() - now));
        }
    }
    return run_try_weights(run, err) && resume_prune(run, err); // no step follows to try the last weights
}

// Saves what can be saved of a run that stops early, and adds to the message where it would resume.
static void salvage(struct run *run, struct error *err) {
    // An interrupt also reaches any ffmpeg that is decoding, and so may first show as that one's failure.
    if (err->kind == ERROR_CANCELLED || should_stop(run))
        error_set(err, ERROR_CANCELLED, "stopped after step %lld of %lld", (long long)run->step,
                  (long long)run->steps);
    else
        error_prefix(err, "step %lld", (long long)MIN(run->step + !run->unlogged, run->steps));
    struct error cause = *err, failure;
    if (cause.kind == ERROR_NUMERIC && run->step > 0) { // such weights are not worth saving
        error_set(err, cause.kind, "%.900s; --resume would only repeat this, so start a new run",
                  cause.message);
        return;
    }
    // Nothing has shown that these weights compute, so they replace no checkpoint.
    bool is_worth_saving = run->step > 0 && !run->is_mid_step && cause.kind != ERROR_DEVICE;
    if (is_worth_saving && !resume_save_checkpoint(run, &failure))
        report_notice(run->settings->reporter, "the run could not be saved: %s", failure.message);
    char path[PATH_MAX];
    if (run->saved_step >= 0 && output_checkpoint_path(&run->output, run->saved_step, path, &failure))
        error_set(err, cause.kind, "%.700s; --resume carries on from %.280s", cause.message, path);
    else if (run->step == 0)
        error_set(err, cause.kind, "%.900s; no step was finished, so a new run may use the same folder",
                  cause.message);
    else
        error_set(err, cause.kind, "%.900s; there is no checkpoint, so --resume starts again", cause.message);
}

static bool carry_out(struct run *run, json_t *record, struct error *err) {
    if (resume_is_finished(run)) {
        report_notice(run->settings->reporter, "the run in %s has already finished", run->output.path);
        draw_report(run);
        return true;
    }
    if (!resume_begin(run, record, err))
        return false;
    bool ok = take_steps(run, err) && resume_save_final(run, record, err);
    if (!ok)
        salvage(run, err);
    draw_report(run);
    if (ok)
        report_notice(run->settings->reporter, "wrote %s/" OUTPUT_FINAL, run->output.path);
    return ok;
}

bool train(const struct train_settings *settings, struct error *err) {
    struct run run = {.settings = settings};
    json_t *record = NULL;
    if (output_claim(&run.output, settings->out, settings->resumes, err) && open_rewards(&run, err) &&
        open_data(&run, err) && count_steps(&run, err) && settings->fetch_weights(settings->fetcher, err) &&
        make_plan(&run, err) && open_model(&run, err))
        record = resume_check(&run, err);
    bool ok = record && carry_out(&run, record, err);
    json_decref(record);
    close_run(&run);
    return ok;
}
