#include "engine/step.h"

// A device makes a graph of each size of batch that recurs, so decoding keeps to a few.
static int64_t padded_rows(int64_t rows) {
    return round_up(rows, rows <= 2 ? 1 : rows <= 4 ? 4 : rows <= 64 ? 8 : rows <= 256 ? 16 : 32);
}

bool stepper_init(struct stepper *stepper, const struct model *model, const struct engine_plan *plan,
                  const struct engine_options *options, struct error *err) {
    *stepper = (struct stepper){};
    TAILQ_INIT(&stepper->retired);
    struct arena *arena = &stepper->arena;
    int64_t spans = padded_rows(plan->max_num_seqs);
    stepper->chunks = arena_alloc(arena, plan->max_num_seqs, sizeof *stepper->chunks);
    stepper->spans = arena_alloc(arena, spans, sizeof *stepper->spans);
    stepper->output_counts = arena_alloc(arena, spans, sizeof *stepper->output_counts);
    stepper->rows = arena_alloc(arena, plan->max_num_batched_tokens, sizeof *stepper->rows);
    if (!stepper->chunks || !stepper->spans || !stepper->output_counts || !stepper->rows)
        return fail_memory(err);
    drafter_init(&stepper->drafter, model, plan, &options->drafts);
    stepper->decoder = decoder_state_create(model, plan->max_num_batched_tokens, err);
    return stepper->decoder &&
           scheduler_init(&stepper->scheduler, model, plan, !options->no_prefix_caching, err) &&
           picker_init(&stepper->picker, &stepper->scheduler, options, err);
}

void stepper_retire(struct stepper *stepper, struct request *request) {
    request_cancel(request);
    for (int choice = 0; choice < request->spec.choices; choice++)
        scheduler_remove(&stepper->scheduler, &request->sequences[choice]);
    TAILQ_INSERT_TAIL(&stepper->retired, request, link);
}

void stepper_settle(struct stepper *stepper) {
    picker_deliver(&stepper->picker);
    for (struct request *request = TAILQ_FIRST(&stepper->retired), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        request_destroy(request);
    }
    TAILQ_INIT(&stepper->retired);
}

void stepper_free(struct stepper *stepper) {
    stepper_settle(stepper);
    picker_free(&stepper->picker);
    scheduler_free(&stepper->scheduler);
    decoder_state_destroy(stepper->decoder);
    arena_free(&stepper->arena);
    *stepper = (struct stepper){};
    TAILQ_INIT(&stepper->retired);
}

static struct batch pack_batch(struct stepper *stepper, int64_t chunks) {
    int64_t width = tower_feature_width(&stepper->scheduler.model->config), rows = 0;
    for (int64_t i = 0; i < chunks; i++) {
        const struct chunk *chunk = &stepper->chunks[i];
        const struct sequence *sequence = chunk->sequence;
        int64_t first = sequence->computed, end = first + chunk->rows + chunk->drafted;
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
    return (struct batch){stepper->rows,
                          rows,
                          stepper->spans,
                          chunks,
                          stepper->output_counts,
                          kv_pool_memory(stepper->scheduler.pages),
                          .drawn = stepper->picker.drawn};
}

// Pads a batch that only decodes with copies of its cheapest row. They write the same bits to the same
// slot as it does, so they need no page of their own, and nothing is left from an earlier step.
static void pad_batch(struct stepper *stepper, struct batch *batch) {
    int64_t count = batch->span_count, cheapest = 0;
    for (int64_t i = 0; i < count; i++) {
        if (stepper->spans[i].rows != 1 || stepper->output_counts[i] != 1)
            return;
        if (stepper->spans[i].first_key < stepper->spans[cheapest].first_key)
            cheapest = i;
    }
    batch->row_count = batch->span_count =
        MIN(padded_rows(count), stepper->scheduler.plan->max_num_batched_tokens);
    for (int64_t i = count; i < batch->row_count; i++) {
        stepper->rows[i] = stepper->rows[cheapest];
        stepper->spans[i] = stepper->spans[cheapest];
        stepper->output_counts[i] = 1;
    }
}

// Logits are made a slice of rows at a time, so scoring a long prompt takes no more memory than a short one.
// Returns the last slice, which is all of a step with drafts.
static const float *issue_picks(struct stepper *stepper, int64_t chunks, int64_t outputs) {
    int64_t slice_rows = decoder_logit_rows(stepper->picker.backend->ops);
    int64_t logit_width = matrix_outputs(&stepper->scheduler.model->decoder.head.shape);
    int64_t slice = -1; // the first output row that `logits` holds
    const float *logits = NULL;
    for (int64_t i = 0, first = 0; i < chunks; first += stepper->output_counts[i++]) {
        struct sequence *sequence = stepper->chunks[i].sequence;
        int64_t count = stepper->output_counts[i] - stepper->chunks[i].drafted;
        int64_t first_row = sequence->computed - count;
        for (int64_t j = 0; j < count && sequence_is_live(sequence); j++) {
            int64_t at = (first + j) % slice_rows;
            enum readout_kind readout = sequence->request->spec.readout.kind;
            if (readout != READOUT_HIDDEN && slice != first + j - at) {
                slice = first + j - at;
                picker_flush(&stepper->picker);
                logits = decoder_logits(stepper->decoder, slice, MIN(outputs - slice, slice_rows));
            }
            if (readout == READOUT_HIDDEN)
                picker_read_out(&stepper->picker, sequence, decoder_hidden(stepper->decoder, first + j));
            else if (readout == READOUT_LOGITS)
                picker_read_out(&stepper->picker, sequence, logits + at * logit_width);
            else
                picker_add(&stepper->picker, sequence, first_row + j, logits, (int32_t)at);
        }
    }
    return logits;
}

void stepper_run(struct stepper *stepper) {
    struct backend *backend = stepper->picker.backend;
    bool has_failed = stepper->picker.failure.kind != ERROR_NONE;
    int64_t chunks = has_failed ? 0 : scheduler_plan_step(&stepper->scheduler, stepper->chunks);
    drafter_extend(&stepper->drafter, stepper->chunks, chunks);
    struct batch batch = pack_batch(stepper, chunks);
    if (chunks > 0) {
        if (backend->ops->is_device)
            pad_batch(stepper, &batch);
        decoder_forward(stepper->decoder, &batch);
        backend->ops->submit(backend); // apart from the picks, whose number varies, so that it recurs
    }

    // The forward pass has read `drawn` by the time that these picks write it.
    stepper_settle(stepper);
    for (int64_t i = 0; i < chunks; i++)
        if (sequence_is_live(stepper->chunks[i].sequence))
            scheduler_commit(&stepper->scheduler, &stepper->chunks[i]);
    const float *logits = issue_picks(stepper, chunks, batch.row_count);
    picker_submit(&stepper->picker);
    if (backend->ops->is_device)
        return;
    picker_deliver(&stepper->picker);
    drafter_verify(&stepper->drafter, &stepper->picker, stepper->chunks, chunks, stepper->rows, logits);
}
