// qvl inspect
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/message.h"

static long long integer(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static const char *string(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static void print_model(const json_t *report) {
    const json_t *plan = json_object_get(report, "plan");
    double parameters = (double)integer(report, "parameters");
    printf("Model    %s: %s, %.2f %s parameters%s\n", string(report, "model"), string(report, "family"),
           parameters * (parameters < 1e9 ? 1e-6 : 1e-9), parameters < 1e9 ? "million" : "billion",
           json_is_true(json_object_get(report, "vision")) ? "" : ", text only");
    if (strcmp(string(report, "kind"), "language model") != 0)
        printf("Kind     %s\n", string(report, "kind"));
    printf("Folder   %s\n", string(report, "folder"));
    const json_t *adapters = json_object_get(report, "adapters");
    for (size_t i = 0; i < json_array_size(adapters); i++) {
        const json_t *adapter = json_array_get(adapters, i);
        printf("Adapter  %s: %s\n", string(adapter, "name"),
               json_is_true(json_object_get(adapter, "matched"))
                   ? "fits the model"
                   : "readable; matching it needs the model's weights");
    }
    const char *precision = *string(report, "quant") ? "quant" : "dtype";
    if (*string(plan, "gpu"))
        printf("Engine   device %s (%s), %s %s\n", string(report, "device"), string(plan, "gpu"), precision,
               string(report, precision));
    else
        printf("Engine   device %s, %s %s, %s kernels, threads %lld\n", string(report, "device"), precision,
               string(report, precision), string(plan, "kernel_tier"), integer(plan, "threads"));
    long long ranks = integer(plan, "tensor_parallel_size"), replicas = integer(plan, "data_parallel_size");
    if (ranks * replicas > 1)
        printf("Ranks    %lld: %lld for each copy of the model; limits are a copy's, and memory a rank's\n",
               ranks * replicas, ranks);
    printf("Limits   %lld tokens a request, %lld replies at once, %lld tokens a step\n",
           integer(plan, "max_model_len"), integer(plan, "max_num_seqs"),
           integer(plan, "max_num_batched_tokens"));
}

static void print_memory(const json_t *plan) {
    long long weights = integer(plan, "weight_bytes"), activations = integer(plan, "activation_bytes");
    long long kv = integer(plan, "kv_bytes"), images = integer(plan, "image_cache_bytes");
    long long machine = integer(plan, "machine_bytes"), offloaded = integer(plan, "offloaded_bytes");
    puts("\nMemory");
    printf("  weights      %10s\n", figure_of_bytes(weights).text);
    printf("  activations  %10s\n", figure_of_bytes(activations).text);
    printf("  KV cache     %10s  at most, for %lld tokens\n", figure_of_bytes(kv).text,
           integer(plan, "kv_tokens"));
    printf("  image cache  %10s  at most\n", figure_of_bytes(images).text);
    printf("  total        %10s  of %s %s\n", figure_of_bytes(weights + activations + kv + images).text,
           figure_of_bytes(machine).text,
           *string(plan, "gpu") ? "that qvl may use on the GPU" : "on this machine");
    if (offloaded)
        printf("  offloaded    %10s  of weights, on the host\n", figure_of_bytes(offloaded).text);
    long long exchanged = integer(plan, "exchanged_bytes");
    if (exchanged)
        printf("  exchanged    %10s  among the ranks, for each token\n", figure_of_bytes(exchanged).text);
}

static void print_media(const json_t *item) {
    const json_t *original = json_object_get(item, "original_size"),
                 *resized = json_object_get(item, "resized_size");
    const json_t *times = json_object_get(item, "times");
    printf("  %s %s", string(item, "type"), string(item, "source"));
    if (integer(item, "page") > 0)
        printf(", page %lld", integer(item, "page"));
    printf(": %lld x %lld, read at %lld x %lld", integer(original, "width"), integer(original, "height"),
           integer(resized, "width"), integer(resized, "height"));
    if (json_array_size(times) > 0)
        printf(", %lld frames from %.1f to %.1f s", integer(item, "frames"),
               json_number_value(json_array_get(times, 0)),
               json_number_value(json_array_get(times, json_array_size(times) - 1)));
    printf(", %lld tokens\n", integer(item, "tokens"));
}

static void print_prompt(const json_t *prompt, long long max_model_len) {
    const json_t *media = json_object_get(prompt, "media");
    printf("\nPrompt   %lld tokens%s\n", integer(prompt, "tokens"),
           integer(prompt, "tokens") >= max_model_len ? ", which leaves no room for a reply" : "");
    for (size_t i = 0; i < json_array_size(media); i++)
        print_media(json_array_get(media, i));
    printf("\n%s\n", string(prompt, "text"));
}

static bool print_report(const char *text) {
    json_t *report = json_loads(text, JSON_ALLOW_NUL, NULL);
    if (!report)
        return console_fail_memory();
    const json_t *plan = json_object_get(report, "plan"), *prompt = json_object_get(report, "prompt");
    print_model(report);
    print_memory(plan);
    if (prompt)
        print_prompt(prompt, integer(plan, "max_model_len"));
    json_decref(report);
    return true;
}

static bool inspect(const struct call *call, const struct conversation *conversation) {
    bool has_prompt = conversation->text || call->attachment_count > 0 || call->system;
    char *request = has_prompt ? conversation_request(conversation, false) : NULL;
    if (has_prompt && !request)
        return false;
    qvl_error err;
    char *report = qvl_inspect(call->options, request, &err);
    free(request);
    console_end_progress();
    if (!report)
        return console_fail_with(&err);
    bool ok = true;
    if (call->json)
        puts(report);
    else
        ok = print_report(report);
    qvl_free(report);
    return ok;
}

enum exit_status command_inspect(const struct call *call) {
    if (!conversation_check_operands(call))
        return EXIT_WRONG_CALL;
    struct conversation conversation;
    bool ok = conversation_start(&conversation, call, call->operands[0]) && inspect(call, &conversation);
    conversation_free(&conversation);
    return ok ? EXIT_OK : EXIT_FAILED;
}
