#include "api/reply.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

#include "api/export.h"
#include "api/logprobs.h"
#include "api/schema.h"

static bool start_choices(struct reply *reply, struct error *err) {
    unsigned long long noise[2];
    if (getentropy(noise, sizeof noise) != 0)
        return fail_errno(err, "cannot draw a reply's id");
    snprintf(reply->id, sizeof reply->id, "chatcmpl-%016llx%016llx", noise[0], noise[1]);
    reply->created = time(NULL);
    reply->choices = calloc((size_t)reply->params.job.choices, sizeof *reply->choices);
    if (!reply->choices)
        return fail_memory(err);
    for (int i = 0; i < reply->params.job.choices; i++)
        choice_start(&reply->choices[i], &reply->params, reply->instance->tokenizer);
    return true;
}

bool reply_prepare(struct reply *reply, const qvl_engine *instance, const char *request, struct error *err) {
    reply->instance = instance;
    json_t *body = schema_parse(request, err);
    bool ok = body && adapters_pick(instance, json_member(body, "model"), &reply->pick, err) &&
              params_read(&reply->params, instance, body, err) && start_choices(reply, err) &&
              prompt_build(&instance->prompts, body, &reply->prompt, &reply->media, err);
    json_decref(body);
    return ok;
}

void reply_free(struct reply *reply) {
    for (int i = 0; reply->choices && i < reply->params.job.choices; i++)
        choice_free(&reply->choices[i]);
    free(reply->choices);
    scores_free(&reply->prompt_scores);
    json_decref(reply->media);
    prompt_free(&reply->prompt);
    params_free(&reply->params);
}

json_t *reply_prompt_ids(const struct prompt *prompt) {
    json_t *ids = json_array();
    for (int64_t i = 0; i < prompt->row_count; i++)
        ids = with_item(ids, json_integer(prompt->rows[i].token));
    return ids;
}

static json_t *token_ids(const struct scores *tokens, int64_t first) {
    json_t *ids = json_array();
    for (int64_t i = first; i < tokens->count; i++)
        ids = with_item(ids, json_integer(scores_at(tokens, i).chosen.token));
    return ids;
}

static json_t *stop_reason(const struct choice *choice) {
    if (choice->stop_string)
        return json_string(choice->stop_string);
    return choice->stop_token >= 0 ? json_integer(choice->stop_token) : json_null();
}

// A choice from token `first` on. Consumes `message`, which goes under `key`.
static json_t *choice_json(const struct reply *reply, int index, int64_t first, const char *key,
                           json_t *message) {
    const struct choice *choice = &reply->choices[index];
    json_t *logprobs = reply->params.job.logprobs < 0
                           ? json_null()
                           : logprobs_of_reply(reply->instance->tokenizer, &choice->tokens, first);
    json_t *object = with_member(json_pack("{si}", "index", index), key, message);
    object = with_member(object, "logprobs", logprobs);
    object = with_member(object, "finish_reason", json_pack("s?", choice->finish_reason));
    object = with_member(object, "stop_reason", stop_reason(choice));
    if (reply->params.return_token_ids)
        object = with_member(object, "token_ids", token_ids(&choice->tokens, first));
    return object;
}

// Consumes `choices`.
static json_t *frame(const struct reply *reply, const char *kind, json_t *choices) {
    json_t *object = json_pack("{ss ss sI ss}", "id", reply->id, "object", kind, "created",
                               (json_int_t)reply->created, "model", reply->pick.name);
    return with_member(object, "choices", choices);
}

static json_t *with_usage(json_t *object, const struct reply *reply) {
    json_int_t prompt = reply->prompt.row_count, completion = 0;
    for (int i = 0; i < reply->params.job.choices; i++)
        completion += reply->choices[i].tokens.count;
    return with_member(object, "usage",
                       json_pack("{sI sI sI s{sI}}", "prompt_tokens", prompt, "completion_tokens", completion,
                                 "total_tokens", prompt + completion, "prompt_tokens_details",
                                 "cached_tokens", (json_int_t)reply->cached_tokens));
}

// The fields beside OpenAI's, all known by the first token.
static json_t *with_extras(json_t *object, const struct reply *reply) {
    if (reply->params.return_token_ids)
        object = with_member(object, "prompt_token_ids", reply_prompt_ids(&reply->prompt));
    if (reply->params.job.prompt_logprobs >= 0)
        object = with_member(object, "prompt_logprobs",
                             logprobs_of_prompt(reply->instance->tokenizer, &reply->prompt_scores));
    object = with_member(object, "weight_version", json_string(reply->pick.weight_version));
    return with_member(object, "media", json_incref(reply->media));
}

json_t *reply_completion(const struct reply *reply) {
    json_t *choices = json_array();
    for (int i = 0; i < reply->params.job.choices; i++) {
        const struct buffer *text = &reply->choices[i].text;
        json_t *message =
            json_pack("{ss ss%}", "role", "assistant", "content", buffer_string(text), text->size);
        choices = with_item(choices, choice_json(reply, i, 0, "message", message));
    }
    return with_extras(with_usage(frame(reply, "chat.completion", choices), reply), reply);
}

bool reply_has_chunk(const struct reply *reply, int index) {
    const struct choice *choice = &reply->choices[index];
    return choice->sent_tokens < choice->tokens.count || (choice->finish_reason && !choice->sent_finish);
}

json_t *reply_take_chunk(struct reply *reply, int index) {
    struct choice *choice = &reply->choices[index];
    size_t settled = choice_settled_bytes(choice, &reply->params);
    json_t *delta =
        json_pack("{ss* ss%}", "role", choice->sent_tokens == 0 ? "assistant" : NULL, "content",
                  buffer_string(&choice->text) + choice->sent_bytes, settled - choice->sent_bytes);
    json_t *choices = with_item(json_array(), choice_json(reply, index, choice->sent_tokens, "delta", delta));
    json_t *chunk = frame(reply, "chat.completion.chunk", choices);
    if (!reply->sent_chunk)
        chunk = with_extras(chunk, reply);
    reply->sent_chunk = true;
    choice->sent_tokens = choice->tokens.count;
    choice->sent_bytes = settled;
    choice->sent_finish = choice->finish_reason != NULL;
    return chunk;
}

json_t *reply_usage_chunk(const struct reply *reply) {
    return with_usage(frame(reply, "chat.completion.chunk", json_array()), reply);
}
