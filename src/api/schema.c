#include "api/schema.h"

#include <string.h>

#include "engine/sampling.h"
#include "prompt/prompt.h"

enum {
    CHAT = REQUEST_CHAT | REQUEST_TOKENIZE,
    COMPLETION = REQUEST_COMPLETION | REQUEST_TOKENIZE,
    BOTH = CHAT | COMPLETION,
    ALL = BOTH | REQUEST_POOLING,
    INPUTS = REQUEST_EMBEDDING | REQUEST_CLASSIFY,
};

static const struct field {
    const char *name;
    struct rule rule;
    int kinds;
} FIELDS[] = {
    {"model", {.type = RULE_STRING}, ALL | REQUEST_DETOKENIZE},
    {"n", {.type = RULE_INTEGER, .min = 1, .max = SCHEMA_MAX_CHOICES}, BOTH},
    {"seed", {.type = RULE_INTEGER, .min = -0x1p63, .max = 0x1p63}, BOTH},
    {"max_tokens", {.type = RULE_INTEGER, .max = INT32_MAX}, BOTH},
    {"max_completion_tokens", {.type = RULE_INTEGER, .max = INT32_MAX}, BOTH},
    {"min_tokens", {.type = RULE_INTEGER, .max = INT32_MAX}, BOTH},
    {"temperature", {.type = RULE_NUMBER, .max = 100}, BOTH},
    {"top_p", {.type = RULE_NUMBER, .max = 1}, BOTH},
    {"min_p", {.type = RULE_NUMBER, .max = 1}, BOTH},
    {"top_k", {.type = RULE_INTEGER, .min = -1, .max = INT32_MAX}, BOTH},
    {"repetition_penalty", {.type = RULE_NUMBER, .min = 0.01, .max = 100}, BOTH},
    {"presence_penalty", {.type = RULE_NUMBER, .min = -2, .max = 2}, BOTH},
    {"frequency_penalty", {.type = RULE_NUMBER, .min = -2, .max = 2}, BOTH},
    {"logit_bias", {.type = RULE_OBJECT}, BOTH},
    {"stop", {.type = RULE_ANY}, BOTH},
    {"stop_token_ids", {.type = RULE_ANY}, BOTH},
    {"include_stop_str_in_output", {.type = RULE_BOOLEAN}, BOTH},
    {"ignore_eos", {.type = RULE_BOOLEAN}, BOTH},
    {"skip_special_tokens", {.type = RULE_BOOLEAN}, BOTH},
    {"prompt_logprobs", {.type = RULE_INTEGER, .max = MAX_TOP_LOGPROBS}, BOTH},
    {"prompt_logprobs_last", {.type = RULE_INTEGER, .min = 1, .max = INT32_MAX}, BOTH},
    {"return_token_ids", {.type = RULE_BOOLEAN}, BOTH},
    {"stream", {.type = RULE_BOOLEAN}, BOTH},
    {"stream_options", {.type = RULE_OBJECT}, BOTH},
    {"return_tokens_as_token_ids", {.type = RULE_BOOLEAN}, BOTH},
    {"response_format", {.type = RULE_OBJECT}, BOTH},
    {"structured_outputs", {.type = RULE_OBJECT}, BOTH},
    {"guided_json", {.type = RULE_ANY}, BOTH},
    {"guided_regex", {.type = RULE_ANY}, BOTH},
    {"guided_choice", {.type = RULE_ANY}, BOTH},

    {"logprobs", {.type = RULE_BOOLEAN}, CHAT},
    {"top_logprobs", {.type = RULE_INTEGER, .max = MAX_TOP_LOGPROBS}, CHAT},
    {"tool_choice", {.type = RULE_ANY}, CHAT},
    {"parallel_tool_calls", {.type = RULE_BOOLEAN}, CHAT},
    {"separate_reasoning", {.type = RULE_BOOLEAN}, CHAT},
    {"include_reasoning", {.type = RULE_BOOLEAN}, CHAT},

    {"prompt", {.type = RULE_ANY}, COMPLETION},
    {"logprobs", {.type = RULE_INTEGER, .max = MAX_TOP_LOGPROBS}, COMPLETION},
    {"echo", {.type = RULE_BOOLEAN}, COMPLETION},
    {"add_special_tokens", {.type = RULE_BOOLEAN}, COMPLETION},

    {"input", {.type = RULE_ANY}, INPUTS},
    {"add_special_tokens", {.type = RULE_BOOLEAN}, INPUTS},
    {"instruction", {.type = RULE_STRING}, REQUEST_EMBEDDING | REQUEST_RERANK},
    {"dimensions", {.type = RULE_INTEGER, .min = 1, .max = INT32_MAX}, REQUEST_EMBEDDING},
    {"encoding_format", {.choices = "[\"float\", \"base64\"]"}, REQUEST_EMBEDDING},
    {"query", {.type = RULE_ANY}, REQUEST_RERANK},
    {"documents", {.type = RULE_ANY}, REQUEST_RERANK},
    {"top_n", {.type = RULE_INTEGER, .max = INT32_MAX}, REQUEST_RERANK},
    {"return_documents", {.type = RULE_BOOLEAN}, REQUEST_RERANK},
    {"mm_processor_kwargs", {.type = RULE_OBJECT}, REQUEST_RERANK},
    {"use_activation", {.type = RULE_BOOLEAN}, REQUEST_POOLING},

    {"return_token_strs", {.type = RULE_BOOLEAN}, REQUEST_TOKENIZE},
    {"after_token_ids", {.type = RULE_ANY}, REQUEST_TOKENIZE},
    {"tokens", {.type = RULE_ANY}, REQUEST_DETOKENIZE},

    // These cannot change the answer.
    {"user", {.type = RULE_ANY}, ALL},
    {"metadata", {.type = RULE_ANY}, ALL},
    {"store", {.type = RULE_ANY}, BOTH},
    {"service_tier", {.type = RULE_ANY}, BOTH},
    {"safety_identifier", {.type = RULE_ANY}, BOTH},
    {"prompt_cache_key", {.type = RULE_ANY}, BOTH},
    {"prompt_cache_retention", {.type = RULE_ANY}, BOTH},
    {"prompt_cache_options", {.type = RULE_ANY}, BOTH},
    {"spaces_between_special_tokens", {.type = RULE_ANY}, BOTH},
    {"guided_decoding_backend", {.type = RULE_ANY}, BOTH},
    {"prediction", {.type = RULE_ANY}, BOTH},
    {"priority", {.type = RULE_ANY}, ALL},
    {"request_id", {.type = RULE_ANY}, ALL},

    // These would, so they pass only with a value that asks for nothing.
    {"modalities", {.supported = "[[\"text\"]]"}, BOTH},
    {"best_of", {.supported = "[1]"}, BOTH},
    {"use_beam_search", {.supported = "[false]"}, BOTH},
    {"length_penalty", {.supported = "[1]"}, BOTH},
    {"echo", {.supported = "[false]"}, BOTH},
    {"add_special_tokens", {.supported = "[false]"}, BOTH},
    {"bad_words", {.supported = "[[]]"}, BOTH},
    {"allowed_token_ids", {.supported = "[]"}, BOTH},
    {"truncate_prompt_tokens", {.supported = "[]"}, ALL},
    {"guided_grammar", {.supported = "[]"}, BOTH},
    {"reasoning_effort", {.supported = "[]"}, BOTH},
    {"verbosity", {.supported = "[\"medium\"]"}, BOTH},
    {"suffix", {.supported = "[\"\"]"}, BOTH},
    {"functions", {.supported = "[[]]"}, BOTH},
    {"function_call", {.supported = "[\"none\"]"}, BOTH},
    {"chat_template", {.supported = "[]"}, BOTH},
};

static const struct rule *find_rule(const char *field, enum request_kind kind) {
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++)
        if ((FIELDS[i].kinds & kind) && strcmp(FIELDS[i].name, field) == 0)
            return &FIELDS[i].rule;
    return NULL;
}

const struct rule *schema_rule(const char *field) {
    return find_rule(field, REQUEST_CHAT);
}

static bool is_within_depth(json_t *value, int depth) {
    if (depth == 0)
        return !json_is_array(value) && !json_is_object(value);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!is_within_depth(json_array_get(value, i), depth - 1))
            return false;
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) {
        if (!is_within_depth(member, depth - 1))
            return false;
    }
    return true;
}

static bool check_field(const char *name, json_t *value, enum request_kind kind, struct error *err) {
    if (!is_within_depth(value, SCHEMA_MAX_DEPTH - 1))
        return fail(err, ERROR_INVALID, "%s is nested past the limit of %d levels", name, SCHEMA_MAX_DEPTH);
    bool is_prompts =
        kind & (CHAT | INPUTS) ? prompt_reads_field(name) : kind & COMPLETION && prompt_is_media_field(name);
    if (json_is_null(value) || is_prompts)
        return true;
    const struct rule *rule = find_rule(name, kind);
    if (rule)
        return rule_check(rule, name, value, err);
    const char *advice = kind & BOTH ? "; data of your own can go in \"metadata\"" : "";
    if (kind == REQUEST_CHAT && strcmp(name, "prompt") == 0)
        advice = "; put the text in \"messages\"";
    if (kind == REQUEST_COMPLETION && (prompt_reads_field(name) || schema_rule(name)))
        advice = " of completions; it belongs to chat requests";
    return fail(err, ERROR_INVALID, "\"%s\" is not a request field%s", name, advice);
}

static bool check_fields(json_t *request, enum request_kind kind, struct error *err) {
    if (!json_is_object(request))
        return fail(err, ERROR_INVALID, "a request must be a JSON object%s",
                    kind == REQUEST_CHAT ? ", such as {\"messages\": [...]}" : "");
    const char *name;
    json_t *value;
    json_object_foreach(request, name, value) {
        if (!check_field(name, value, kind, err))
            return false;
    }
    return true;
}

// ms-swift's client has its own names for these.
static bool rename_aliases(json_t *request, struct error *err) {
    static const char *const aliases[][2] = {{"structured_outputs_regex", "guided_regex"},
                                             {"return_details", "return_token_ids"}};
    for (size_t i = 0; i < COUNT_OF(aliases); i++) {
        json_t *value = json_member(request, aliases[i][0]);
        if (value && json_member(request, aliases[i][1]))
            return fail(err, ERROR_INVALID, "give %s or %s, not both", aliases[i][0], aliases[i][1]);
        if (value && json_object_set(request, aliases[i][1], value) != 0)
            return fail_memory(err);
        json_object_del(request, aliases[i][0]);
    }
    return true;
}

json_t *schema_parse(const char *text, enum request_kind kind, struct error *err) {
    json_error_t why;
    json_t *request = json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &why);
    if (!request) {
        error_set(err, ERROR_INVALID, "the request is not valid JSON: %s", why.text);
    } else if (!rename_aliases(request, err) || !check_fields(request, kind, err)) {
        json_decref(request);
        request = NULL;
    }
    return request;
}
