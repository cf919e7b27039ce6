// The prompts that Qwen's embedders and rerankers were trained on. A model with a tower takes Qwen3-VL's
// forms, and one without takes Qwen3's.
#include <ctype.h>
#include <utf8proc.h>

#include "api/pooling.h"
#include "prompt/repeats.h"
#include "text/template.h"
#include "text/tokenizer.h"

static const char EMBEDDING_INSTRUCTION[] = "Represent the user's input.";
static const char JUDGE[] = "Judge whether the Document meets the requirements based on the Query and the "
                            "Instruct provided. Note that the answer can only be \"yes\" or \"no\".";

static const char VL_SEARCH[] = "Given a search query, retrieve relevant candidates that answer the query.";
static const char TEXT_SEARCH[] =
    "Given a web search query, retrieve relevant passages that answer the query";

struct lister {
    const struct prompt_context *context;
    enum request_kind kind;
    const json_t *body;
    json_t *query_parts;
    struct error *err;
};

// ---- Items: a text, or an object with `content` parts, or with any of `video`, `image` and `text`

static json_t *with_part(json_t *parts, const char *type, json_t *value) {
    return with_item(parts, json_pack("{ss so}", "type", type, type, value));
}

// The item's text, if that is all that it holds; otherwise NULL.
static json_t *text_of(json_t *item) {
    json_t *text = json_is_string(item) ? item : json_member(item, "text");
    bool has_more = json_member(item, "image") || json_member(item, "video") || json_member(item, "content");
    return json_is_string(text) && !has_more ? text : NULL;
}

static bool check_instruction(const json_t *holder, struct error *err) {
    const json_t *instruction = json_member(holder, "instruction");
    return !instruction ||
           (json_is_string(instruction) &&
            strlen(json_string_value(instruction)) == json_string_length(instruction)) ||
           fail(err, ERROR_INVALID, "instruction must be a string with no \\u0000");
}

static bool check_item(const struct lister *lister, json_t *item) {
    struct error *err = lister->err;
    bool may_instruct = lister->kind == REQUEST_EMBEDDING;
    const char *key;
    json_t *value;
    bool has_content = json_is_string(item);
    json_object_foreach(item, key, value) {
        bool is_content = strcmp(key, "text") == 0 || strcmp(key, "image") == 0 || strcmp(key, "video") == 0;
        if (strcmp(key, "content") == 0 && !json_is_array(value))
            return fail(err, ERROR_INVALID, "content must be a list of parts");
        is_content |= strcmp(key, "content") == 0;
        if (!is_content && !(may_instruct && strcmp(key, "instruction") == 0))
            return fail(err, ERROR_INVALID, "\"%s\" has no place in an item", key);
        has_content |=
            is_content && (json_is_array(value) ? json_array_size(value) > 0 : !json_is_null(value));
    }
    if (!check_instruction(item, err))
        return false;
    if (!lister->context->config->has_tower && !text_of(item))
        return fail(err, ERROR_INVALID, "expected a text, since this model has no vision tower");
    return has_content ||
           fail(err, ERROR_INVALID, "expected a text, or an object with text, image, video or content");
}

// Consumes `parts`. A list under `video` is of frames.
static json_t *with_item_parts(json_t *parts, json_t *item) {
    static const char *const types[] = {"video", "image", "text"};
    if (json_is_string(item))
        return with_part(parts, "text", json_incref(item));
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        json_t *values = json_member(item, types[i]);
        if (values && (!json_is_array(values) || i == 0))
            parts = with_part(parts, types[i], json_incref(values));
        else
            for (size_t j = 0; j < json_array_size(values); j++)
                parts = with_part(parts, types[i], json_incref(json_array_get(values, j)));
    }
    for (size_t i = 0; i < json_array_size(json_member(item, "content")); i++)
        parts = with_item(parts, json_incref(json_array_get(json_member(item, "content"), i)));
    return parts;
}

// ---- Requests. Each function consumes the JSON that is not const, and returns NULL when out of memory.

static json_t *message(const char *role, json_t *content) {
    return json_pack("{ss so}", "role", role, "content", content);
}

// Adds the body's fields that say how a prompt is built.
static json_t *with_settings(json_t *request, const json_t *body) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)body, key, value) {
        if (!json_is_null(value) && strcmp(key, "messages") != 0 &&
            (prompt_reads_field(key) || strcmp(key, "add_special_tokens") == 0))
            request = with_member(request, key, json_incref(value));
    }
    return request;
}

static json_t *chat(const struct lister *lister, json_t *messages) {
    json_t *request = json_pack("{so}", "messages", messages);
    if (lister->kind == REQUEST_CLASSIFY)
        request = with_member(request, "add_generation_prompt", json_false());
    // An embedder's tokenizer ends every text with the token whose state is the embedding.
    int count = 0;
    const int32_t *suffix = tokenizer_suffix(lister->context->tokenizer, &count);
    if (lister->kind == REQUEST_EMBEDDING && !json_is_false(json_member(lister->body, "add_special_tokens")))
        request = with_member(request, "append_token_ids", input_list_ids(suffix, count));
    return with_settings(request, lister->body);
}

// Trimmed, and ending in punctuation.
static json_t *sentence_of(const json_t *instruction) {
    const char *start = instruction ? json_string_value(instruction) : "", *end = start + strlen(start);
    while (isspace((unsigned char)*start))
        start++;
    while (end > start && isspace((unsigned char)end[-1]))
        end--;
    if (start == end)
        return json_string(EMBEDDING_INSTRUCTION);
    int32_t last = 0;
    for (const char *at = start; at < end;)
        at += utf8proc_iterate((const uint8_t *)at, end - at, &last);
    return json_sprintf("%.*s%s", (int)(end - start), start,
                        *utf8proc_category_string(last) == 'P' ? "" : ".");
}

static bool takes_system_instruction(const struct lister *lister) {
    return lister->kind == REQUEST_EMBEDDING && lister->context->config->has_tower;
}

static bool needs_system_turn(const struct lister *lister, const json_t *messages) {
    return takes_system_instruction(lister) &&
           !json_string_is(json_member(json_array_get(messages, 0), "role"), "system");
}

static json_t *conversation_prompt(const struct lister *lister, json_t *given) {
    json_t *messages = json_array();
    if (needs_system_turn(lister, given))
        messages =
            with_item(messages, message("system", sentence_of(json_member(lister->body, "instruction"))));
    for (size_t i = 0; i < json_array_size(given); i++)
        messages = with_item(messages, json_incref(json_array_get(given, i)));
    return chat(lister, messages);
}

static json_t *input_prompt(const struct lister *lister, json_t *item) {
    const json_t *instruction =
        json_member(json_member(item, "instruction") ? item : lister->body, "instruction");
    json_t *text = text_of(item);
    if (json_is_array(item))
        return with_settings(json_pack("{sO}", "prompt", item), lister->body);
    if (text && !takes_system_instruction(lister))
        return with_settings(
            instruction ? json_pack("{ss+++%}", "prompt", "Instruct: ", json_string_value(instruction),
                                    "\nQuery:", json_string_value(text), json_string_length(text))
                        : json_pack("{sO}", "prompt", text),
            lister->body);
    json_t *messages = json_array();
    if (takes_system_instruction(lister))
        messages = with_item(messages, message("system", sentence_of(instruction)));
    return chat(lister, with_item(messages, message("user", with_item_parts(json_array(), item))));
}

static const char *search_instruction(const struct lister *lister, const char *usual) {
    const char *given = json_string_value(json_member(lister->body, "instruction"));
    return given && *given ? given : usual;
}

static json_t *pair_prompt(const struct lister *lister, json_t *document) {
    json_t *opening = json_pack("s++", "<Instruct>: ", search_instruction(lister, VL_SEARCH), "<Query>:");
    json_t *parts = with_part(json_array(), "text", opening);
    for (size_t i = 0; i < json_array_size(lister->query_parts); i++)
        parts = with_item(parts, json_incref(json_array_get(lister->query_parts, i)));
    parts = with_item_parts(with_part(parts, "text", json_string("\n<Document>:")), document);
    return chat(lister, json_pack("[oo]", message("system", json_string(JUDGE)), message("user", parts)));
}

// Only trusted text can spell control tokens.
static void append(struct rendering *to, const char *text, size_t size, bool is_trusted) {
    buffer_append(&to->text, text, size);
    char *flags = buffer_extend(&to->trusted, size);
    if (flags)
        memset(flags, is_trusted, size);
}

// Qwen3-Reranker's card spells its prompt out, and its chat template is for other uses.
static json_t *text_pair_prompt(const struct lister *lister, json_t *document) {
    const json_t *query = text_of(json_member(lister->body, "query")), *text = text_of(document);
    const char *instruction = search_instruction(lister, TEXT_SEARCH);
    const char *const own[] = {"<|im_start|>system\n", JUDGE, "<|im_end|>\n<|im_start|>user\n<Instruct>: "};
    static const char QUERY[] = "\n<Query>: ", DOCUMENT[] = "\n<Document>: ",
                      ENDING[] = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
    struct rendering prompt = {};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        append(&prompt, own[i], strlen(own[i]), true);
    append(&prompt, instruction, strlen(instruction), false);
    append(&prompt, QUERY, strlen(QUERY), true);
    append(&prompt, json_string_value(query), json_string_length(query), false);
    append(&prompt, DOCUMENT, strlen(DOCUMENT), true);
    append(&prompt, json_string_value(text), json_string_length(text), false);
    append(&prompt, ENDING, strlen(ENDING), true);

    struct buffer ids = {};
    bool ok = !prompt.text.failed && !prompt.trusted.failed &&
              tokenizer_encode(lister->context->tokenizer, prompt.text.data, prompt.trusted.data,
                               prompt.text.size, &ids, lister->err);
    json_t *request = ok ? json_pack("{so}", "prompt",
                                     input_list_ids((const int32_t *)ids.data, ids.size / sizeof(int32_t)))
                         : NULL;
    rendering_free(&prompt);
    buffer_free(&ids);
    return request;
}

// ---- Prompts

// A conversation may have the fields that shape a chat's prompt, and items have only their media's sizes.
static bool check_fields(const struct lister *lister, const json_t *messages) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)lister->body, key, value) {
        bool is_allowed = strcmp(key, "input") == 0 ? !messages
                          : strcmp(key, "instruction") == 0
                              ? !messages || needs_system_turn(lister, messages)
                              : !prompt_reads_field(key) || strcmp(key, "mm_processor_kwargs") == 0 ||
                                    (messages && !strstr(key, "_token_ids"));
        if (!is_allowed && !json_is_null(value))
            return fail(lister->err, ERROR_INVALID, "%s has no place beside %s", key,
                        messages ? "these messages" : "input");
    }
    return check_instruction(lister->body, lister->err);
}

// One at a time, since each may hold a long query.
static bool build(struct inputs *inputs, int index, const struct lister *lister,
                  typeof(input_prompt) *request_of, json_t *given) {
    (void)fail_memory(lister->err); // unless a step gives another cause
    json_t *request = request_of(lister, given);
    bool ok = request && inputs_build(inputs, index, lister->context, request, lister->err);
    json_decref(request);
    return ok;
}

static bool build_each(struct inputs *inputs, const struct lister *lister, const char *field,
                       typeof(input_prompt) *request_of) {
    json_t *given = json_member(lister->body, field);
    bool takes_ids = lister->kind != REQUEST_RERANK;
    bool is_list = json_is_array(given) && !(takes_ids && json_is_number(json_array_get(given, 0)));
    size_t count = is_list ? json_array_size(given) : given != NULL;
    if (count == 0 || count > POOLING_MAX_INPUTS)
        return fail(lister->err, ERROR_INVALID, "%s must hold from 1 to %d items", field, POOLING_MAX_INPUTS);
    bool ok = inputs_allocate(inputs, count, lister->err);
    for (int i = 0; ok && i < inputs->count; i++) {
        json_t *item = is_list ? json_array_get(given, i) : given;
        ok = (((takes_ids && json_is_array(item)) || check_item(lister, item)) &&
              build(inputs, i, lister, request_of, item)) ||
             fail_within(lister->err, "%s[%d]", field, i);
    }
    return ok;
}

static bool build_pairs(struct inputs *inputs, struct lister lister) {
    json_t *query = json_member(lister.body, "query");
    if (!check_item(&lister, query))
        return fail_within(lister.err, "query");
    lister.query_parts = with_item_parts(json_array(), query);
    struct repeats repeats = {lister.query_parts, .field = "query"};
    struct prompt_context context = *lister.context;
    context.repeats = &repeats;
    lister.context = &context;
    bool ok =
        (lister.query_parts || fail_memory(lister.err)) &&
        build_each(inputs, &lister, "documents", context.config->has_tower ? pair_prompt : text_pair_prompt);
    repeats_free(&repeats);
    json_decref(lister.query_parts);
    return ok;
}

bool pooling_build_prompts(struct inputs *inputs, const struct prompt_context *context,
                           enum request_kind kind, const json_t *body, struct error *err) {
    struct prompt_context shared = *context;
    shared.tally = &(struct media_tally){};
    const struct lister lister = {&shared, kind, body, .err = err};
    json_t *messages = json_member(body, "messages");
    if (!check_fields(&lister, messages))
        return false;
    if (kind == REQUEST_RERANK)
        return build_pairs(inputs, lister);
    if (!messages)
        return build_each(inputs, &lister, "input", input_prompt);
    if (json_array_size(messages) == 0)
        return fail(err, ERROR_INVALID, "messages: expected an array of at least one message");
    return inputs_allocate(inputs, 1, err) && build(inputs, 0, &lister, conversation_prompt, messages);
}
