#include "engine/picker.h"

#include <math.h>
#include <stdlib.h>

// Room for results is a step's streams, within these. Scoring a prompt waits each time that it fills.
enum {
    LEAST_ROOM = 1024,
    MOST_ROOM = 8192,
};

bool picker_init(struct picker *picker, struct scheduler *scheduler, const struct engine_options *options,
                 struct error *err) {
    struct backend *backend = scheduler->model->backend;
    int64_t room = MIN(MAX(scheduler->plan->max_num_seqs, LEAST_ROOM), MOST_ROOM);
    *picker = (struct picker){
        .scheduler = scheduler,
        .backend = backend,
        .room = room,
        .recipients = calloc(room, sizeof *picker->recipients),
        .results = backend->ops->alloc_host(backend, room * (int64_t)sizeof *picker->results),
        .drawn = backend->ops->alloc(backend, room * (int64_t)sizeof *picker->drawn),
    };
    return (sampler_init(&picker->sampler, &scheduler->model->config, options) && picker->recipients &&
            picker->results && picker->drawn) ||
           fail_memory(err);
}

void picker_free(struct picker *picker) {
    if (!picker->backend)
        return;
    picker->backend->ops->free_host(picker->backend, picker->results);
    picker->backend->ops->free(picker->backend, picker->drawn);
    free(picker->recipients);
    sampler_free(&picker->sampler);
}

// ---- Issuing

void picker_flush(struct picker *picker) {
    struct sampler *sampler = &picker->sampler;
    int64_t first = picker->count - sampler->count;
    if (sampler->count > 0)
        picker->backend->ops->pick(picker->backend,
                                   &(struct pick_args){picker->logits, sampler->config->decoder.vocab_size,
                                                       sampler->picks, sampler->count,
                                                       picker->results + first, picker->drawn + first});
    sampler_clear(sampler);
}

void picker_submit(struct picker *picker) {
    picker_flush(picker);
    picker->ticket = picker->backend->ops->submit(picker->backend);
    picker->is_submitted = true;
}

// Takes the next result for the sequence, whose pick must then be listed. False if its request has ended.
static bool take_result(struct picker *picker, struct sequence *sequence, int64_t row) {
    if (picker->count == picker->room) {
        picker_submit(picker);
        picker_deliver(picker);
    } else if (sampler_is_full(&picker->sampler)) {
        picker_flush(picker);
    }
    if (request_has_ended(sequence->request))
        return false;
    picker->recipients[picker->count++] = (struct recipient){sequence, row};
    return true;
}

static void add_draw(struct picker *picker, struct sequence *sequence, int64_t row, int32_t at) {
    if (!take_result(picker, sequence, row))
        return;
    scheduler_lock_listeners(picker->scheduler, true);
    sampler_add_draw(&picker->sampler, at, sequence);
    scheduler_lock_listeners(picker->scheduler, false);
    sequence->sampled[sequence_sampled_count(sequence)] = ~(int32_t)(picker->count - 1);
    sequence->length++;
    if (sequence_sampled_count(sequence) == sequence->request->spec.max_tokens)
        scheduler_remove(picker->scheduler, sequence);
}

void picker_add(struct picker *picker, struct sequence *sequence, int64_t row, const float *logits,
                int32_t at) {
    struct request *request = sequence->request;
    const struct engine_request *spec = &request->spec;
    int64_t next = row + 1;
    picker->logits = logits;
    if (request_has_ended(request))
        return;
    if (next < spec->prompt->row_count) {
        if (take_result(picker, sequence, row))
            sampler_add_score(&picker->sampler, at, spec->prompt->rows[next].token, spec->prompt_logprobs);
        request->scored++;
    } else if (spec->max_tokens == 0) { // this only tells whether the row is finite
        if (take_result(picker, sequence, row))
            sampler_add_score(&picker->sampler, at, 0, -1);
        scheduler_remove(picker->scheduler, sequence);
    } else if (next > spec->prompt->row_count) {
        add_draw(picker, sequence, row, at);
    } else {
        scheduler_fork(picker->scheduler, request);
        for (int choice = 0; choice < spec->choices; choice++)
            add_draw(picker, &request->sequences[choice], row, at);
    }
}

// ---- Delivering

static void close_choice(struct picker *picker, struct sequence *sequence) {
    scheduler_remove(picker->scheduler, sequence);
    sequence->request->open_choices--;
}

static void fail_numeric(struct request *request, int64_t row) {
    error_set(&request->failure, ERROR_NUMERIC,
              "the model computed NaN or infinity at token %lld; its weights may be damaged", (long long)row);
}

void picker_read_out(struct picker *picker, struct sequence *sequence, const float *row) {
    struct backend *backend = picker->backend;
    struct request *request = sequence->request;
    const struct readout *readout = &request->spec.readout;
    if (!readout->indices)
        backend->ops->download(backend, readout->values, row, readout->count * (int64_t)sizeof *row);
    for (int i = 0; readout->indices && i < readout->count; i++)
        backend->ops->download(backend, &readout->values[i], row + readout->indices[i], sizeof *row);
    if (picker->failure.kind != ERROR_NONE || !backend_finish(backend, &picker->failure))
        request->failure = picker->failure;
    for (int i = 0; i < readout->count && !request_has_ended(request); i++)
        if (!isfinite(readout->values[i]))
            fail_numeric(request, sequence->length - 1);
    close_choice(picker, sequence);
}

static struct token_score score_of(const struct picker *picker, const struct pick_result *result,
                                   int top_count) {
    top_count = MIN(MAX(top_count, 0), picker->sampler.config->decoder.vocab_size);
    return (struct token_score){result->chosen, result->top, top_count};
}

static void deliver_token(struct picker *picker, struct sequence *sequence,
                          const struct pick_result *result) {
    const struct engine_request *spec = &sequence->request->spec;
    struct token_score score = score_of(picker, result, spec->logprobs);
    int64_t count = sequence_sampled_count(sequence);
    sequence->sampled[count - 1] = score.chosen.token;

    enum finish_reason finish = count == spec->max_tokens ? FINISH_LENGTH : FINISH_NONE;
    for (int i = 0; i < spec->stop_token_count; i++)
        if (score.chosen.token == spec->stop_tokens[i])
            finish = FINISH_STOP_TOKEN;
    scheduler_lock_listeners(picker->scheduler, true);
    bool goes_on = spec->listener.token(spec->listener.user, sequence->choice, &score, finish);
    scheduler_lock_listeners(picker->scheduler, false);
    if (!goes_on || finish != FINISH_NONE)
        close_choice(picker, sequence);
}

static void deliver(struct picker *picker, struct recipient to, const struct pick_result *result) {
    struct request *request = to.sequence->request;
    const struct engine_request *spec = &request->spec;
    if (request_has_ended(request))
        return;
    if (picker->failure.kind != ERROR_NONE) {
        request->failure = picker->failure;
    } else if (result->status == PICK_NOT_FINITE) {
        fail_numeric(request, to.row);
    } else if (result->status == PICK_ALL_MASKED) {
        error_set(&request->failure, ERROR_INVALID,
                  "the request's masks and penalties leave no token to choose");
    } else if (to.row + 1 < spec->prompt->row_count) {
        struct token_score score = score_of(picker, result, spec->prompt_logprobs);
        scheduler_lock_listeners(picker->scheduler, true);
        spec->listener.prompt_token(spec->listener.user, to.row + 1, &score);
        scheduler_lock_listeners(picker->scheduler, false);
    } else if (spec->max_tokens == 0) {
        close_choice(picker, to.sequence);
    } else {
        deliver_token(picker, to.sequence, result);
    }
}

void picker_deliver(struct picker *picker) {
    if (picker->is_submitted && picker->failure.kind == ERROR_NONE)
        (void)picker->backend->ops->wait(picker->backend, picker->ticket, &picker->failure);
    picker->is_submitted = false;
    for (int64_t i = 0; i < picker->count; i++)
        deliver(picker, picker->recipients[i], &picker->results[i]);
    picker->count = 0;
    if (picker->failure.kind == ERROR_NONE)
        return;
    for (struct sequence *sequence = TAILQ_FIRST(&picker->scheduler->queue); sequence;
         sequence = TAILQ_NEXT(sequence, link))
        if (!request_has_ended(sequence->request))
            sequence->request->failure = picker->failure;
}
