// A small decoder's steps, which differ only in what they read from the host. A device replays them as a
// graph, and must give the bits that it gives without.
#include <string.h>

#include "ops/product.h"

enum {
    STEPS = 8,
    LAYERS = 4, // of five operations each
    ROWS = 2,
    HEAD_DIM = 16,
    HIDDEN = 2 * HEAD_DIM,
    QKV = 4 * HEAD_DIM,
    TOKENS = 40,
    PAGES = 2 * ROWS,
};

static const struct head_shape shape = {2, 1, HEAD_DIM};

struct decoder {
    struct matrix qkv, output, head;
    struct norm norm;
    struct view table;
    struct rope rope;
    char *cache;
    int64_t layer_bytes;
    float *stream, *normed, *projected, *rotation, *queries, *attended, *logits;
    struct pick_result *results;
    int32_t *drawn;
};

static struct matrix make_matrix(const struct subject *subject, int64_t outputs) {
    return weights_make(subject, &(struct linear_case){.shape = {HIDDEN, 1, {outputs}, .gated = false}}, NULL,
                        1)
        .matrix;
}

static struct decoder make_decoder(const struct subject *subject) {
    static const uint8_t axes[HEAD_DIM / 2] = {0, 1, 2};
    struct decoder decoder = {.layer_bytes =
                                  round_up(subject->backend->ops->page_bytes(&shape), OPS_ALIGNMENT)};
    decoder.qkv = make_matrix(subject, QKV);
    decoder.output = make_matrix(subject, HIDDEN);
    decoder.head = make_matrix(subject, TOKENS);
    decoder.norm =
        (struct norm){floats_to_device(subject, random_floats(HIDDEN, 1), HIDDEN), NULL, HIDDEN, 1e-6f};
    decoder.table = (struct view){
        floats_to_device(subject, random_floats(TOKENS * HIDDEN, 1), TOKENS * HIDDEN), DTYPE_F32, HIDDEN, 1};
    decoder.rope = (struct rope){HEAD_DIM / 2, random_floats(HEAD_DIM / 2, 1), axes, 1};
    decoder.cache = device_bytes(subject, decoder.layer_bytes * LAYERS * PAGES);
    float **buffers[] = {&decoder.stream,  &decoder.normed,   &decoder.projected, &decoder.rotation,
                         &decoder.queries, &decoder.attended, &decoder.logits};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        *buffers[i] = device_floats(subject, ROWS * QKV);
    decoder.results = pinned_bytes(subject, ROWS * sizeof *decoder.results);
    decoder.drawn = device_bytes(subject, ROWS * sizeof *decoder.drawn);
    return decoder;
}

static void run_layer(struct backend *backend, const struct decoder *decoder, const struct span *spans,
                      int layer) {
    const struct ops *ops = backend->ops;
    struct attention_layout layout = {
        shape,
        {decoder->cache + layer * decoder->layer_bytes, LAYERS * decoder->layer_bytes},
        spans,
        ROWS,
        layer > 0};
    ops->norm(backend, decoder->normed, decoder->stream, ROWS, &decoder->norm, true);
    ops->linear(backend, &(struct linear_args){decoder->projected, decoder->normed, ROWS, &decoder->qkv,
                                               .narrow_in = true, .narrow_out = true});
    ops->store(backend, &layout,
               &(struct store_args){decoder->queries, decoder->projected, decoder->rotation, NULL});
    layout.is_repeated = true;
    ops->attend(backend, &layout, decoder->attended, decoder->queries);
    ops->linear(backend, &(struct linear_args){decoder->stream, decoder->attended, ROWS, &decoder->output,
                                               .add = true, .narrow_in = true});
}

// The first row is one sequence that reads its own draws. The second is given its tokens, and starts anew on
// another page every third step.
static void run_step(struct backend *backend, const struct decoder *decoder, int step) {
    const int32_t tokens[ROWS] = {step ? ~0 : 1, 3 * step}, pages[ROWS] = {0, 1 + step / 3};
    const int32_t positions[ROWS][3] = {{step, step, step}, {step % 3, 7, 2 * step}};
    const struct span spans[ROWS] = {{1, step, 0, &pages[0]}, {1, step % 3, 0, &pages[1]}};
    struct pick picks[ROWS];
    for (int row = 0; row < ROWS; row++)
        picks[row] = (struct pick){row,
                                   PICK_DRAW,
                                   .token_limit = TOKENS,
                                   .temperature = 2,
                                   .top_p = 1,
                                   .noise_key = (uint64_t)step * ROWS + row};
    backend->ops->embed(
        backend, &(struct embed_args){decoder->stream, decoder->table, tokens, decoder->drawn, ROWS, HIDDEN});
    backend->ops->rotations(backend, decoder->rotation, (const int32_t *)positions, ROWS, &decoder->rope);
    for (int layer = 0; layer < LAYERS; layer++)
        run_layer(backend, decoder, spans, layer);
    backend->ops->linear(
        backend, &(struct linear_args){decoder->logits, decoder->stream, ROWS, .matrix = &decoder->head});
    backend->ops->pick(
        backend, &(struct pick_args){decoder->logits, TOKENS, picks, ROWS, decoder->results, decoder->drawn});
}

// Returns [STEPS][ROWS] log-probabilities. Without `waits`, steps run ahead of the host and only the last's
// are set.
static float *run_steps(const struct subject *subject, const struct decoder *decoder, bool waits) {
    float *logprobs = HOST_ARRAY(float, STEPS *ROWS);
    finish(subject);
    for (int step = 0; step < STEPS; step++) {
        run_step(subject->backend, decoder, step);
        if (!waits && step < STEPS - 1) {
            subject->backend->ops->submit(subject->backend);
            continue;
        }
        finish(subject);
        for (int row = 0; row < ROWS; row++) {
            const struct pick_result *result = &decoder->results[row];
            expect(subject, result->status == PICK_DONE, "step %d has status %d", step, result->status);
            logprobs[step * ROWS + row] = result->chosen.logprob;
        }
    }
    return logprobs;
}

void check_steps(struct subject *subject) {
    begin_case("decode steps");
    struct decoder decoder = make_decoder(subject);
    const float *wanted = NULL;
    for (int setting = 0; subject->use_setting(subject, SWEEP_BATCHES, setting); setting++) {
        int64_t before = subject->count_replays ? subject->count_replays(subject) : 0;
        const float *logprobs = run_steps(subject, &decoder, true);
        if (wanted)
            expect_same(subject, logprobs, wanted, STEPS, ROWS, "each step's log-probabilities");
        else
            wanted = logprobs;
        if (!subject->count_replays)
            continue;
        int64_t replays = subject->count_replays(subject) - before;
        expect(subject, strcmp(subject->setting, "no_graphs") == 0 ? replays == 0 : replays >= 2,
               "%lld of %d steps were replayed", (long long)replays, STEPS);
    }
    int last = (STEPS - 1) * ROWS;
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): every sweep has a first setting
    expect_same(subject, run_steps(subject, &decoder, false) + last, wanted + last, 1, ROWS,
                "steps that run ahead");
    release_all(subject);
}
