#include "engine/request.h"

#include <stdlib.h>

static bool check_token(const struct model_config *config, const char *what, int32_t token,
                        struct error *err) {
    if (token >= 0 && token < config->decoder.vocab_size)
        return true;
    return fail(err, ERROR_INVALID, "%s holds the token id %d, but the model's ids run from 0 to %d", what,
                token, config->decoder.vocab_size - 1);
}

static bool check(const struct engine_request *spec, const struct model_config *config, int64_t max_model_len,
                  struct error *err) {
    const struct prompt *prompt = spec->prompt;
    if (!spec->readout.kind && !config_check_generates(config, err))
        return false;
    if (prompt->row_count == 0)
        return fail(err, ERROR_INVALID, "the prompt is empty");
    if (prompt->row_count + (spec->max_tokens > 0) > max_model_len)
        return fail(err, ERROR_INVALID,
                    "the prompt has %lld tokens, and --max-model-len leaves room for %lld with the reply; "
                    "shorten it, lower max_pixels, or raise --max-model-len",
                    (long long)prompt->row_count, (long long)max_model_len);
    if (spec->choices < 1 || spec->max_tokens < 0 ||
        MAX(spec->logprobs, spec->prompt_logprobs) > MAX_TOP_LOGPROBS)
        return fail(err, ERROR_INVALID, "n, max_tokens or the number of log-probabilities is out of range");
    bool ok = true;
    for (int i = 0; ok && spec->readout.indices && i < spec->readout.count; i++)
        ok = check_token(config, "the tokenizer", spec->readout.indices[i], err);
    for (int64_t i = 0; ok && i < prompt->row_count; i++)
        ok = check_token(config, "the prompt", prompt->rows[i].token, err);
    for (int i = 0; ok && i < spec->stop_token_count; i++)
        ok = check_token(config, "stop_token_ids", spec->stop_tokens[i], err);
    for (int i = 0; ok && i < spec->sampling.bias_count; i++)
        ok = check_token(config, "logit_bias", spec->sampling.biases[i].token, err);
    return ok;
}

static bool allocate(struct request *request) {
    const struct engine_request *spec = &request->spec;
    const struct prompt *prompt = spec->prompt;
    struct arena *arena = &request->arena;
    request->media_ends = arena_alloc(arena, prompt->media_count, sizeof *request->media_ends);
    request->sequences = arena_alloc(arena, request->open_choices, sizeof *request->sequences);
    bool ok = request->media_ends && request->sequences;
    for (int choice = 0; ok && choice < request->open_choices; choice++) {
        struct sequence *sequence = &request->sequences[choice];
        *sequence = (struct sequence){
            .request = request,
            .choice = choice,
            .length = prompt->row_count,
            .sampled = arena_alloc(arena, spec->max_tokens, sizeof(int32_t)),
            .pages = arena_alloc(arena, ceil_div(prompt->row_count + spec->max_tokens, PAGE_TOKENS),
                                 sizeof(int32_t)),
            .encodings = arena_alloc(arena, prompt->media_count, sizeof(struct encoding *)),
        };
        ok = sequence->sampled && sequence->pages && sequence->encodings;
    }
    return ok;
}

struct request *request_create(const struct engine_request *spec, const struct model_config *config,
                               int64_t max_model_len, struct error *err) {
    if (!check(spec, config, max_model_len, err))
        return NULL;
    const struct prompt *prompt = spec->prompt;
    struct request *request = calloc(1, sizeof *request);
    if (request) {
        request->spec = *spec;
        adapter_hold(spec->adapter);
        request->spec.max_tokens = MIN(spec->max_tokens, max_model_len - prompt->row_count);
        request->open_choices = request->spec.choices = spec->max_tokens > 0 ? spec->choices : 1;
        int64_t first_scored = spec->scored_rows ? MAX(prompt->row_count - spec->scored_rows, 1) : 1;
        request->scored = spec->prompt_logprobs >= 0 ? first_scored : prompt->row_count;
    }
    if (!request || !allocate(request)) {
        request_destroy(request);
        (void)fail_memory(err);
        return NULL;
    }
    for (int64_t i = 0; i < prompt->row_count; i++)
        if (prompt->rows[i].media >= 0)
            request->media_ends[prompt->rows[i].media] = i + 1;
    return request;
}

void request_destroy(struct request *request) {
    if (!request)
        return;
    adapter_release(request->spec.adapter);
    arena_free(&request->arena);
    free(request);
}

void request_cancel(struct request *request) {
    if (!request_has_ended(request))
        error_set(&request->failure, ERROR_CANCELLED, "the request was cancelled");
}

void request_abort(struct request *request) {
    if (request->spec.max_tokens > 0)
        request->open_choices = 0;
    else if (!request_has_ended(request)) // some of a prompt's scores would pass for a result
        error_set(&request->failure, ERROR_CANCELLED,
                  "a pause aborted the request before its prompt was scored");
}

struct prompt_row sequence_row(const struct sequence *sequence, int64_t index) {
    const struct prompt *prompt = sequence->request->spec.prompt;
    if (index < prompt->row_count)
        return prompt->rows[index];
    int64_t step = index - prompt->row_count;
    int32_t position = prompt->next_position + (int32_t)step;
    return (struct prompt_row){sequence->sampled[step], {position, position, position}, .media = -1};
}

bool sequence_next_key(const struct sequence *sequence, struct digest *key, struct error *err) {
    struct {
        struct prompt_row row;
        struct digest media; // stands for the row's index into this one prompt
    } rows[PAGE_TOKENS] = {};
    for (int i = 0; i < PAGE_TOKENS; i++) {
        struct prompt_row *row = &rows[i].row;
        *row = sequence_row(sequence, sequence->keyed_pages * PAGE_TOKENS + i);
        if (row->media >= 0)
            rows[i].media = sequence->request->spec.prompt->media[row->media].digest;
        row->media = 0;
    }
    const struct adapter *adapter = sequence->request->spec.adapter;
    const struct digest *before = sequence->keyed_pages == 0 && adapter ? &adapter->digest : &sequence->key;
    return digest_compute(key, before, sizeof *before, rows, sizeof rows, err);
}
