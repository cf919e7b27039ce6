// Draws and scores tokens. One thread makes a whole pick, and several picks run at once.
#include <stdatomic.h>
#include <string.h>

#include "ops/cpu/entries.h"
#include "ops/noise.h"

enum {
    GROUP_PICKS = 1024, // whose rows are normalised together
    BANDS = 2048,
    BANDS_PER_UNIT = 64, // of a logit
};

struct candidate {
    int32_t token;
    float value;
};

// One thread's part of the shared scratch.
struct picker {
    int32_t width;
    float *processed;       // [width]
    struct candidate *best; // [width]
};

#define PICKER_TOKEN_BYTES ((int64_t)(sizeof(float) + sizeof(struct candidate)))
static_assert(PICK_MAX_WIDTH * PICKER_TOKEN_BYTES <= SHARED_SCRATCH_BYTES, "one picker fits");

struct logits {
    const float *values;
    struct normalizer normalizer;
};

// Ties go to the lower id, so the order is total.
static bool is_worse(struct candidate a, struct candidate b) {
    return a.value < b.value || (a.value == b.value && a.token > b.token);
}

// Puts `entry` into a heap whose root is the worst, starting from a hole at `at`.
static void sift_down(struct candidate *heap, int32_t size, int32_t at, struct candidate entry) {
    for (int32_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], entry))
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

static void make_heap(struct candidate *heap, int32_t size) {
    for (int32_t at = size / 2 - 1; at >= 0; at--)
        sift_down(heap, size, at, heap[at]);
}

// Best first.
static void sort_heap(struct candidate *heap, int32_t size) {
    while (--size > 0) {
        struct candidate worst = heap[0];
        sift_down(heap, size, 0, heap[size]);
        heap[size] = worst;
    }
}

// Leaves the `count` largest values in `best`, in order.
static void find_best(struct picker picker, const float *values, int32_t count) {
    struct candidate *heap = picker.best;
    for (int32_t token = 0; token < count; token++)
        heap[token] = (struct candidate){token, values[token]};
    make_heap(heap, count);
    for (int32_t token = count; count > 0 && token < picker.width; token++)
        if (values[token] > heap[0].value)
            sift_down(heap, count, 0, (struct candidate){token, values[token]});
    sort_heap(heap, count);
}

static float logprob_of(struct logits logits, int32_t token) {
    return (logits.values[token] - logits.normalizer.max) - logits.normalizer.log_sum;
}

static void score(struct pick_result *result, struct picker picker, struct logits logits, int32_t top_count) {
    const float *values = logits.values;
    int32_t token = result->chosen.token, rank = 1;
    for (int32_t other = 0; other < token; other++)
        rank += values[other] >= values[token];
    for (int32_t other = token + 1; other < picker.width; other++)
        rank += values[other] > values[token];
    result->chosen = (struct token_logprob){token, rank, logprob_of(logits, token)};

    find_best(picker, values, top_count);
    for (int32_t i = 0; i < top_count; i++) {
        int32_t other = picker.best[i].token;
        result->top[i] = (struct token_logprob){other, i + 1, logprob_of(logits, other)};
    }
}

static void mask_and_edit(struct picker picker, const struct pick *pick, const float *row) {
    float *values = picker.processed;
    int32_t limit = MIN(pick->token_limit, picker.width);
    memcpy(values, row, limit * sizeof *values);
    for (int32_t token = limit; token < picker.width; token++)
        values[token] = -INFINITY;
    for (int32_t token = 0; pick->allowed && token < limit; token++)
        if (!(pick->allowed[token / 32] >> token % 32 & 1))
            values[token] = -INFINITY;
    for (int32_t i = 0; i < pick->edit_count; i++) {
        struct token_edit edit = pick->edits[i];
        float value = values[edit.token] + edit.bias;
        values[edit.token] = (value > 0 ? value / edit.repetition : value * edit.repetition) - edit.penalty;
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

static void keep_best(struct picker picker, int32_t count) {
    find_best(picker, picker.processed, count);
    for (int32_t token = 0; token < picker.width; token++)
        picker.processed[token] = -INFINITY;
    for (int32_t i = 0; i < count; i++)
        picker.processed[picker.best[i].token] = picker.best[i].value;
}

// For a value of at most 0.
static int32_t band_of(float value) {
    float band = value * -BANDS_PER_UNIT;
    return band < BANDS - 1 ? (int32_t)band : BANDS - 1;
}

// Keeps the fewest of the largest values whose weights reach `share` of the total. Values are weighed in
// bands, so that only the band where the nucleus ends has to be sorted.
static void keep_nucleus(struct picker picker, double share) {
    float *values = picker.processed;
    double weights[BANDS] = {}, total = 0, weight = 0;
    for (int32_t token = 0; token < picker.width; token++)
        if (values[token] > -INFINITY)
            weights[band_of(values[token])] += expf(values[token]);
    for (int32_t band = 0; band < BANDS; band++)
        total += weights[band];
    int32_t last = 0, count = 0;
    while (last < BANDS - 1 && weight + weights[last] < share * total)
        weight += weights[last++];
    for (int32_t token = 0; token < picker.width; token++) {
        int32_t band = band_of(values[token]);
        if (band == last)
            picker.best[count++] = (struct candidate){token, values[token]};
        values[token] = band < last ? values[token] : -INFINITY;
    }
    make_heap(picker.best, count);
    sort_heap(picker.best, count);
    for (int32_t i = 0; i < count && (i == 0 || weight < share * total); i++) {
        values[picker.best[i].token] = picker.best[i].value;
        weight += expf(picker.best[i].value);
    }
}

// The largest value must be 0.
static void truncate_tail(struct picker picker, const struct pick *pick) {
    float *values = picker.processed;
    int32_t size = picker.width;
    if (pick->min_p > 0) {
        float least = logf(pick->min_p);
        for (int32_t token = 0; token < size; token++)
            values[token] = values[token] < least ? -INFINITY : values[token];
    }
    if (pick->top_k > 0 && pick->top_k < size)
        keep_best(picker, pick->top_k);
    if (pick->top_p < 1)
        keep_nucleus(picker, pick->top_p);
}

static int32_t find_largest_with_noise(const float *values, int32_t size, uint64_t key) {
    int32_t best = 0;
    double largest = -INFINITY;
    for (int32_t token = 0; token < size; token++) {
        if (values[token] == -INFINITY)
            continue;
        uint64_t uniform = noise_uniform(key, token);
        if (values[token] + noise_bound(__builtin_clzll(uniform)) < largest)
            continue;
        double noisy = values[token] + noise_gumbel(uniform);
        if (noisy > largest) {
            best = token;
            largest = noisy;
        }
    }
    return best;
}

// Leaves what a draw sees in `processed`, with 0 as its largest value, and draws unless the token is given.
// False if all is masked.
static bool draw(int32_t *token, struct picker picker, const struct pick *pick, const float *row) {
    float *values = picker.processed;
    mask_and_edit(picker, pick, row);
    int32_t likeliest = find_largest(values, picker.width);
    float largest = values[likeliest], temperature = pick->temperature > 0 ? pick->temperature : 1;
    if (!isfinite(largest))
        return false;
    for (int32_t i = 0; i < picker.width; i++)
        values[i] = (values[i] - largest) / temperature;
    if (pick->temperature > 0)
        truncate_tail(picker, pick);
    *token = pick->token != PICK_DRAW ? pick->token
             : pick->temperature > 0  ? find_largest_with_noise(values, picker.width, pick->noise_key)
                                      : likeliest;
    return true;
}

static enum pick_status make_pick(struct pick_result *result, struct picker picker, const struct pick *pick,
                                  struct logits logits) {
    result->chosen = (struct token_logprob){};
    if (!isfinite(logits.normalizer.max + logits.normalizer.log_sum))
        return PICK_NOT_FINITE;
    if (pick->token != PICK_DRAW && !pick->scores_processed)
        result->chosen.token = pick->token;
    else if (!draw(&result->chosen.token, picker, pick, logits.values))
        return PICK_ALL_MASKED;
    if (pick->top_count < 0)
        return PICK_DONE;
    if (pick->scores_processed)
        logits =
            (struct logits){picker.processed, {0, (float)log(total_weight(picker.processed, picker.width))}};
    score(result, picker, logits, pick->top_count);
    return PICK_DONE;
}

struct group {
    const struct cpu *cpu;
    struct pick_args args; // of at most GROUP_PICKS
    normalize_function *normalize;
    int32_t *leaders;               // [count]: the first pick with the same row
    struct normalizer *normalizers; // [count]: only the leaders' are made
    atomic_int *next;               // the first pick that no thread has taken
};

static const float *row_of(const struct pick_args *args, int64_t pick) {
    return args->logits + args->picks[pick].row * args->width;
}

static void normalize_leader(const void *context, int64_t pick) {
    const struct group *group = context;
    if (group->leaders[pick] == pick)
        group->normalizers[pick] = group->normalize(row_of(&group->args, pick), group->args.width);
}

static void run_picker(const void *context, int64_t task, int thread) {
    (void)thread;
    const struct group *group = context;
    const struct pick_args *args = &group->args;
    float *memory = (float *)((char *)shared_scratch(group->cpu) + task * args->width * PICKER_TOKEN_BYTES);
    struct picker picker = {(int32_t)args->width, memory, (struct candidate *)(memory + args->width)};
    for (int i; (i = atomic_fetch_add(group->next, 1)) < args->count;) {
        struct pick_result *result = &args->results[i];
        result->status = make_pick(result, picker, &args->picks[i],
                                   (struct logits){row_of(args, i), group->normalizers[group->leaders[i]]});
        args->drawn[i] = result->chosen.token;
    }
}

static void pick_group(struct backend *backend, struct pick_args args, normalize_function *normalize) {
    int32_t leaders[GROUP_PICKS];
    struct normalizer normalizers[GROUP_PICKS];
    atomic_int next = 0;
    struct group group = {cpu_of(backend), args, normalize, leaders, normalizers, &next};
    for (int64_t i = 0; i < args.count; i++)
        for (leaders[i] = 0; args.picks[leaders[i]].row != args.picks[i].row;)
            leaders[i]++;
    cpu_for_each_row(backend, args.count, args.width, normalize_leader, &group);
    int64_t fit = SHARED_SCRATCH_BYTES / (args.width * PICKER_TOKEN_BYTES);
    pool_run(group.cpu->pool, MIN(MIN(fit, args.count), pool_threads(group.cpu->pool)), run_picker, &group);
}

void cpu_pick_with(struct backend *backend, const struct pick_args *args, normalize_function *normalize) {
    for (int64_t first = 0; first < args->count; first += GROUP_PICKS)
        pick_group(backend,
                   (struct pick_args){args->logits, args->width, args->picks + first,
                                      MIN(args->count - first, GROUP_PICKS), args->results + first,
                                      args->drawn + first},
                   normalize);
}
