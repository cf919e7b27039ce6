// What `make bench` sets qvl's times against, as a line of JSON. `usage` has the rest.
#include <stdio.h>
#include <stdlib.h>

#include "../engine/costs.h"
#include "base/machine.h"
#include "engine/plan.h"
#include "peaks.h"

static const char usage[] =
    "usage: speed_limits                           this machine's memory bandwidth and multiply peaks\n"
    "       speed_limits FOLDER WIDTH HEIGHT ROWS  the work in a prompt of ROWS tokens with such a picture,\n"
    "                                              and in a token after it\n";

static bool print_peaks(struct error *err) {
    struct pool *pool = pool_create(machine_probe("").threads, err);
    struct peaks peaks;
    bool ok = pool && peaks_measure(pool, &peaks, err);
    if (ok)
        printf("{\"threads\": %d, \"bytes\": %.4g, \"int16\": %.4g, \"int8\": %.4g}\n", pool_threads(pool),
               peaks.bytes, peaks.int16, peaks.int8);
    pool_destroy(pool);
    return ok;
}

static bool print_work(const char *folder, long width, long height, long rows, struct error *err) {
    static struct model_config config;
    if (!config_load(folder, &config, err))
        return false;
    struct backend backend = {.ops = plan_find_ops(&(struct engine_options){.device = DEVICE_CPU}, err)};
    struct model *model = backend.ops ? model_describe(&config, err) : NULL;
    if (!model)
        return false;
    model->backend = &backend; // for the sizes of packed matrices alone
    int side = MAX(config.tower.patch * config.tower.merge, 1);
    struct token_grid grid = {1, (int)(height / side), (int)(width / side)};
    printf(
        "{\"prompt_operations\": %.5g, \"token_operations\": %.5g, \"kv_bytes\": %lld, \"weight_bytes\": {",
        tower_operations(model, grid) + prefill_operations(model, rows), prefill_operations(model, 1),
        (long long)kv_token_bytes(model));
    for (enum quant quant = QUANT_NONE; quant <= QUANT_Q4; quant++) {
        model_quantise(model, quant);
        printf("\"%d\": %lld%s", 16 >> quant, (long long)decode_weight_bytes(model),
               quant == QUANT_Q4 ? "}}\n" : ", ");
    }
    model->backend = NULL;
    model_destroy(model);
    return true;
}

int main(int argc, char **argv) {
    static struct error err;
    if (argc != 1 && argc != 5) {
        fputs(usage, stderr);
        return 2;
    }
    bool ok = argc == 1 ? print_peaks(&err)
                        : print_work(argv[1], strtol(argv[2], NULL, 10), strtol(argv[3], NULL, 10),
                                     strtol(argv[4], NULL, 10), &err);
    if (!ok)
        fprintf(stderr, "speed_limits: %s\n", err.message);
    return !ok;
}
