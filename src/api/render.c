// A chunk holds what a choice has gained past a cursor, and the whole reply is the same from a zeroed
// one, so chunks always add up to it.
#include "api/render.h"

#include <stdio.h>
#include <string.h>

#include "api/export.h"
#include "api/logprobs.h"

static const struct input *input_of(const struct reply *reply, int index) {
    return &reply->inputs.items[index / reply->params.job.choices];
}

static json_t *take_text(const struct buffer *text, size_t *sent) {
    json_t *string = json_stringn(buffer_string(text) + *sent, text->size - *sent);
    *sent = text->size;
    return string;
}

static json_t *token_ids(const struct scores *tokens, int64_t first) {
    json_t *ids = json_array();
    for (int64_t i = first; i < tokens->count; i++)
        ids = with_item(ids, json_integer(scores_at(tokens, i).chosen.token));
    return ids;
}

static struct logprobs_style style_of(const struct reply *reply, int alternatives) {
    return (struct logprobs_style){reply->instance->tokenizer, alternatives, reply->params.tokens_as_ids};
}

// What a chat reply has once, and a completion in each choice.
static json_t *with_prompt(json_t *object, const struct reply *reply, const struct input *input) {
    if (reply->params.return_token_ids)
        object = with_member(object, "prompt_token_ids", input_ids(input));
    if (reply->params.prompt_logprobs >= 0)
        object = with_member(object, "prompt_logprobs",
                             logprobs_of_prompt(style_of(reply, reply->params.prompt_logprobs),
                                                &input->scores, input->prompt.row_count));
    return object;
}

// ---- Chat

static json_t *take_calls(const struct reply *reply, int index, struct cursor *sent, bool is_chunk) {
    const json_t *calls = reply->choices[index].parser.calls;
    json_t *list = json_array();
    for (; sent->calls < json_array_size(calls); sent->calls++) {
        char id[64];
        snprintf(id, sizeof id, "call_%.16s%04x%04zx", reply->id, (unsigned)index, sent->calls);
        json_t *call = json_pack("{ss ss sO}", "id", id, "type", "function", "function",
                                 json_array_get(calls, sent->calls));
        list = with_item(list,
                         is_chunk ? with_member(call, "index", json_integer((json_int_t)sent->calls)) : call);
    }
    return list;
}

static json_t *take_message(const struct reply *reply, int index, struct cursor *sent, bool is_chunk) {
    const struct choice *choice = &reply->choices[index];
    const struct parser *parser = &choice->parser;
    json_t *message = is_chunk ? json_object() : json_pack("{ss sn}", "role", "assistant", "content");
    // Content is null beside calls, so no chunk has an empty one while a call may yet come.
    bool may_be_null = parser->rules.max_calls > 0 && (parser->calls || !choice->finish_reason);
    if (sent->content < parser->content.size || !may_be_null)
        message = with_member(message, "content", take_text(&parser->content, &sent->content));
    if (sent->reasoning < parser->reasoning.size && reply->params.include_reasoning) {
        json_t *reasoning = take_text(&parser->reasoning, &sent->reasoning);
        message = with_member(message, "reasoning_content", json_incref(reasoning));
        message = with_member(message, "reasoning", reasoning);
    }
    if (sent->calls < json_array_size(parser->calls))
        message = with_member(message, "tool_calls", take_calls(reply, index, sent, is_chunk));
    return message;
}

static json_t *with_chat(json_t *object, const struct reply *reply, int index, struct cursor *sent,
                         bool is_chunk) {
    int alternatives = reply->params.job.logprobs;
    object = with_member(object, is_chunk ? "delta" : "message", take_message(reply, index, sent, is_chunk));
    return with_member(object, "logprobs",
                       alternatives < 0 ? json_null()
                                        : logprobs_of_chat(style_of(reply, alternatives),
                                                           &reply->choices[index].tokens, sent->tokens));
}

// As OpenAI's, a choice's first chunk has only its role. The openai client counts on that, and on their
// order.
static json_t *opening_json(const struct reply *reply, int index) {
    const char *content = reply->choices[index].parser.rules.max_calls > 0 ? NULL : "";
    return json_pack("{si s{ss ss*} sn sn}", "index", index, "delta", "role", "assistant", "content", content,
                     "logprobs", "finish_reason");
}

// ---- Completions

static json_t *echo_text(const struct reply *reply, const struct input *input, const struct buffer *content) {
    struct buffer text = {};
    struct detokenizer stream = {.tokenizer = reply->instance->tokenizer};
    if (input->text)
        buffer_append(&text, json_string_value(input->text), json_string_length(input->text));
    for (int64_t i = 0; !input->text && i < input->prompt.row_count; i++)
        detokenizer_push(&stream, input->prompt.rows[i].token, &text);
    detokenizer_finish(&stream, &text);
    buffer_append(&text, buffer_string(content), content->size);
    return export_buffer(&text);
}

static json_t *with_completion(json_t *object, const struct reply *reply, int index, struct cursor *sent) {
    const struct choice *choice = &reply->choices[index];
    const struct input *input = input_of(reply, index);
    bool is_first = sent->tokens == 0, echoes = reply->params.echo && is_first;
    if (echoes)
        sent->content = choice->parser.content.size;
    object = with_member(object, "text",
                         echoes ? echo_text(reply, input, &choice->parser.content)
                                : take_text(&choice->parser.content, &sent->content));

    struct logprobs_style style = style_of(reply, reply->params.job.logprobs);
    json_t *logprobs = json_null();
    if (style.alternatives >= 0) {
        logprobs = logprobs_start_lists(style, echoes ? input->prompt.rows[0].token : -1, &sent->characters);
        if (echoes)
            logprobs = logprobs_extend_lists(logprobs, style, &input->scores, 0, &sent->characters);
        logprobs = logprobs_extend_lists(logprobs, style, &choice->tokens, sent->tokens, &sent->characters);
    }
    object = with_member(object, "logprobs", logprobs);
    return is_first ? with_prompt(object, reply, input) : object;
}

// ---- Both

static json_t *with_ending(json_t *object, const struct choice *choice) {
    const char *reason = choice->finish_reason;
    if (reason && choice->parser.calls && strcmp(reason, "stop") == 0)
        reason = "tool_calls";
    object = with_member(object, "finish_reason", json_pack("s?", reason));
    if (choice->stop_string)
        return with_member(object, "stop_reason", json_string(choice->stop_string));
    return with_member(object, "stop_reason",
                       choice->stop_token >= 0 ? json_integer(choice->stop_token) : json_null());
}

// Moves `sent` to the choice's end.
static json_t *take_choice(const struct reply *reply, int index, struct cursor *sent, bool is_chunk) {
    const struct choice *choice = &reply->choices[index];
    json_t *object = json_pack("{si}", "index", index);
    object = reply->params.kind == REQUEST_CHAT ? with_chat(object, reply, index, sent, is_chunk)
                                                : with_completion(object, reply, index, sent);
    object = with_ending(object, choice);
    if (reply->params.return_token_ids)
        object = with_member(object, "token_ids", token_ids(&choice->tokens, sent->tokens));
    sent->tokens = choice->tokens.count;
    sent->has_finished = choice->finish_reason != NULL;
    return object;
}

// Consumes `choices`.
static json_t *frame(const struct reply *reply, json_t *choices, bool is_chunk) {
    bool is_chat = reply->params.kind == REQUEST_CHAT;
    const char *chat_object = is_chunk ? "chat.completion.chunk" : "chat.completion";
    json_t *object = json_pack("{ss+ ss sI ss}", "id", is_chat ? "chatcmpl-" : "cmpl-", reply->id, "object",
                               is_chat ? chat_object : "text_completion", "created",
                               (json_int_t)reply->created, "model", reply->pick.name);
    object = with_member(object, "weight_version", adapters_name_version(&reply->pick, &reply->version));
    return with_member(object, "choices", choices);
}

static json_t *with_usage(json_t *object, const struct reply *reply) {
    json_int_t prompt = reply->inputs.tokens, completion = reply->completion_tokens;
    return with_member(object, "usage",
                       json_pack("{sI sI sI s{sI}}", "prompt_tokens", prompt, "completion_tokens", completion,
                                 "total_tokens", prompt + completion, "prompt_tokens_details",
                                 "cached_tokens", (json_int_t)reply->cached_tokens));
}

// The fields beside OpenAI's, all known by the first token.
static json_t *with_extras(json_t *object, const struct reply *reply) {
    if (reply->params.kind == REQUEST_CHAT)
        object = with_prompt(object, reply, input_of(reply, 0));
    return with_member(object, "media", json_incref(reply->inputs.media));
}

static json_t *render_pooled(const struct reply *reply) {
    enum request_kind kind = reply->params.kind;
    const char *prefix = kind == REQUEST_EMBEDDING ? "embd-"
                         : kind == REQUEST_RERANK  ? "rerank-"
                                                   : "classify-";
    json_t *object = json_pack("{ss+ ss sI ss}", "id", prefix, reply->id, "object", "list", "created",
                               (json_int_t)reply->created, "model", reply->pick.name);
    object = with_member(object, "weight_version", adapters_name_version(&reply->pick, &reply->version));
    object = with_member(object, kind == REQUEST_RERANK ? "results" : "data",
                         pooling_results(&reply->pooling, reply->instance, kind, reply->inputs.count));
    return with_extras(with_usage(object, reply), reply);
}

json_t *render_reply(const struct reply *reply) {
    if (reply->params.kind & REQUEST_POOLING)
        return render_pooled(reply);
    json_t *choices = json_array();
    for (int i = 0; i < reply->choice_count; i++)
        choices = with_item(choices, take_choice(reply, i, &(struct cursor){}, false));
    return with_extras(with_usage(frame(reply, choices, false), reply), reply);
}

int64_t render_count_values(const struct reply *reply) {
    const struct params *params = &reply->params;
    if (params->kind & REQUEST_POOLING)
        return (int64_t)reply->inputs.count * reply->pooling.readout.count;
    int64_t per_prompt_token = 1 + params->job.prompt_logprobs + (params->return_token_ids || params->echo);
    int64_t prompt_copies = params->kind == REQUEST_CHAT ? 1 : params->job.choices;
    return reply->completion_tokens * (2 + params->job.logprobs) +
           reply->inputs.tokens * per_prompt_token * prompt_copies;
}

static bool has_news(const struct choice *choice) {
    return choice->sent.tokens < choice->tokens.count ||
           (choice->finish_reason && !choice->sent.has_finished);
}

// The choices take turns. -1 when none has news.
static int find_news(const struct reply *reply) {
    for (int turn = 0; turn < reply->choice_count; turn++) {
        int index = (reply->next_choice + turn) % reply->choice_count;
        if (has_news(&reply->choices[index]))
            return index;
    }
    return -1;
}

bool render_has_chunk(const struct reply *reply) {
    return find_news(reply) >= 0;
}

json_t *render_next_chunk(struct reply *reply) {
    int index = find_news(reply);
    json_t *choice;
    if (reply->params.kind == REQUEST_CHAT && reply->opened_choices < reply->choice_count) {
        choice = opening_json(reply, reply->opened_choices++);
    } else {
        choice = take_choice(reply, index, &reply->choices[index].sent, true);
        reply->next_choice = index + 1;
    }
    json_t *chunk = frame(reply, with_item(json_array(), choice), true);
    if (reply->params.continuous_usage)
        chunk = with_usage(chunk, reply);
    if (!reply->sent_chunk)
        chunk = with_extras(chunk, reply);
    reply->sent_chunk = true;
    return chunk;
}

json_t *render_usage_chunk(const struct reply *reply) {
    return with_usage(frame(reply, json_array(), true), reply);
}
