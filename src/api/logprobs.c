#include "api/logprobs.h"

#include <math.h>
#include <stdio.h>

#include "api/export.h"

// JSON has no infinity; this is OpenAI's stand-in.
static json_t *logprob_json(float logprob) {
    return json_real(isfinite(logprob) ? logprob : -9999.0);
}

static json_t *token_text(const struct tokenizer *tokenizer, int32_t token) {
    struct detokenizer stream = {.tokenizer = tokenizer};
    struct buffer text = {0};
    detokenizer_push(&stream, token, &text);
    detokenizer_finish(&stream, &text);
    json_t *string = text.failed ? NULL : json_stringn(buffer_string(&text), text.size);
    buffer_free(&text);
    return string;
}

static json_t *reply_entry(const struct tokenizer *tokenizer, const struct token_logprob *entry) {
    size_t size = 0;
    const char *bytes = tokenizer_bytes(tokenizer, entry->token, &size);
    json_t *values = json_array();
    for (size_t i = 0; i < size; i++)
        values = with_item(values, json_integer((unsigned char)bytes[i]));
    json_t *object = with_member(json_object(), "token", token_text(tokenizer, entry->token));
    object = with_member(object, "logprob", logprob_json(entry->logprob));
    return with_member(object, "bytes", values);
}

json_t *logprobs_of_reply(const struct tokenizer *tokenizer, const struct scores *scores, int64_t first) {
    json_t *content = json_array();
    for (int64_t i = first; i < scores->count; i++) {
        struct token_score score = scores_at(scores, i);
        json_t *top = json_array();
        for (int k = 0; k < score.top_count; k++)
            top = with_item(top, reply_entry(tokenizer, &score.top[k]));
        content = with_item(content, with_member(reply_entry(tokenizer, &score.chosen), "top_logprobs", top));
    }
    return with_member(json_object(), "content", content);
}

static json_t *with_prompt_entry(json_t *position, const struct tokenizer *tokenizer,
                                 const struct token_logprob *entry) {
    char key[16];
    snprintf(key, sizeof key, "%d", entry->token);
    json_t *object = with_member(json_object(), "logprob", logprob_json(entry->logprob));
    object = with_member(object, "rank", json_integer(entry->rank));
    object = with_member(object, "decoded_token", token_text(tokenizer, entry->token));
    return with_member(position, key, object);
}

json_t *logprobs_of_prompt(const struct tokenizer *tokenizer, const struct scores *scores) {
    json_t *positions = with_item(json_array(), json_null());
    for (int64_t i = 0; i < scores->count; i++) {
        struct token_score score = scores_at(scores, i);
        json_t *position = with_prompt_entry(json_object(), tokenizer, &score.chosen);
        for (int k = 0; k < score.top_count; k++)
            if (score.top[k].token != score.chosen.token)
                position = with_prompt_entry(position, tokenizer, &score.top[k]);
        positions = with_item(positions, position);
    }
    return positions;
}
