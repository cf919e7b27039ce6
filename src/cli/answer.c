#include "cli/answer.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    INTERRUPT_POLL_MS = 50
};

static volatile sig_atomic_t interrupted;

struct answer {
    FILE *transcript; // in memory: all that was printed
    bool line_is_open;
    double started, first_token_time; // the second is 0 until then
};

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = 1;
}

void answer_catch_interrupt(void) {
    interrupted = 0;
    struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = (int)SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
}

static json_t *first_choice(const json_t *reply) {
    return json_array_get(json_object_get(reply, "choices"), 0);
}

static bool print_chunk(struct answer *answer, const json_t *chunk) {
    if (answer->first_token_time == 0)
        answer->first_token_time = console_clock_seconds();
    console_end_progress();
    const json_t *content = json_object_get(json_object_get(first_choice(chunk), "delta"), "content");
    size_t size = json_string_length(content);
    if (size == 0)
        return true;
    const char *text = json_string_value(content);
    answer->line_is_open = text[size - 1] != '\n';
    fwrite(text, 1, size, answer->transcript);
    fwrite(text, 1, size, stdout);
    return console_flush();
}

static bool close_line(struct answer *answer) {
    console_end_progress();
    if (answer->line_is_open)
        putchar('\n');
    answer->line_is_open = false;
    return console_flush();
}

static void print_summary(const struct answer *answer, json_t *reply) {
    json_int_t prompt = 0, cached = 0, completion = 0;
    json_unpack(reply, "{s{sI sI s{sI}}}", "usage", "prompt_tokens", &prompt, "completion_tokens",
                &completion, "prompt_tokens_details", "cached_tokens", &cached);
    const char *finish = json_string_value(json_object_get(first_choice(reply), "finish_reason"));
    if (finish && strcmp(finish, "length") == 0)
        console_say("the reply was cut short by --max-tokens or --max-model-len");

    char cache_note[48] = "", speed[48] = "";
    double decoding = console_clock_seconds() - answer->first_token_time;
    if (cached > 0)
        snprintf(cache_note, sizeof cache_note, " (%lld cached)", cached);
    if (completion > 1 && decoding > 0)
        snprintf(speed, sizeof speed, " at %.1f a second", (double)(completion - 1) / decoding);
    console_say("%lld prompt tokens%s in %.2f s, then %lld reply token%s%s", prompt, cache_note,
                answer->first_token_time - answer->started, completion, completion == 1 ? "" : "s", speed);
}

static bool show_event(struct answer *answer, qvl_event event, const char *text, const char *task) {
    json_t *value = json_loads(text, JSON_ALLOW_NUL, NULL);
    if (!value)
        return console_fail_memory();
    bool ok = true;
    if (event == QVL_EVENT_PROGRESS) {
        console_progress(task, json_number_value(json_object_get(value, "fraction")), "");
    } else if (event == QVL_EVENT_CHUNK) {
        ok = print_chunk(answer, value);
    } else {
        ok = close_line(answer);
        print_summary(answer, value);
    }
    json_decref(value);
    return ok;
}

static enum answer_end follow(struct answer *answer, qvl_request *request) {
    char task[64];
    snprintf(task, sizeof task, "Reading %lld prompt tokens", (long long)qvl_request_prompt_tokens(request));
    console_progress(task, 0, "");
    while (!interrupted) {
        const char *text;
        qvl_error err;
        qvl_event event = qvl_request_next(request, INTERRUPT_POLL_MS, &text, &err);
        if (event == QVL_EVENT_ERROR) {
            close_line(answer);
            console_fail_with(&err);
            return ANSWER_FAILED;
        }
        if (event != QVL_EVENT_NONE && !show_event(answer, event, text, task))
            return ANSWER_FAILED;
        if (event == QVL_EVENT_REPLY)
            return ANSWER_COMPLETE;
    }
    close_line(answer);
    console_say("stopped");
    return ANSWER_INTERRUPTED;
}

static enum answer_end ask(struct answer *answer, qvl_engine *engine,
                           const struct conversation *conversation) {
    char *text = conversation_request(conversation, true);
    if (!text)
        return ANSWER_FAILED;
    qvl_error err;
    qvl_request *request = qvl_submit(engine, text, &err);
    free(text);
    if (!request) {
        console_fail_with(&err);
        return ANSWER_FAILED;
    }
    enum answer_end end = follow(answer, request);
    qvl_request_close(request);
    return end;
}

static bool remember(struct conversation *conversation, const char *reply, size_t size) {
    json_t *turn = message_from_user(conversation->parts, conversation->text);
    json_t *pair = json_pack("[o {ss ss%}]", turn, "role", "assistant", "content", reply, size);
    bool ok = json_array_extend(conversation->messages, pair) == 0;
    json_decref(pair);
    json_array_clear(conversation->parts);
    return ok || console_fail_memory();
}

enum answer_end answer_turn(qvl_engine *engine, struct conversation *conversation) {
    char *reply = NULL;
    size_t size = 0;
    struct answer answer = {.transcript = open_memstream(&reply, &size), .started = console_clock_seconds()};
    if (!answer.transcript) {
        console_fail_memory();
        return ANSWER_FAILED;
    }
    answer_catch_interrupt();
    enum answer_end end = ask(&answer, engine, conversation);
    bool whole = fclose(answer.transcript) == 0 || console_fail_memory();
    bool worth_keeping = end == ANSWER_COMPLETE || (end == ANSWER_INTERRUPTED && size > 0);
    if (!whole || (worth_keeping && !remember(conversation, reply, size)))
        end = ANSWER_FAILED;
    free(reply);
    return end;
}
