#include "engine/drafter.h"

#include "ops/cpu/cpu.h"

enum {
    // Past this, a CPU's step is bound by arithmetic, and a drafted row costs as much as a certain one.
    MOST_ROWS = DRAFT_MAX_TOKENS + 1,
    DEFAULT_LONGEST_MATCH = 32,
    PRIOR_GUESSES = 4,       // what the prior weighs, against a sequence's own record
    REMEMBERED_GUESSES = 32, // at which a record is halved, so that it follows the reply
};

// A further row shares the step's read of the weights, but for experts of its own, and adds its arithmetic.
static double row_cost(const struct decoder_config *config, const char *kernel_tier) {
    double arithmetic = cpu_find_tier(kernel_tier, &(struct error){})->row_cost;
    double weights = decoder_cost(config, 1) / 2 + (double)config->vocab_size * config->hidden, experts = 0;
    for (int i = 0; i < config->layers; i++)
        if (config->is_sparse[i])
            experts += 3.0 * config->hidden * config->expert_hidden * config->experts_per_token;
    return arithmetic + (1 - arithmetic) * experts / weights;
}

void drafter_init(struct drafter *drafter, const struct model *model, const struct engine_plan *plan,
                  const struct draft_options *options) {
    // A device's host plans a step before it knows the last one's tokens.
    if (options->is_off || model->backend->ops->is_device) {
        *drafter = (struct drafter){};
        return;
    }
    int longest = options->longest_match ? options->longest_match : DEFAULT_LONGEST_MATCH;
    *drafter = (struct drafter){
        .most_rows = MIN(MOST_ROWS, plan->max_num_batched_tokens),
        .most_tokens = options->most_tokens ? options->most_tokens : DRAFT_MAX_TOKENS,
        .shortest_match = MAX(options->shortest_match, 1),
        .longest_match = MAX(longest, options->shortest_match),
        .row_cost = row_cost(&model->config.decoder, plan->kernel_tier),
    };
}

// ---- Guessing

static int32_t token_at(const struct sequence *sequence, int64_t index) {
    const struct prompt *prompt = sequence->request->spec.prompt;
    return index < prompt->row_count ? prompt->rows[index].token
                                     : sequence->sampled[index - prompt->row_count];
}

// The latest of the longest earlier matches of the sequence's end.
static struct guess find_guess(const struct drafter *drafter, const struct sequence *sequence) {
    struct guess best = {.start = sequence->length};
    for (int64_t source = sequence->length - 1; source > best.match && best.match < drafter->longest_match;
         source--) {
        int match = 0;
        while (match < MIN(source, drafter->longest_match) &&
               token_at(sequence, source - 1 - match) == token_at(sequence, sequence->length - 1 - match))
            match++;
        if (match > best.match)
            best = (struct guess){sequence->length, source, match};
    }
    return best.match >= drafter->shortest_match ? best : (struct guess){};
}

// That of the guess's token at `place`, whose match includes the tokens before it.
static struct guess_record *record_at(struct sequence *sequence, int64_t place) {
    return &sequence->records[MIN(sequence->guess.match + place, GUESS_RECORDS) - 1];
}

// Holds the last guess against the tokens that came, drafted or not. So a stream that does not draft learns
// for free when it should.
static void judge_guess(struct sequence *sequence) {
    struct guess guess = sequence->guess;
    bool is_right = guess.match > 0;
    for (int64_t place = 0; is_right && guess.start + place < sequence->length; place++) {
        struct guess_record *record = record_at(sequence, place);
        is_right = token_at(sequence, guess.start + place) == token_at(sequence, guess.source + place);
        if (record->made == REMEMBERED_GUESSES)
            *record = (struct guess_record){record->made / 2, record->right / 2};
        record->made++;
        record->right += is_right;
    }
}

// That the next token of the chunk's draft is right, if those before it are; 0 if there can be no more. A
// draft stays within the page of the chunk's own row, which the sequence alone holds, so it never takes one.
static double next_chance(const struct drafter *drafter, const struct chunk *chunk) {
    struct sequence *sequence = chunk->sequence;
    int64_t place = chunk->drafted;
    if (sequence->guess.match == 0 || place == drafter->most_tokens ||
        (sequence->length + place) % PAGE_TOKENS == 0 ||
        sequence_sampled_count(sequence) + place + 1 == sequence->request->spec.max_tokens)
        return 0;
    const struct guess_record *record = record_at(sequence, place);
    double match = (double)(sequence->guess.match + place), prior = match / (match + 4);
    return (record->right + PRIOR_GUESSES * prior) / (record->made + PRIOR_GUESSES);
}

static bool only_decodes(const struct chunk *chunks, int64_t count) {
    for (const struct chunk *chunk = chunks; chunk < chunks + count; chunk++)
        if (sequence_sampled_count(chunk->sequence) == 0 ||
            chunk->sequence->computed + 1 < chunk->sequence->length)
            return false;
    return true;
}

// Adds the likeliest rows, for as long as each raises the tokens that the step should give for its cost.
void drafter_extend(struct drafter *drafter, struct chunk *chunks, int64_t count) {
    if (count == 0 || count >= drafter->most_rows || !only_decodes(chunks, count))
        return;
    double chances[MOST_ROWS] = {}; // that a chunk's whole draft is right, with one more token
    for (int64_t i = 0; i < count; i++) {
        judge_guess(chunks[i].sequence);
        chunks[i].sequence->guess = find_guess(drafter, chunks[i].sequence);
        chances[i] = next_chance(drafter, &chunks[i]);
    }
    double tokens = (double)count;
    for (int64_t rows = count; rows < drafter->most_rows; rows++) {
        int64_t best = 0;
        for (int64_t i = 1; i < count; i++)
            best = chances[i] > chances[best] ? i : best;
        if (chances[best] / drafter->row_cost <= tokens / (1 + drafter->row_cost * (double)(rows - 1)))
            return;
        struct chunk *chunk = &chunks[best];
        struct sequence *sequence = chunk->sequence;
        sequence->sampled[sequence_sampled_count(sequence) + chunk->drafted] =
            token_at(sequence, sequence->guess.source + chunk->drafted);
        drafter->counts.drafts += chunk->drafted++ == 0;
        drafter->counts.tokens++;
        tokens += chances[best];
        chances[best] *= next_chance(drafter, chunk);
    }
}

// ---- Verifying

// Whether the sequence has accepted every row before `place` in its draft, and then drawn `token`.
static bool has_drawn(const struct sequence *sequence, int64_t place, int32_t token) {
    return sequence_is_live(sequence) && sequence->length == sequence->guess.start + place + 1 &&
           token_at(sequence, sequence->length - 1) == token;
}

void drafter_verify(struct drafter *drafter, struct picker *picker, const struct chunk *chunks, int64_t count,
                    const struct batch_row *rows, const float *logits) {
    for (int place = 0;; place++) {
        bool has_accepted = false;
        for (int64_t i = 0, at = 1 + place; i < count; at += 1 + chunks[i++].drafted) {
            struct sequence *sequence = chunks[i].sequence;
            if (place >= chunks[i].drafted || !has_drawn(sequence, place, rows[at].token))
                continue;
            scheduler_commit(picker->scheduler, &(struct chunk){sequence, .rows = 1});
            picker_add(picker, sequence, sequence->computed - 1, logits, (int32_t)at);
            drafter->counts.accepted[place]++;
            has_accepted = true;
        }
        if (!has_accepted)
            return;
        picker_submit(picker);
        picker_deliver(picker);
    }
}
