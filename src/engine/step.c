#include "engine/step.h"

#include <math.h>

bool stepper_init(struct stepper *stepper, const struct model *model, const struct engine_plan *plan,
                  const struct engine_options *options, struct error *err) {
    *stepper = (struct stepper){0};
    struct arena *arena = &stepper->arena;
    stepper->chunks = arena_alloc(arena, plan->max_num_seqs, sizeof *stepper->chunks);
    stepper->spans = arena_alloc(arena, plan->max_num_seqs, sizeof *stepper->spans);
    stepper->output_counts = arena_alloc(arena, plan->max_num_seqs, sizeof *stepper->output_counts);
    stepper->rows = arena_alloc(arena, plan->max_num_batched_tokens, sizeof *stepper->rows);
    stepper->logits = arena_alloc(arena, model->config.decoder.vocab_size, sizeof *stepper->logits);
    if (!stepper->chunks || !stepper->spans || !stepper->output_counts || !stepper->rows ||
        !stepper->logits || !sampler_init(&stepper->sampler, &model->config, options))
        return fail_memory(err);
    stepper->decoder = decoder_state_create(model, plan->max_num_batched_tokens, err);
    return stepper->decoder &&
           scheduler_init(&stepper->scheduler, model, plan, !options->no_prefix_caching, err);
}

void stepper_free(struct stepper *stepper) {
    scheduler_free(&stepper->scheduler);
    sampler_free(&stepper->sampler);
    decoder_state_destroy(stepper->decoder);
    arena_free(&stepper->arena);
}

static struct batch pack_batch(struct stepper *stepper, int64_t chunks) {
    int64_t width = tower_feature_width(&stepper->scheduler.model->config), rows = 0;
    for (int64_t i = 0; i < chunks; i++) {
        const struct sequence *sequence = stepper->chunks[i].sequence;
        int64_t first = sequence->computed, end = first + stepper->chunks[i].rows;
        stepper->spans[i] = (struct span){.rows = end - first, .first_key = first, .pages = sequence->pages};
        stepper->output_counts[i] = MAX(end - MAX(first, scheduler_first_output(sequence)), 0);
        for (int64_t index = first; index < end; index++) {
            struct prompt_row row = sequence_row(sequence, index);
            stepper->rows[rows++] = (struct batch_row){
                row.token,
                {row.position[0], row.position[1], row.position[2]},
                row.media < 0 ? NULL : sequence->encodings[row.media]->features + row.media_row * width,
                sequence->request->spec.adapter,
            };
        }
    }
    return (struct batch){stepper->rows,          rows,
                          stepper->spans,         chunks,
                          stepper->output_counts, kv_pool_memory(stepper->scheduler.pages)};
}

static void close_choice(struct stepper *stepper, struct sequence *sequence) {
    scheduler_remove(&stepper->scheduler, sequence);
    sequence->request->open_choices--;
}

static void sample(struct stepper *stepper, struct sequence *sequence, const struct logits *logits) {
    struct request *request = sequence->request;
    const struct engine_request *spec = &request->spec;
    struct token_score score;
    if (!sampler_draw(&stepper->sampler, logits, sequence, &score, &request->failure))
        return;
    sequence->sampled[sequence_sampled_count(sequence)] = score.chosen.token;
    sequence->length++;

    enum finish_reason finish =
        sequence_sampled_count(sequence) == spec->max_tokens ? FINISH_LENGTH : FINISH_NONE;
    for (int i = 0; i < spec->stop_token_count; i++)
        if (score.chosen.token == spec->stop_tokens[i])
            finish = FINISH_STOP_TOKEN;
    if (!spec->listener.token(spec->listener.user, sequence->choice, &score, finish) || finish != FINISH_NONE)
        close_choice(stepper, sequence);
}

// The logits of `row` speak of the row after it.
static void use_logits(struct stepper *stepper, struct sequence *sequence, int64_t row,
                       const struct logits *logits) {
    struct request *request = sequence->request;
    const struct engine_request *spec = &request->spec;
    int64_t next = row + 1;
    if (!isfinite(logits->normalizer.max + logits->normalizer.log_sum)) {
        error_set(&request->failure, ERROR_NUMERIC,
                  "the model computed NaN or infinity at token %lld; its weights may be damaged",
                  (long long)row);
    } else if (next < spec->prompt->row_count) {
        struct token_score score =
            sampler_score(&stepper->sampler, logits, spec->prompt->rows[next].token, spec->prompt_logprobs);
        spec->listener.prompt_token(spec->listener.user, next, &score);
        request->scored++;
    } else if (spec->max_tokens == 0) {
        close_choice(stepper, sequence);
    } else if (next > spec->prompt->row_count) {
        sample(stepper, sequence, logits);
    } else {
        scheduler_fork(&stepper->scheduler, request);
        for (int choice = 0; choice < spec->choices; choice++)
            sample(stepper, &request->sequences[choice], logits);
    }
}

// Logits are made a slice of rows at a time, so scoring a long prompt takes no more memory than a short one.
static void use_outputs(struct stepper *stepper, const struct batch *batch) {
    struct backend *backend = stepper->scheduler.model->backend;
    int64_t width = stepper->sampler.vocab_size, output = 0;
    struct normalizer normalizers[LOGIT_ROWS];
    const float *slice = NULL;
    for (int64_t i = 0; i < batch->span_count; i++) {
        struct sequence *sequence = stepper->chunks[i].sequence;
        for (int64_t end = sequence->computed, row = end - batch->output_counts[i]; row < end;
             row++, output++) {
            int64_t at = output % LOGIT_ROWS;
            if (at == 0) {
                int64_t count = MIN(batch->row_count - output, LOGIT_ROWS);
                slice = decoder_logits(stepper->decoder, output, count);
                backend->ops->normalizers(backend, normalizers, slice, count, width);
            }
            if (request_has_ended(sequence->request))
                continue;
            backend->ops->copy(backend, stepper->logits, slice + at * width, width * (int64_t)sizeof(float));
            use_logits(stepper, sequence, row, &(struct logits){stepper->logits, normalizers[at]});
        }
    }
}

void stepper_run(struct stepper *stepper) {
    int64_t chunks = scheduler_plan_step(&stepper->scheduler, stepper->chunks);
    if (chunks == 0)
        return;
    struct batch batch = pack_batch(stepper, chunks);
    decoder_forward(stepper->decoder, &batch);
    for (int64_t i = 0; i < chunks; i++)
        scheduler_commit(&stepper->scheduler, &stepper->chunks[i]);
    use_outputs(stepper, &batch);
}
