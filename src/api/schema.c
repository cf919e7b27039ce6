#include "api/schema.h"

#include <string.h>

#include "engine/sampling.h"
#include "prompt/prompt.h"

static const struct field {
    const char *name;
    struct rule rule;
} FIELDS[] = {
    {"model", {.type = RULE_STRING}},
    {"n", {.type = RULE_INTEGER, .min = 1, .max = SCHEMA_MAX_CHOICES}},
    {"seed", {.type = RULE_INTEGER, .min = -0x1p63, .max = 0x1p63}},
    {"max_tokens", {.type = RULE_INTEGER, .max = INT32_MAX}},
    {"max_completion_tokens", {.type = RULE_INTEGER, .max = INT32_MAX}},
    {"min_tokens", {.type = RULE_INTEGER, .max = INT32_MAX}},
    {"temperature", {.type = RULE_NUMBER, .max = 100}},
    {"top_p", {.type = RULE_NUMBER, .max = 1}},
    {"min_p", {.type = RULE_NUMBER, .max = 1}},
    {"top_k", {.type = RULE_INTEGER, .min = -1, .max = INT32_MAX}},
    {"repetition_penalty", {.type = RULE_NUMBER, .min = 0.01, .max = 100}},
    {"presence_penalty", {.type = RULE_NUMBER, .min = -2, .max = 2}},
    {"frequency_penalty", {.type = RULE_NUMBER, .min = -2, .max = 2}},
    {"logit_bias", {.type = RULE_OBJECT}},
    {"stop", {.type = RULE_ANY}},
    {"stop_token_ids", {.type = RULE_ANY}},
    {"include_stop_str_in_output", {.type = RULE_BOOLEAN}},
    {"ignore_eos", {.type = RULE_BOOLEAN}},
    {"skip_special_tokens", {.type = RULE_BOOLEAN}},
    {"logprobs", {.type = RULE_BOOLEAN}},
    {"top_logprobs", {.type = RULE_INTEGER, .max = MAX_TOP_LOGPROBS}},
    {"prompt_logprobs", {.type = RULE_INTEGER, .max = MAX_TOP_LOGPROBS}},
    {"return_token_ids", {.type = RULE_BOOLEAN}},
    {"stream", {.type = RULE_BOOLEAN}},
    {"stream_options", {.type = RULE_OBJECT}},

    // These cannot change the answer.
    {"user", {.type = RULE_ANY}},
    {"metadata", {.type = RULE_ANY}},
    {"store", {.type = RULE_ANY}},
    {"service_tier", {.type = RULE_ANY}},
    {"safety_identifier", {.type = RULE_ANY}},
    {"prompt_cache_key", {.type = RULE_ANY}},
    {"prompt_cache_retention", {.type = RULE_ANY}},
    {"prediction", {.type = RULE_ANY}},
    {"priority", {.type = RULE_ANY}},
    {"request_id", {.type = RULE_ANY}},

    // These would, so they pass only with a value that asks for nothing.
    {"response_format", {.supported = "[{\"type\": \"text\"}]"}},
    {"structured_outputs", {.supported = "[{}]"}},
    {"tool_choice", {.supported = "[\"auto\", \"none\"]"}},
    {"parallel_tool_calls", {.supported = "[true]"}},
    {"modalities", {.supported = "[[\"text\"]]"}},
    {"best_of", {.supported = "[1]"}},
    {"use_beam_search", {.supported = "[false]"}},
    {"length_penalty", {.supported = "[1]"}},
    {"echo", {.supported = "[false]"}},
    {"add_special_tokens", {.supported = "[false]"}},
    {"bad_words", {.supported = "[[]]"}},
    {"allowed_token_ids", {.supported = "[]"}},
    {"truncate_prompt_tokens", {.supported = "[]"}},
    {"guided_json", {.supported = "[]"}},
    {"guided_regex", {.supported = "[]"}},
    {"guided_choice", {.supported = "[]"}},
    {"guided_grammar", {.supported = "[]"}},
    {"reasoning_effort", {.supported = "[]"}},
    {"chat_template", {.supported = "[]"}},
};

const struct rule *schema_rule(const char *field) {
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++)
        if (strcmp(FIELDS[i].name, field) == 0)
            return &FIELDS[i].rule;
    return NULL;
}

static bool check_fields(json_t *request, struct error *err) {
    if (!json_is_object(request))
        return fail(err, ERROR_INVALID, "a request must be a JSON object, such as {\"messages\": [...]}");
    const char *name;
    json_t *value;
    json_object_foreach(request, name, value) {
        if (json_is_null(value) || prompt_reads_field(name))
            continue;
        const struct rule *rule = schema_rule(name);
        if (!rule)
            return fail(err, ERROR_INVALID, "\"%s\" is not a request field%s", name,
                        strcmp(name, "prompt") == 0 ? "; put the text in \"messages\""
                                                    : "; data of your own can go in \"metadata\"");
        if (!rule_check(rule, name, value, err))
            return false;
    }
    return true;
}

json_t *schema_parse(const char *text, struct error *err) {
    json_error_t why;
    json_t *request = json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &why);
    if (!request) {
        error_set(err, ERROR_INVALID, "the request is not valid JSON: %s", why.text);
    } else if (!check_fields(request, err)) {
        json_decref(request);
        request = NULL;
    }
    return request;
}
