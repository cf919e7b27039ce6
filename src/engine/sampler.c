#include "engine/sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

bool sampler_init(struct sampler *sampler, const struct model_config *config,
                  const struct engine_options *options) {
    int32_t size = config->decoder.vocab_size;
    *sampler = (struct sampler){
        .config = config,
        .vocab_size = size,
        .tokenizer_size = options->tokenizer_size ? MIN(options->tokenizer_size, size) : size,
        .reports_processed = options->processed_logprobs,
        .processed = calloc(size, sizeof *sampler->processed),
        .counts = calloc(size, sizeof *sampler->counts),
        .best = calloc(size, sizeof *sampler->best),
    };
    return sampler->processed && sampler->counts && sampler->best;
}

void sampler_free(struct sampler *sampler) {
    free(sampler->processed);
    free(sampler->counts);
    free(sampler->best);
}

// Ties go to the lower id, so the order is total.
static bool is_worse(struct token_logprob a, struct token_logprob b) {
    return a.logprob < b.logprob || (a.logprob == b.logprob && a.token > b.token);
}

// Puts `entry` into a heap whose root is the worst, starting from a hole at `at`.
static void sift_down(struct token_logprob *heap, int32_t size, int32_t at, struct token_logprob entry) {
    for (int32_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], entry))
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

// Leaves the `count` largest values in `best`, in order, each as its `logprob`.
static void find_best(struct sampler *sampler, const float *values, int32_t count) {
    struct token_logprob *heap = sampler->best;
    for (int32_t token = count - 1; token >= 0; token--)
        sift_down(heap, count, token, (struct token_logprob){token, 0, values[token]});
    for (int32_t token = count; count > 0 && token < sampler->vocab_size; token++)
        if (values[token] > heap[0].logprob)
            sift_down(heap, count, 0, (struct token_logprob){token, 0, values[token]});
    for (int32_t size = count - 1; size > 0; size--) {
        struct token_logprob worst = heap[0];
        sift_down(heap, size, 0, heap[size]);
        heap[size] = worst;
    }
}

static float logprob_of(const struct logits *logits, int32_t token) {
    return (logits->values[token] - logits->normalizer.max) - logits->normalizer.log_sum;
}

struct token_score sampler_score(struct sampler *sampler, const struct logits *logits, int32_t token,
                                 int top_count) {
    const float *values = logits->values;
    int32_t rank = 1;
    for (int32_t other = 0; other < token; other++)
        rank += values[other] >= values[token];
    for (int32_t other = token + 1; other < sampler->vocab_size; other++)
        rank += values[other] > values[token];

    top_count = MIN(top_count, sampler->vocab_size);
    find_best(sampler, values, top_count);
    for (int32_t i = 0; i < top_count; i++) {
        int32_t other = sampler->best[i].token;
        sampler->best[i] = (struct token_logprob){other, i + 1, logprob_of(logits, other)};
    }
    return (struct token_score){{token, rank, logprob_of(logits, token)}, sampler->best, top_count};
}

static void mask_and_bias(struct sampler *sampler, const struct sequence *sequence) {
    const struct engine_request *spec = &sequence->request->spec;
    float *values = sampler->processed;
    for (int i = 0; i < spec->sampling.bias_count; i++)
        values[spec->sampling.biases[i].token] += spec->sampling.biases[i].bias;
    for (int32_t token = sampler->tokenizer_size; token < sampler->vocab_size; token++)
        values[token] = -INFINITY;
    const struct engine_listener *listener = &spec->listener;
    const uint32_t *allowed =
        listener->allowed_tokens ? listener->allowed_tokens(listener->user, sequence->choice) : NULL;
    for (int32_t token = 0; allowed && token < sampler->tokenizer_size; token++)
        if (!(allowed[token / 32] >> token % 32 & 1))
            values[token] = -INFINITY;
    if (sampler->config->has_tower)
        values[sampler->config->processor.image_token] = values[sampler->config->processor.video_token] =
            -INFINITY;
    for (int i = 0; sequence_sampled_count(sequence) < spec->min_tokens && i < spec->stop_token_count; i++)
        values[spec->stop_tokens[i]] = -INFINITY;
}

static void penalize(struct sampler *sampler, const struct sequence *sequence) {
    const struct sampling *sampling = &sequence->request->spec.sampling;
    if (sampling->repetition_penalty == 1 && sampling->presence_penalty == 0 &&
        sampling->frequency_penalty == 0)
        return;
    // Bit 0 marks a token of the prompt, and the bits above count it in the reply.
    int64_t prompt_rows = sequence->request->spec.prompt->row_count;
    for (int64_t i = 0; i < sequence->length; i++) {
        int32_t *count = &sampler->counts[sequence_row(sequence, i).token];
        *count = i < prompt_rows ? 1 : *count + 2;
    }
    for (int64_t i = 0; i < sequence->length; i++) {
        int32_t token = sequence_row(sequence, i).token, in_reply = sampler->counts[token] / 2;
        if (sampler->counts[token] == 0)
            continue;
        sampler->counts[token] = 0;
        float *value = &sampler->processed[token];
        *value = *value > 0 ? *value / sampling->repetition_penalty : *value * sampling->repetition_penalty;
        if (in_reply)
            *value -= sampling->frequency_penalty * (float)in_reply + sampling->presence_penalty;
    }
}

static int32_t find_largest(const float *values, int32_t size) {
    int32_t best = 0;
    float largest = -INFINITY;
    for (int32_t token = 0; token < size; token++) {
        if (__builtin_expect(values[token] > largest, 0)) {
            best = token;
            largest = values[token];
        }
    }
    return best;
}

static double total_weight(const float *values, int32_t size) {
    double total = 0;
    for (int32_t token = 0; token < size; token++)
        if (values[token] > -INFINITY)
            total += expf(values[token]);
    return total;
}

// Keeps the fewest of `best` whose weights reach `wanted`, if its first `count` are enough or `is_last`.
static bool keep_best(struct sampler *sampler, int32_t count, double wanted, bool is_last) {
    int32_t kept = 0;
    double weight = 0;
    do
        weight += expf(sampler->best[kept++].logprob);
    while (kept < count && weight < wanted);
    if (weight < wanted && !is_last)
        return false;
    for (int32_t token = 0; token < sampler->vocab_size; token++)
        sampler->processed[token] = -INFINITY;
    for (int32_t i = 0; i < kept; i++)
        sampler->processed[sampler->best[i].token] = sampler->best[i].logprob;
    return true;
}

// The largest value must be 0.
static void truncate_tail(struct sampler *sampler, const struct sampling *sampling) {
    float *values = sampler->processed;
    int32_t size = sampler->vocab_size, limit = size;
    if (sampling->min_p > 0) {
        float least = logf(sampling->min_p);
        for (int32_t token = 0; token < size; token++)
            values[token] = values[token] < least ? -INFINITY : values[token];
    }
    if (sampling->top_k > 0 && sampling->top_k < size) {
        limit = sampling->top_k;
        find_best(sampler, values, limit);
        keep_best(sampler, limit, INFINITY, true);
    }
    if (sampling->top_p < 1) {
        // The nucleus is usually small, so look for it among ever more tokens rather than sort all.
        double wanted = sampling->top_p * total_weight(values, size);
        int32_t count = 4;
        do {
            count = MIN(16 * count, limit);
            find_best(sampler, values, count);
        } while (!keep_best(sampler, count, wanted, count == limit));
    }
}

// The finaliser of SplitMix64, on a counter.
static uint64_t noise_bits(uint64_t key, uint64_t counter) {
    uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

// Adds Gumbel noise to each value and takes the largest, which samples from their softmax. Each token
// has noise of its own, so a small change to one logit rarely changes the draw.
static int32_t draw(const float *values, int32_t size, uint64_t key, int32_t likeliest) {
    int32_t best = likeliest;
    double largest = -INFINITY;
    for (int32_t token = 0; token < size; token++) {
        if (values[token] == -INFINITY)
            continue;
        // For uniform u, the noise -log(-log(1 - u)) is below -log(u), which u's leading zeros
        // bound. That spares nearly every token its logarithms.
        uint64_t bits = noise_bits(key, token) >> 11 | 1;
        if (values[token] + (__builtin_clzll(bits) - 10) * M_LN2 < largest)
            continue;
        double noisy = values[token] - log(-log1p((double)bits * -0x1p-53));
        if (noisy > largest) {
            best = token;
            largest = noisy;
        }
    }
    return best;
}

bool sampler_draw(struct sampler *sampler, const struct logits *logits, const struct sequence *sequence,
                  struct token_score *score, struct error *err) {
    const struct engine_request *spec = &sequence->request->spec;
    const struct sampling *sampling = &spec->sampling;
    float *values = sampler->processed;
    int32_t size = sampler->vocab_size;
    memcpy(values, logits->values, size * sizeof *values);
    mask_and_bias(sampler, sequence);
    penalize(sampler, sequence);

    int32_t token = find_largest(values, size);
    float largest = values[token], temperature = sampling->temperature > 0 ? sampling->temperature : 1;
    if (!isfinite(largest))
        return fail(err, ERROR_INVALID, "the request's masks and penalties leave no token to choose");
    for (int32_t i = 0; i < size; i++)
        values[i] = (values[i] - largest) / temperature;
    if (sampling->temperature > 0) {
        truncate_tail(sampler, sampling);
        uint64_t key =
            noise_bits(noise_bits(noise_bits(sampling->seed, 0), sequence->choice), sequence->length);
        token = draw(values, size, key, token);
    }

    *score = (struct token_score){.chosen.token = token};
    if (spec->logprobs >= 0 && sampler->reports_processed)
        *score = sampler_score(sampler, &(struct logits){values, {0, (float)log(total_weight(values, size))}},
                               token, spec->logprobs);
    else if (spec->logprobs >= 0)
        *score = sampler_score(sampler, logits, token, spec->logprobs);
    return true;
}
