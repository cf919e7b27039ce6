#include "api/inputs.h"

#include <stdlib.h>

#include "api/export.h"
#include "text/tokenizer.h"

static const char *const MEDIA_FIELDS[] = {"images", "image", "videos", "video"};

bool inputs_allocate(struct inputs *inputs, size_t count, struct error *err) {
    inputs->items = calloc(count, sizeof *inputs->items);
    inputs->count = inputs->items ? (int)count : 0;
    inputs->media = json_array();
    return (inputs->items && inputs->media) || fail_memory(err);
}

void inputs_free(struct inputs *inputs) {
    for (int i = 0; i < inputs->count; i++) {
        prompt_free(&inputs->items[i].prompt);
        json_decref(inputs->items[i].text);
        scores_free(&inputs->items[i].scores);
    }
    free(inputs->items);
    json_decref(inputs->media);
}

static bool build(struct inputs *inputs, int index, const struct prompt_context *context,
                  const json_t *request, struct error *err) {
    json_t *media;
    if (!prompt_build(context, request, &inputs->items[index].prompt, &media, err))
        return false;
    bool ok = json_array_extend(inputs->media, media) == 0;
    for (size_t i = 0; ok && inputs->count > 1 && i < json_array_size(media); i++)
        ok = json_object_set_new(json_array_get(media, i), "prompt", json_integer(index)) == 0;
    json_decref(media);
    inputs->tokens += inputs->items[index].prompt.row_count;
    if (inputs->tokens > INPUTS_MAX_TOKENS)
        return fail(err, ERROR_INVALID, "it takes the request past %d tokens; send the prompts in several",
                    INPUTS_MAX_TOKENS);
    return ok || fail_memory(err);
}

bool inputs_of_chat(struct inputs *inputs, const struct prompt_context *context, const json_t *body,
                    struct error *err) {
    return inputs_allocate(inputs, 1, err) && build(inputs, 0, context, body, err);
}

json_t *input_ids(const struct input *input) {
    json_t *ids = json_array();
    for (int64_t i = 0; i < input->prompt.row_count; i++)
        ids = with_item(ids, json_integer(input->prompt.rows[i].token));
    return ids;
}

json_t *input_list_ids(const int32_t *ids, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; list && i < count; i++)
        list = with_item(list, json_integer(ids[i]));
    return list;
}

// The caller writes the whole prompt, so control tokens count wherever they are spelt.
json_t *input_encode(const struct tokenizer *tokenizer, const json_t *request, const json_t *text,
                     struct error *err) {
    const char *bytes = json_string_value(text);
    size_t size = json_string_length(text);
    struct buffer ids = {};
    json_t *list = NULL;
    if (json_is_false(json_member(request, "add_special_tokens"))
            ? tokenizer_encode(tokenizer, bytes, NULL, size, &ids, err)
            : tokenizer_encode_framed(tokenizer, bytes, size, &ids, err)) {
        size_t count = ids.size / sizeof(int32_t);
        list = count <= INPUTS_MAX_TOKENS ? input_list_ids((const int32_t *)ids.data, count) : NULL;
        if (count > INPUTS_MAX_TOKENS)
            error_set(err, ERROR_INVALID, "the prompt is %zu tokens, past the limit of %d", count,
                      INPUTS_MAX_TOKENS);
        else if (!list)
            (void)fail_memory(err);
    }
    buffer_free(&ids);
    return list;
}

// Builds one prompt of a completions request. `request` is a shallow copy of the body, with this prompt's
// media.
static bool build_completion(struct inputs *inputs, int index, const struct prompt_context *context,
                             json_t *request, json_t *prompt, struct error *err) {
    if (json_string_length(prompt) == 0 && json_array_size(prompt) == 0)
        return fail(err, ERROR_INVALID, "prompt must be a string or a list of token ids, and not empty");
    json_t *ids =
        json_is_string(prompt) ? input_encode(context->tokenizer, request, prompt, err) : json_incref(prompt);
    if (!ids)
        return false;
    if (json_is_string(prompt))
        inputs->items[index].text = json_incref(prompt);
    return (json_object_set_new(request, "prompt", ids) == 0 || fail_memory(err)) &&
           build(inputs, index, context, request, err);
}

// In a batch, each media field has an entry for each prompt. A batch of one may also list its items flat.
static bool take_own_media(json_t *request, const json_t *body, size_t index, size_t count,
                           struct error *err) {
    for (size_t i = 0; i < COUNT_OF(MEDIA_FIELDS); i++) {
        const json_t *entries = json_member(body, MEDIA_FIELDS[i]);
        if (json_array_size(entries) == count) {
            if (json_object_set(request, MEDIA_FIELDS[i], json_array_get(entries, index)) != 0)
                return fail_memory(err);
        } else if (entries && count > 1 && !(json_is_array(entries) && json_array_size(entries) == 0)) {
            return fail(
                err, ERROR_INVALID,
                "%s must have an entry for each of the %zu prompts: null, one item, or a list of them",
                MEDIA_FIELDS[i], count);
        }
    }
    return true;
}

bool inputs_of_completion(struct inputs *inputs, const struct prompt_context *context, const json_t *body,
                          struct error *err) {
    json_t *prompt = json_member(body, "prompt"), *first = json_array_get(prompt, 0);
    bool is_batch = json_is_string(first) || json_is_array(first);
    size_t count = is_batch ? json_array_size(prompt) : 1;
    if (count > INPUTS_MAX)
        return fail(err, ERROR_INVALID, "prompt has %zu prompts, and the limit is %d", count, INPUTS_MAX);

    struct media_tally tally = {};
    struct prompt_context shared = *context;
    shared.tally = &tally;
    json_t *request = json_copy((json_t *)body);
    bool ok = request ? inputs_allocate(inputs, count, err) : fail_memory(err);
    if (ok && !is_batch)
        ok = build_completion(inputs, 0, &shared, request, prompt, err);
    for (size_t i = 0; ok && is_batch && i < count; i++)
        ok = take_own_media(request, body, i, count, err) &&
             (build_completion(inputs, (int)i, &shared, request, json_array_get(prompt, i), err) ||
              fail_within(err, "prompt %zu", i));
    json_decref(request);
    return ok;
}

bool inputs_build(struct inputs *inputs, int index, const struct prompt_context *context, json_t *request,
                  struct error *err) {
    json_t *prompt = json_member(request, "prompt");
    return prompt ? build_completion(inputs, index, context, request, prompt, err)
                  : build(inputs, index, context, request, err);
}
