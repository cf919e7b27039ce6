#include "api/choice.h"

#include <string.h>

void choice_start(struct choice *choice, const struct params *params, const struct tokenizer *tokenizer) {
    *choice = (struct choice){
        .detokenizer = {.tokenizer = tokenizer, .skip_special = params->skip_special_tokens},
        .stop_token = -1,
    };
}

void choice_free(struct choice *choice) {
    scores_free(&choice->tokens);
    buffer_free(&choice->text);
}

static bool is_eos(const struct params *params, int32_t token) {
    for (int i = 0; i < params->eos_count; i++)
        if (params->job.stop_tokens[i] == token)
            return true;
    return false;
}

// Ends the choice at the earliest stop string that reaches past the first `searched` bytes.
static void cut_at_stop(struct choice *choice, const struct params *params, size_t searched) {
    const char *text = buffer_string(&choice->text), *earliest = NULL;
    for (int i = 0; i < params->stop_count; i++) {
        size_t length = strlen(params->stops[i]), from = searched - MIN(searched, length - 1);
        const char *found = memmem(text + from, choice->text.size - from, params->stops[i], length);
        if (found && (!earliest || found < earliest)) {
            earliest = found;
            choice->stop_string = params->stops[i];
        }
    }
    if (!earliest)
        return;
    size_t kept = params->include_stop ? strlen(choice->stop_string) : 0;
    buffer_truncate(&choice->text, (size_t)(earliest - text) + kept);
    choice->finish_reason = "stop";
}

bool choice_add(struct choice *choice, const struct params *params, const struct token_score *score,
                enum finish_reason finish) {
    if (!scores_append(&choice->tokens, score))
        return false;
    size_t searched = choice->text.size;
    int32_t token = score->chosen.token;
    if (finish != FINISH_STOP_TOKEN || params->include_stop)
        detokenizer_push(&choice->detokenizer, token, &choice->text);
    if (finish != FINISH_NONE) {
        detokenizer_finish(&choice->detokenizer, &choice->text);
        choice->finish_reason = finish == FINISH_LENGTH ? "length" : "stop";
    }
    if (finish == FINISH_STOP_TOKEN && !is_eos(params, token))
        choice->stop_token = token;
    if (choice->tokens.count > params->job.min_tokens)
        cut_at_stop(choice, params, searched);
    return !choice->text.failed;
}

size_t choice_settled_bytes(const struct choice *choice, const struct params *params) {
    size_t size = choice->text.size, held = 0;
    for (int i = 0; i < params->stop_count && !choice->finish_reason; i++) {
        size_t longest = strlen(params->stops[i]) - 1;
        for (size_t length = MIN(size, longest); length > held; length--)
            if (memcmp(choice->text.data + size - length, params->stops[i], length) == 0)
                held = length;
    }
    return size - held;
}
