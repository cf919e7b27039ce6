// From what the engine read out to the entries of a reply, as OpenAI's and vLLM's servers write them.
#include <math.h>
#include <openssl/evp.h>
#include <stdlib.h>

#include "api/pooling.h"

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static json_t *numbers_of(const float *values, int count) {
    json_t *numbers = json_array();
    for (int i = 0; i < count; i++)
        numbers = with_item(numbers, json_real(values[i]));
    return numbers;
}

static json_t *base64_of(const float *values, int count) {
    int bytes = count * (int)sizeof *values;
    unsigned char *text = malloc((size_t)ceil_div(bytes, 3) * 4 + 1);
    if (!text)
        return NULL;
    EVP_EncodeBlock(text, (const unsigned char *)values, bytes);
    json_t *string = json_string_nocheck((const char *)text);
    free(text);
    return string;
}

// `room` is as long as `values`, here and below.
static json_t *embedding_of(const struct pooling *pooling, const float *values, float *room) {
    double squares = 0;
    for (int i = 0; i < pooling->dimensions; i++)
        squares += (double)values[i] * values[i];
    double scale = pooling->is_raw ? 1 : 1 / fmax(sqrt(squares), 1e-12);
    for (int i = 0; i < pooling->dimensions; i++)
        room[i] = (float)(values[i] * scale);
    return json_pack("{ss so}", "object", "embedding", "embedding",
                     (pooling->is_base64 ? base64_of : numbers_of)(room, pooling->dimensions));
}

static json_t *labels_of(const struct pooling *pooling, const qvl_engine *instance, const float *logits,
                         float *room) {
    const struct head_config *head = &instance->config.head;
    enum head_activation activation = pooling->is_raw ? HEAD_IDENTITY : head->activation;
    int best = 0;
    double total = 0;
    for (int i = 0; i < head->labels; i++)
        best = logits[i] > logits[best] ? i : best;
    for (int i = 0; i < head->labels; i++)
        total += exp((double)logits[i] - logits[best]);
    for (int i = 0; i < head->labels; i++)
        room[i] = activation == HEAD_SOFTMAX   ? (float)(exp((double)logits[i] - logits[best]) / total)
                  : activation == HEAD_SIGMOID ? (float)sigmoid(logits[i])
                                               : logits[i];
    return json_pack("{sO so so si}", "label", json_array_get(instance->labels, best), "probs",
                     numbers_of(room, head->labels), "logits", numbers_of(logits, head->labels),
                     "num_classes", head->labels);
}

static json_t *list_in_order(const struct pooling *pooling, const qvl_engine *instance,
                             enum request_kind kind, int count) {
    float *room = calloc(pooling->readout.count, sizeof *room);
    json_t *data = room ? json_array() : NULL;
    for (int i = 0; data && i < count; i++) {
        const float *values = pooling->readout.values + (int64_t)i * pooling->readout.count;
        json_t *entry = kind == REQUEST_EMBEDDING ? embedding_of(pooling, values, room)
                                                  : labels_of(pooling, instance, values, room);
        data = with_item(data, with_member(entry, "index", json_integer(i)));
    }
    free(room);
    return data;
}

struct ranked {
    double logit; // its sigmoid can round to 1, and then orders nothing
    int index;
};

static int best_first(const void *a, const void *b) {
    const struct ranked *left = a, *right = b;
    return left->logit != right->logit ? (left->logit < right->logit) * 2 - 1 : left->index - right->index;
}

// Only a document's text comes back, since its media may be megabytes.
static json_t *with_document(json_t *result, const json_t *documents, int index) {
    const json_t *document = json_is_array(documents) ? json_array_get(documents, index) : documents;
    const json_t *text = json_is_string(document) ? document : json_member(document, "text");
    return with_member(result, "document", json_pack("{sO?}", "text", json_is_string(text) ? text : NULL));
}

static json_t *list_by_relevance(const struct pooling *pooling, int count) {
    struct ranked *order = calloc(count, sizeof *order);
    if (!order)
        return NULL;
    for (int i = 0; i < count; i++) {
        const float *values = pooling->readout.values + (int64_t)i * pooling->readout.count;
        order[i] = (struct ranked){(double)values[0] - (pooling->readout.count == 2 ? values[1] : 0), i};
    }
    qsort(order, count, sizeof *order, best_first);
    json_t *results = json_array();
    for (int i = 0; i < count && (i < pooling->top_n || !pooling->top_n); i++) {
        json_t *result = json_pack("{si sf}", "index", order[i].index, "relevance_score",
                                   (float)(pooling->is_raw ? order[i].logit : sigmoid(order[i].logit)));
        results = with_item(
            results, pooling->documents ? with_document(result, pooling->documents, order[i].index) : result);
    }
    free(order);
    return results;
}

json_t *pooling_results(const struct pooling *pooling, const qvl_engine *instance, enum request_kind kind,
                        int count) {
    return kind == REQUEST_RERANK ? list_by_relevance(pooling, count)
                                  : list_in_order(pooling, instance, kind, count);
}
