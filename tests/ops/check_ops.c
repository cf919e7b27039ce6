// check_ops [--time | --shapes] [--only GROUP] [TIER...]
// check_ops --ranks COUNT
//
// A tier is one of the CPU's, or cuda. The default is all that this machine runs. --shapes checks the
// published models' true sizes in the default precision, which takes a GPU to be quick. --ranks checks NCCL's
// collectives among that many GPUs.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/machine.h"
#include "ops/cpu/cpu.h"
#include "ops/harness.h"

static const struct {
    const char *name;
    void (*check)(struct subject *subject);
    void (*check_shapes)(struct subject *subject);
} groups[] = {
    {"transfers", check_transfers, NULL}, {"rows", check_rows, NULL},
    {"pick", check_pick, NULL},           {"linear", check_linear, check_true_linear},
    {"quantised", check_quantised, NULL}, {"experts", check_experts, check_true_experts},
    {"codes", check_cuda_codes, NULL},    {"attention", check_attention, check_true_attention},
    {"steps", check_steps, NULL},         {"training", check_training, check_true_training},
};

static bool open_subject(struct subject *subject, const struct fixture *fixture,
                         const struct options *options) {
    struct error err;
    forget_failure();
    begin_case("start");
    return fixture->open(subject, options, &err) || expect(subject, false, "%s", err.message);
}

void run_groups(struct subject *subject, const struct fixture *fixture, const struct options *options) {
    if (options->is_timing) {
        if (!open_subject(subject, fixture, options))
            return;
        bool is_training = options->only && strcmp(options->only, "training") == 0;
        if (!is_training)
            fixture->time(subject);
        if (is_training || !options->only)
            time_training(subject);
        fixture->close(subject, options);
        return;
    }
    if (options->is_shapes && subject->is_float32)
        return;
    double start = clock_seconds();
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        void (*check)(struct subject *) = options->is_shapes ? groups[i].check_shapes : groups[i].check;
        if (!check || (options->only && strcmp(options->only, groups[i].name) != 0) ||
            !open_subject(subject, fixture, options))
            continue;
        check(subject);
        fixture->close(subject, options);
    }
    printf("ran %s %s in %.1f s\n", subject->tier, subject->precision, clock_seconds() - start);
}

// On the CPU the other setting is another number of threads. Memory passes freely between the two.
struct cpu_subject {
    struct subject subject;
    const struct ops *ops;
    struct backend *backends[2];
};

static bool use_threads(struct subject *subject, enum sweep sweep, int index) {
    (void)sweep;
    subject->backend = ((struct cpu_subject *)subject)->backends[index == 1];
    snprintf(subject->setting, sizeof subject->setting, "%s", index == 1 ? "3 threads" : "");
    return index <= 1;
}

static void close_cpu(struct subject *subject, const struct options *options) {
    (void)options;
    for (int i = 0; i < 2; i++)
        backend_destroy(((struct cpu_subject *)subject)->backends[i]);
}

static bool open_cpu(struct subject *subject, const struct options *options, struct error *err) {
    struct cpu_subject *cpu = (struct cpu_subject *)subject;
    cpu->backends[0] = cpu_create(cpu->ops, options->is_timing ? machine_probe("").threads : 1, err);
    cpu->backends[1] = cpu_create(cpu->ops, 3, err);
    subject->backend = cpu->backends[0];
    if (cpu->backends[0] && cpu->backends[1])
        return true;
    close_cpu(subject, options);
    return false;
}

static bool run_tier(const char *name, const struct options *options, struct error *err) {
    if (strcmp(name, "cuda") == 0)
        return run_cuda(options, err);
    const struct cpu_tier *tier = cpu_find_tier(name, err);
    for (int is_float32 = 0; tier && is_float32 < 2; is_float32++) {
        struct cpu_subject cpu = {
            {tier->name, is_float32 ? "float32" : "int16", is_float32, .use_setting = use_threads},
            .ops = is_float32 ? tier->float32 : tier->int16};
        run_groups(&cpu.subject, &(struct fixture){open_cpu, close_cpu, time_operations}, options);
    }
    return tier != NULL;
}

static int print_usage(void) {
    fputs("usage: check_ops [--time | --shapes] [--only GROUP] [TIER...]\n       check_ops --ranks "
          "COUNT\ngroups:",
          stderr);
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        fprintf(stderr, " %s", groups[i].name);
    fputc('\n', stderr);
    return 2;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0); // a crash loses no message
    if (argc == 3 && strcmp(argv[1], "--ranks") == 0) {
        long count = strtol(argv[2], NULL, 10);
        return count >= 1 && count <= MAX_PEERS ? run_peers((int)count) : print_usage();
    }
    struct options options = {};
    int first = 1;
    for (; first < argc && argv[first][0] == '-'; first++) {
        if (strcmp(argv[first], "--time") == 0)
            options.is_timing = true;
        else if (strcmp(argv[first], "--shapes") == 0)
            options.is_shapes = true;
        else if (strcmp(argv[first], "--only") == 0 && first + 1 < argc)
            options.only = argv[++first];
        else
            return print_usage();
    }

    struct error err;
    const char *const all[] = {"avx512", "avx2", "dotprod", "neon", "generic", "cuda"};
    for (size_t i = 0; first == argc && i < COUNT_OF(all); i++)
        run_tier(all[i], &options, &err);
    for (int i = first; i < argc; i++) {
        begin_case("start");
        if (!run_tier(argv[i], &options, &err))
            expect(&(struct subject){argv[i], .precision = "tier"}, false, "%s", err.message);
    }
    return report_verdicts();
}
