// Questions about a model and its inputs that run nothing.
#include "api/export.h"
#include "api/instance.h"
#include "api/reply.h"
#include "api/schema.h"

static json_t *describe_plan(const struct engine_plan *plan) {
    const struct {
        const char *name;
        int64_t value;
    } figures[] = {
        {"threads", plan->threads},
        {"max_model_len", plan->max_model_len},
        {"max_num_seqs", plan->max_num_seqs},
        {"max_num_batched_tokens", plan->max_num_batched_tokens},
        {"weight_bytes", plan->weight_bytes},
        {"activation_bytes", plan->activation_bytes},
        {"kv_bytes", plan->kv_bytes},
        {"kv_tokens", plan->kv_tokens},
        {"image_cache_bytes", plan->image_cache_bytes},
        {"machine_bytes", plan->machine_bytes},
    };
    json_t *object = json_pack("{ss}", "kernel_tier", plan->kernel_tier);
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        object = with_member(object, figures[i].name, json_integer(figures[i].value));
    return object;
}

static json_t *describe(const qvl_engine *instance) {
    return json_pack("{ss so ss sI sb ss so}", "model", instance->name, "folder",
                     export_string(instance->folder), "family", instance->config.family, "parameters",
                     (json_int_t)instance->plan.parameters, "vision", instance->config.has_tower, "dtype",
                     instance->engine_options.float32 ? "float32" : "auto", "plan",
                     describe_plan(&instance->plan));
}

char *qvl_describe(const qvl_engine *engine, qvl_error *err) {
    struct error cause;
    char *text = export_json(describe(engine), &cause);
    if (!text)
        export_error(err, &cause);
    return text;
}

static json_t *describe_prompt(const qvl_engine *instance, const char *request, struct error *err) {
    // A prompt that is too long to run here is still worth seeing.
    struct prompt_context context = instance->prompts;
    context.max_tokens = MAX(context.max_tokens, instance->config.decoder.max_positions);

    json_t *body = schema_parse(request, err), *media = NULL, *result = NULL;
    struct prompt prompt = {0};
    struct buffer text = {0};
    if (body && prompt_build(&context, body, &prompt, &media, err) &&
        prompt_describe(&context, &prompt, &text, err)) {
        result =
            json_pack("{sI ss% so sO}", "tokens", (json_int_t)prompt.row_count, "text", buffer_string(&text),
                      text.size, "token_ids", reply_prompt_ids(&prompt), "media", media);
        if (!result)
            (void)fail_memory(err);
    }
    buffer_free(&text);
    prompt_free(&prompt);
    json_decref(media);
    json_decref(body);
    return result;
}

char *qvl_inspect(const qvl_options *options, const char *request, qvl_error *err) {
    qvl_engine *instance = instance_open_metadata(options, err);
    if (!instance)
        return NULL;
    struct error cause;
    char *text = NULL;
    if (!request) {
        text = export_json(describe(instance), &cause);
    } else {
        json_t *prompt = describe_prompt(instance, request, &cause);
        if (prompt)
            text = export_json(with_member(describe(instance), "prompt", prompt), &cause);
    }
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
