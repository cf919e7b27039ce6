#include "api/pooling.h"

#include <stdlib.h>

#include "text/tokenizer.h"

static bool plan_embedding(struct pooling *pooling, const struct model_config *config, const json_t *body,
                           struct error *err) {
    const json_t *dimensions = json_member(body, "dimensions");
    pooling->dimensions = dimensions ? (int)rule_integer(dimensions) : config->decoder.hidden;
    pooling->is_base64 = json_string_is(json_member(body, "encoding_format"), "base64");
    pooling->readout = (struct readout){READOUT_HIDDEN, .count = pooling->dimensions};
    return pooling->dimensions <= config->decoder.hidden ||
           fail(err, ERROR_INVALID, "dimensions is %d, and this model's embeddings have %d",
                pooling->dimensions, config->decoder.hidden);
}

static bool plan_classification(struct pooling *pooling, const struct model_config *config,
                                struct error *err) {
    pooling->readout = (struct readout){READOUT_LOGITS, .count = config->head.labels};
    return config->head.kind == HEAD_LABELS || fail(err, ERROR_UNSUPPORTED,
                                                    "this model is no classifier: its config.json names no "
                                                    "ForSequenceClassification architecture");
}

// A language model answers yes or no. One that has been converted has their difference as its one label.
static bool plan_reranking(struct pooling *pooling, const qvl_engine *instance, const json_t *body,
                           struct error *err) {
    const struct head_config *head = &instance->config.head;
    const json_t *top_n = json_member(body, "top_n");
    pooling->top_n = top_n ? rule_integer(top_n) : 0;
    if (!json_is_false(json_member(body, "return_documents")))
        pooling->documents = json_incref(json_member(body, "documents"));
    if (head->kind == HEAD_LABELS && head->labels == 1)
        return plan_classification(pooling, &instance->config, err);
    if (head->kind != HEAD_TOKENS)
        return fail(err, ERROR_UNSUPPORTED,
                    "this model cannot rerank: that takes a language model, or a classifier with one label");
    pooling->answers[0] = tokenizer_find(instance->tokenizer, "yes");
    pooling->answers[1] = tokenizer_find(instance->tokenizer, "no");
    pooling->readout = (struct readout){READOUT_LOGITS, pooling->answers, .count = 2};
    return MIN(pooling->answers[0], pooling->answers[1]) >= 0 ||
           fail(err, ERROR_UNSUPPORTED, "this model cannot rerank: \"yes\" and \"no\" are not single tokens");
}

// transformers classifies by the last token that is no padding.
static void drop_padding(struct inputs *inputs, int32_t pad_token) {
    for (int i = 0; i < inputs->count; i++) {
        struct prompt *prompt = &inputs->items[i].prompt;
        while (prompt->row_count > 1 && prompt->rows[prompt->row_count - 1].token == pad_token) {
            prompt->row_count--;
            inputs->tokens--;
        }
    }
}

bool pooling_prepare(struct pooling *pooling, struct inputs *inputs, const qvl_engine *instance,
                     const struct prompt_context *context, enum request_kind kind, const json_t *body,
                     struct error *err) {
    const struct model_config *config = &instance->config;
    pooling->is_raw = json_is_false(json_member(body, "use_activation"));
    if (!(kind == REQUEST_EMBEDDING ? plan_embedding(pooling, config, body, err)
          : kind == REQUEST_RERANK  ? plan_reranking(pooling, instance, body, err)
                                    : plan_classification(pooling, config, err)))
        return false;
    if (!pooling_build_prompts(inputs, context, kind, body, err))
        return false;
    if (kind != REQUEST_EMBEDDING && config->head.kind == HEAD_LABELS)
        drop_padding(inputs, config->head.pad_token);
    pooling->readout.values = calloc((size_t)inputs->count * pooling->readout.count, sizeof(float));
    return pooling->readout.values || fail_memory(err);
}

void pooling_free(struct pooling *pooling) {
    free(pooling->readout.values);
    json_decref(pooling->documents);
}
