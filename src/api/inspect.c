// Questions about a model and its inputs that run nothing.
#include "api/export.h"
#include "api/inputs.h"
#include "api/instance.h"

static json_t *describe_plan(const struct engine_plan *plan) {
    const struct {
        const char *name;
        int64_t value;
    } figures[] = {
        {"tensor_parallel_size", plan->ranks},
        {"data_parallel_size", plan->replicas},
        {"threads", plan->threads},
        {"max_model_len", plan->max_model_len},
        {"max_num_seqs", plan->max_num_seqs},
        {"max_num_batched_tokens", plan->max_num_batched_tokens},
        {"weight_bytes", plan->weight_bytes},
        {"offloaded_bytes", plan->offloaded_bytes},
        {"activation_bytes", plan->activation_bytes},
        {"kv_bytes", plan->kv_bytes},
        {"kv_tokens", plan->kv_tokens},
        {"image_cache_bytes", plan->image_cache_bytes},
        {"exchanged_bytes", plan->exchanged_bytes},
        {"machine_bytes", plan->machine_bytes},
    };
    json_t *object = json_pack("{ss? so}", "kernel_tier", plan->kernel_tier, "gpu",
                               *plan->gpu_name ? export_string(plan->gpu_name) : json_null());
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        object = with_member(object, figures[i].name, json_integer(figures[i].value));
    return object;
}

static json_t *describe(const qvl_engine *instance) {
    static const char *const kinds[] = {
        [HEAD_TOKENS] = "language model", [HEAD_LABELS] = "classifier", [HEAD_NONE] = "embedder"};
    return json_pack("{ss so ss ss sI sb ss ss ss? so}", "model", instance->name, "folder",
                     export_string(instance->folder), "family", instance->config.family, "kind",
                     kinds[instance->config.head.kind], "parameters", (json_int_t)instance->plan.parameters,
                     "vision", instance->config.has_tower, "device",
                     engine_device_name(instance->engine_options.device), "dtype",
                     instance->engine_options.float32 ? "float32" : "auto", "quant",
                     quant_name(instance->engine_options.quant), "plan", describe_plan(&instance->plan));
}

char *qvl_describe(const qvl_engine *engine, qvl_error *err) {
    return export_result(describe(engine), err);
}

// `adapter` is an item of adapters_list, or NULL for the base model.
static json_t *describe_model(const qvl_engine *instance, const struct weight_version *version,
                              const json_t *adapter, bool is_default) {
    const struct model_config *config = &instance->config;
    json_t *entry =
        json_pack("{ss ss sI ss so ss?}", "id",
                  adapter ? json_string_value(json_member(adapter, "name")) : instance->name, "object",
                  "model", "created", (json_int_t)instance->created, "owned_by", "qvl", "root",
                  adapter ? json_incref(json_member(adapter, "source"))
                          : export_string(options_model(&instance->options)),
                  "parent", adapter ? instance->name : NULL);
    entry = with_member(entry, "max_model_len", json_integer(instance->plan.max_model_len));
    entry = with_member(entry, "weight_version",
                        adapter ? json_incref(json_member(adapter, "weight_version"))
                                : json_string(version->name));
    entry = with_member(entry, "device", json_string(engine_device_name(instance->engine_options.device)));
    entry = with_member(entry, "vision", json_boolean(config->has_tower));
    entry = with_member(entry, "coordinates",
                        config->has_tower ? json_string(prompt_coordinates(config)) : json_null());
    int64_t pixels =
        json_is_true(json_member(adapter, "has_max_pixels")) ? 0 : instance->interactive_max_pixels;
    entry = with_member(entry, "interactive_max_pixels", pixels ? json_integer(pixels) : json_null());
    return with_member(entry, "default", json_boolean(is_default));
}

char *qvl_models(const qvl_engine *engine, qvl_error *err) {
    struct weight_version version = engine_version(engine->engine);
    json_t *adapters = adapters_list(engine, &version), *data = adapters ? json_array() : NULL;
    data =
        with_item(data, describe_model(engine, &version, NULL, !options_string(&engine->options, "adapter")));
    for (size_t i = 1; options_served_name(&engine->options, i); i++)
        data = with_item(data, with_member(describe_model(engine, &version, NULL, false), "id",
                                           export_string(options_served_name(&engine->options, i))));
    for (size_t i = 0; i < json_array_size(adapters); i++) {
        const json_t *adapter = json_array_get(adapters, i);
        data = with_item(
            data, describe_model(engine, &version, adapter, json_is_true(json_member(adapter, "default"))));
    }
    json_decref(adapters);
    return export_result(with_member(json_pack("{ss}", "object", "list"), "data", data), err);
}

static json_t *describe_prompt(const qvl_engine *instance, const char *request, struct error *err) {
    // A prompt that is too long to run here is still worth seeing.
    struct prompt_context context = instance_prompts(instance, adapters_default_pixels(instance));
    context.max_tokens = MAX(context.max_tokens, instance->config.decoder.max_positions);

    json_t *body = instance_parse_request(instance, request, REQUEST_CHAT, err), *result = NULL;
    struct inputs inputs = {};
    struct buffer text = {};
    if (body && inputs_of_chat(&inputs, &context, body, err) &&
        prompt_describe(&context, &inputs.items[0].prompt, &text, err)) {
        result =
            json_pack("{sI ss% so sO}", "tokens", (json_int_t)inputs.tokens, "text", buffer_string(&text),
                      text.size, "token_ids", input_ids(&inputs.items[0]), "media", inputs.media);
        if (!result)
            (void)fail_memory(err);
    }
    buffer_free(&text);
    inputs_free(&inputs);
    json_decref(body);
    return result;
}

char *qvl_inspect(const qvl_options *options, const char *request, qvl_error *err) {
    qvl_engine *instance = instance_open_metadata(options, err);
    if (!instance)
        return NULL;
    struct error cause;
    char *text = NULL;
    json_t *adapters = adapters_check_located(instance, &cause);
    json_t *prompt = adapters && request ? describe_prompt(instance, request, &cause) : NULL;
    if (adapters && (prompt || !request)) {
        json_t *report = with_member(describe(instance), "adapters", json_incref(adapters));
        text = export_json(prompt ? with_member(report, "prompt", prompt) : report, &cause);
    }
    json_decref(adapters);
    instance_release(instance);
    if (!text)
        export_error(err, &cause);
    return text;
}

char *qvl_split_file(const qvl_engine *engine, const char *source, qvl_error *err) {
    struct error cause;
    json_t *parts = prompt_parts_of_file(&engine->prompts, source, &cause);
    char *text = parts ? export_json(parts, &cause) : NULL;
    if (!text)
        export_error(err, &cause);
    return text;
}
