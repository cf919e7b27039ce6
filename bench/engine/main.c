// Times the scheduler, stepper and model of one shape, with random weights. `usage` has the rest.
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "engine/plan.h"
#include "weights.h"
#include "workloads.h"

enum {
    MAX_WORKLOADS = 64,
    MAX_SETTINGS = 64,
    MAX_RUNS = 99,
};

static const char usage[] =
    "usage: engine_bench [OPTION]... FOLDER [WORKLOAD[:KEY=N,...]]...\n"
    "\n"
    "FOLDER holds a checkpoint's JSON files, as `python -m bench.shapes` writes them. Each workload (by\n"
    "default, all) runs once to warm up, and its median run is then printed as a line of JSON.\n"
    "\n"
    "  --device cpu|cuda      by default cuda\n"
    "  --float32\n"
    "  --quant q8|q4\n"
    "  --runs N               by default 3\n"
    "  --kv-cache-gb N\n"
    "  --cpu-offload-gb N\n"
    "  --profile              run once more, and print the time by kernel\n"
    "  --set KEY=N,...        run the workloads under these settings; it may repeat. The keys are\n"
    "                         is_portable, no_graphs, no_overlap, no_library, product_tile,\n"
    "                         attention_tile, max_num_seqs and max_num_batched_tokens, all 0 by default\n"
    "\n"
    "Workloads, and the keys that change them:\n";

static const struct workload known_workloads[] = {
    {"decode", WORKLOAD_DECODE, 1, 1, 325, 256, 0},
    {"decode-long", WORKLOAD_DECODE, 1, 1, 16000, 256, 0},
    {"decode-8", WORKLOAD_DECODE, 8, 1, 325, 256, 0},
    {"decode-32", WORKLOAD_DECODE, 32, 1, 325, 256, 0},
    {"decode-64", WORKLOAD_DECODE, 64, 1, 325, 256, 0},
    {"tower", WORKLOAD_TOWER, 1, 1, 1, 1, 1024},
    {"tower-448", WORKLOAD_TOWER, 1, 1, 1, 1, 448},
    {"tower-2048", WORKLOAD_TOWER, 1, 1, 1, 1, 2048},
    {"prefill", WORKLOAD_PREFILL, 1, 1, 4096, 1, 0},
    {"prefill-8", WORKLOAD_PREFILL, 8, 1, 1024, 1, 0},
    {"rollout", WORKLOAD_ROLLOUT, 32, 8, 221, 256, 448},
};

struct setting {
    const char *name;
    int is_portable, no_graphs, no_overlap, no_library, product_tile, attention_tile;
    int max_num_seqs, max_num_batched_tokens;
};

struct call {
    const char *folder, *device;
    struct engine_options options;
    int runs;
    bool profiles;
    struct workload workloads[MAX_WORKLOADS];
    struct setting settings[MAX_SETTINGS];
    int workload_count, setting_count;
};

struct field {
    const char *key;
    int *value;
};

static bool parse_number(const char *text, size_t length, int least, int most, int *value,
                         struct error *err) {
    char *end;
    long number = strtol(text, &end, 10);
    if (length == 0 || end != text + length || number < least || number > most)
        return fail(err, ERROR_INVALID, "'%.*s' is no number from %d to %d", (int)length, text, least, most);
    *value = (int)number;
    return true;
}

static bool starts_with_word(const char *text, const char *word, const char *ends) {
    return strcspn(text, ends) == strlen(word) && strncmp(text, word, strlen(word)) == 0;
}

// Reads KEY=N,KEY=N into `fields`, which end with an empty one.
static bool parse_fields(const char *text, const struct field *fields, int least, struct error *err) {
    while (*text) {
        const struct field *field = fields;
        while (field->key && !starts_with_word(text, field->key, "="))
            field++;
        if (!field->key || !strchr(text, '='))
            return fail(err, ERROR_INVALID, "'%s' does not start with a known KEY=", text);
        text = strchr(text, '=') + 1;
        size_t length = strcspn(text, ",");
        if (!parse_number(text, length, least, 1 << 20, field->value, err))
            return false;
        text += length + (text[length] == ',');
    }
    return true;
}

static bool add_setting(struct call *call, const char *text, struct error *err) {
    if (call->setting_count == MAX_SETTINGS)
        return fail(err, ERROR_INVALID, "there are more than %d settings", MAX_SETTINGS);
    struct setting *setting = &call->settings[call->setting_count++];
    const struct field fields[] = {{"is_portable", &setting->is_portable},
                                   {"no_graphs", &setting->no_graphs},
                                   {"no_overlap", &setting->no_overlap},
                                   {"no_library", &setting->no_library},
                                   {"product_tile", &setting->product_tile},
                                   {"attention_tile", &setting->attention_tile},
                                   {"max_num_seqs", &setting->max_num_seqs},
                                   {"max_num_batched_tokens", &setting->max_num_batched_tokens},
                                   {0}};
    setting->name = text;
    return parse_fields(text, fields, 0, err);
}

static bool add_workload(struct call *call, const char *text, struct error *err) {
    const struct workload *known = known_workloads, *end = known + COUNT_OF(known_workloads);
    while (known < end && !starts_with_word(text, known->name, ":"))
        known++;
    if (known == end)
        return fail(err, ERROR_INVALID, "there is no workload '%s'", text);
    if (call->workload_count == MAX_WORKLOADS)
        return fail(err, ERROR_INVALID, "there are more than %d workloads", MAX_WORKLOADS);
    struct workload *workload = &call->workloads[call->workload_count++];
    const struct field fields[] = {{"requests", &workload->requests}, {"choices", &workload->choices},
                                   {"prompt", &workload->prompt},     {"tokens", &workload->tokens},
                                   {"side", &workload->side},         {0}};
    *workload = *known;
    workload->name = text;
    return !strchr(text, ':') || parse_fields(strchr(text, ':') + 1, fields, 1, err);
}

static void print_usage(void) {
    fputs(usage, stdout);
    for (const struct workload *one = known_workloads; one < known_workloads + COUNT_OF(known_workloads);
         one++)
        if (one->kind == WORKLOAD_TOWER)
            printf("  %-12s side=%d\n", one->name, one->side);
        else
            printf("  %-12s requests=%d,choices=%d,prompt=%d,tokens=%d,side=%d\n", one->name, one->requests,
                   one->choices, one->prompt, one->tokens, one->side);
}

static bool parse_gigabytes(const char *text, int64_t *bytes, struct error *err) {
    int count = 0;
    bool ok = parse_number(text, strlen(text), 0, 1 << 20, &count, err);
    *bytes = (int64_t)count << 30;
    return ok;
}

static bool parse_option(struct call *call, int letter, struct error *err) {
    switch (letter) {
    case 'd':
        call->device = optarg;
        return true;
    case 'f':
        call->options.float32 = true;
        return true;
    case 'q':
        call->options.quant = strcmp(optarg, quant_name(QUANT_Q4)) == 0 ? QUANT_Q4 : QUANT_Q8;
        return strcmp(optarg, quant_name(call->options.quant)) == 0 ||
               fail(err, ERROR_INVALID, "--quant is q8 or q4");
    case 'r':
        return parse_number(optarg, strlen(optarg), 1, MAX_RUNS, &call->runs, err);
    case 'k':
        return parse_gigabytes(optarg, &call->options.kv_cache_memory_bytes, err);
    case 'o':
        return parse_gigabytes(optarg, &call->options.offload_bytes, err);
    case 'p':
        call->profiles = true;
        return true;
    case 's':
        return add_setting(call, optarg, err);
    default:
        return fail(err, ERROR_INVALID, "see --help");
    }
}

static bool parse_call(struct call *call, int argc, char **argv, struct error *err) {
    static const struct option options[] = {{"device", required_argument, NULL, 'd'},
                                            {"float32", no_argument, NULL, 'f'},
                                            {"quant", required_argument, NULL, 'q'},
                                            {"runs", required_argument, NULL, 'r'},
                                            {"kv-cache-gb", required_argument, NULL, 'k'},
                                            {"cpu-offload-gb", required_argument, NULL, 'o'},
                                            {"profile", no_argument, NULL, 'p'},
                                            {"set", required_argument, NULL, 's'},
                                            {0}};
    for (int letter; (letter = getopt_long(argc, argv, "", options, NULL)) != -1;)
        if (!parse_option(call, letter, err))
            return false;
    if (optind == argc)
        return fail(err, ERROR_INVALID, "name a folder; see --help");
    call->folder = argv[optind];
    for (int i = optind + 1; i < argc; i++)
        if (!add_workload(call, argv[i], err))
            return false;
    if (call->workload_count == 0) {
        memcpy(call->workloads, known_workloads, sizeof known_workloads);
        call->workload_count = COUNT_OF(known_workloads);
    }
    return call->setting_count > 0 || add_setting(call, "", err);
}

static int fastest_first(const void *a, const void *b) {
    const struct timing *left = a, *right = b;
    return (left->seconds > right->seconds) - (left->seconds < right->seconds);
}

static void print_amount(const char *name, double value) {
    if (value > 0)
        printf(", \"%s\": %.5g", name, value);
}

// `timings` are in order. The counts are the mean of a whole run.
static void print_timings(const struct timing *timings, int runs, struct cuda_counts before,
                          struct cuda_counts after) {
    const struct timing *median = &timings[runs / 2];
    print_amount("seconds", median->seconds);
    print_amount("spread", (timings[runs - 1].seconds - timings[0].seconds) / median->seconds);
    print_amount("first_tokens_s", median->first_tokens_seconds);
    print_amount("tokens_per_s", median->tokens / median->seconds);
    print_amount("bytes_per_token", median->bytes / MAX(median->tokens, 1));
    print_amount("gb_per_s", median->bytes / median->seconds / 1e9);
    print_amount("operations", median->operations);
    print_amount("tflop_per_s", median->operations / median->seconds / 1e12);
    print_amount("preemptions", (double)median->preemptions);
    print_amount("launches", (double)(after.launches - before.launches) / runs);
    print_amount("captures", (double)(after.captures - before.captures) / runs);
    print_amount("replays", (double)(after.replays - before.replays) / runs);
    print_amount("library_products", (double)(after.library_products - before.library_products) / runs);
    print_amount("library_refusals", (double)after.library_refusals);
}

static bool measure(const struct call *call, const struct setting *setting, const struct workload *workload,
                    struct stepper *stepper, struct error *err) {
    const struct backend *backend = stepper->scheduler.model->backend;
    struct timing timings[MAX_RUNS];
    bool ok = workload_run(workload, stepper, NULL, timings, err);
    struct cuda_counts before = device_counts(backend);
    for (int i = 0; ok && i < call->runs; i++)
        ok = workload_run(workload, stepper, NULL, &timings[i], err);
    if (!ok)
        return false;
    qsort(timings, call->runs, sizeof timings[0], fastest_first);
    printf("{\"workload\": \"%s\"", workload->name);
    if (*setting->name)
        printf(", \"set\": \"%s\"", setting->name);
    print_timings(timings, call->runs, before, device_counts(backend));
    puts("}");

    struct profile profile = {};
    if (call->profiles && !workload_run(workload, stepper, &profile, timings, err))
        return false;
    if (profile.count > 0)
        profile_print(&profile);
    return true;
}

static struct engine_options options_for(const struct call *call, const struct setting *setting) {
    struct engine_options options = call->options;
    options.drafts.is_off = true; // random weights repeat themselves
    options.max_num_seqs = setting->max_num_seqs;
    options.max_num_batched_tokens = setting->max_num_batched_tokens;
    return options;
}

// A workload that fails does not stop the others.
static bool run_setting(const struct call *call, const struct setting *setting, const struct model *model,
                        const struct engine_plan *plan, struct error *err) {
    struct engine_options options = options_for(call, setting);
    device_tune(model->backend,
                (struct cuda_tuning){setting->is_portable, setting->no_graphs, setting->no_library,
                                     setting->product_tile, setting->attention_tile,
                                     .no_overlap = setting->no_overlap});
    struct stepper stepper;
    bool is_ready = stepper_init(&stepper, model, plan, &options, err), ok = is_ready;
    for (int i = 0; is_ready && i < call->workload_count; i++) {
        struct error failure;
        if (measure(call, setting, &call->workloads[i], &stepper, &failure))
            continue;
        fprintf(stderr, "engine_bench: %s: %s\n", call->workloads[i].name, failure.message);
        ok = fail(err, failure.kind, "a workload failed");
    }
    stepper_free(&stepper);
    return ok;
}

static bool load(struct model *model, struct backend *backend, const struct engine_options *options,
                 const struct engine_plan *plan, struct error *err) {
    model_quantise(model, options->quant);
    double began = clock_seconds();
    if (!model_pack(model, backend, options->offload_bytes, NULL, err))
        return false;
    double seconds = clock_seconds() - began;
    printf("{\"workload\": \"load\", \"parameters\": %lld", (long long)plan->parameters);
    print_amount("seconds", seconds);
    print_amount("gb_per_s", (double)plan->parameters * sizeof(uint16_t) / seconds / 1e9);
    print_amount("kv_tokens", (double)plan->kv_tokens);
    puts("}");
    return true;
}

static bool run(struct call *call, struct error *err) {
    static struct model_config config;
    static struct engine_plan plans[MAX_SETTINGS];
    if (!config_load(call->folder, &config, err) ||
        !engine_choose_device(&call->options, call->device, NULL, err))
        return false;
    call->options.tokenizer_size = config.decoder.vocab_size;
    // All before the weights, as a plan counts on the memory that is free.
    for (int i = 0; i < call->setting_count; i++) {
        struct engine_options options = options_for(call, &call->settings[i]);
        if (!engine_make_plan(&config, &options, &plans[i], err) || !plan_check_fit(&plans[i], &options, err))
            return false;
    }

    struct random_weights weights = {};
    struct backend *backend = plan_create_backend(plan_find_ops(&call->options, err), plans->threads, err);
    struct model *model = backend ? model_describe(&config, err) : NULL;
    bool is_loaded = model && random_weights_init(&weights, model, plans->threads, err) &&
                     load(model, backend, &call->options, plans, err);
    bool ok = is_loaded;
    for (int i = 0; is_loaded && i < call->setting_count; i++)
        ok &= run_setting(call, &call->settings[i], model, &plans[i], err);
    model_destroy(model);
    random_weights_free(&weights);
    backend_destroy(backend);
    return ok;
}

int main(int argc, char **argv) {
    static struct call call = {.device = "cuda", .runs = 3};
    static struct error err;
    if (argc == 2 && strcmp(argv[1], "--help") == 0) {
        print_usage();
        return 0;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    int status = !parse_call(&call, argc, argv, &err) ? 2 : !run(&call, &err);
    if (status)
        fprintf(stderr, "engine_bench: %s\n", err.message);
    return status;
}
