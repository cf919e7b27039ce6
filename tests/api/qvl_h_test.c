// qvl_h_test MODEL: the promises that qvl.h makes about threads, waits and lifetimes.
#include "unit.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "qvl.h"

#define BRIEF "{\"prompt_token_ids\": [5, 6, 7], \"max_tokens\": 8, \"seed\": 1, \"logprobs\": true}"
#define ENDLESS "{\"prompt_token_ids\": [5, 6, 7], \"n\": 8, \"ignore_eos\": true}"

static const char *model;

static qvl_engine *open_model(void) {
    qvl_options *options = qvl_options_create(NULL);
    assert_true(qvl_options_set(options, "model", model, NULL));
    qvl_engine *engine = qvl_open(options, NULL);
    qvl_options_destroy(options);
    assert_non_null(engine);
    return engine;
}

// The next event that is not progress.
static qvl_event next_result(qvl_request *request, int timeout_ms, const char **json, qvl_error *err) {
    qvl_event event;
    do
        event = qvl_request_next(request, timeout_ms, json, err);
    while (event == QVL_EVENT_PROGRESS);
    return event;
}

static void assert_cancelled(qvl_request *request, int timeout_ms) {
    const char *json;
    qvl_error err;
    assert_int_equal(next_result(request, timeout_ms, &json, &err), QVL_EVENT_ERROR);
    assert_int_equal(err.status, QVL_ERROR_CANCELLED);
    assert_null(json);
}

TEST(options_are_checked_as_they_are_set) {
    qvl_error err;
    qvl_options *options = qvl_options_create(&err);
    assert_true(qvl_options_set(options, "max_model_len", "2K", &err));
    assert_false(qvl_options_set(options, "--threads", "many", &err));
    assert_string_equal(err.message, "--threads must be an integer from 1 to 1024, not \"many\"");
    assert_false(qvl_options_set(options, "quantization", "awq", &err));
    assert_int_equal(err.status, QVL_ERROR_UNSUPPORTED);
    assert_false(qvl_options_set(options, "colour", "red", NULL));

    assert_true(qvl_options_set(options, "model", model, &err));
    char *report = qvl_inspect(options, NULL, &err);
    assert_non_null(strstr(report, "\"max_model_len\":2048,"));
    qvl_free(report);
    qvl_options_destroy(options);
}

TEST(errors_are_valid_utf8) {
    qvl_error err;
    qvl_options *options = qvl_options_create(&err);
    assert_true(qvl_options_set(options, "model", "/no/caf\xE9", &err));
    assert_null(qvl_open(options, &err));
    assert_int_equal(err.status, QVL_ERROR_NOT_FOUND);
    assert_non_null(strstr(err.message, "/no/caf\xEF\xBF\xBD"));
    qvl_options_destroy(options);
}

TEST(a_wait_times_out_and_a_cancel_is_final) {
    qvl_engine *engine = open_model();
    qvl_request *request = qvl_submit(engine, ENDLESS, NULL);
    const char *json;
    assert_int_equal(qvl_request_prompt_tokens(request), 3);
    assert_int_equal(next_result(request, 0, &json, NULL), QVL_EVENT_NONE);
    assert_int_equal(next_result(request, 20, &json, NULL), QVL_EVENT_NONE);
    qvl_request_cancel(request);
    assert_cancelled(request, -1);
    assert_cancelled(request, -1);
    qvl_request_close(request);
    qvl_close(engine);
}

TEST(requests_outlive_their_engine) {
    qvl_engine *engine = open_model();
    qvl_request *finished = qvl_submit(engine, BRIEF, NULL), *running = qvl_submit(engine, ENDLESS, NULL);
    qvl_request_close(qvl_submit(engine, ENDLESS, NULL));
    const char *json;
    assert_int_equal(next_result(finished, -1, &json, NULL), QVL_EVENT_REPLY);
    qvl_close(engine);
    assert_cancelled(running, 0);
    assert_int_equal(next_result(finished, 0, &json, NULL), QVL_EVENT_REPLY);
    assert_non_null(strstr(json, "\"top_logprobs\""));
    qvl_request_close(finished);
    qvl_request_close(running);
}

static void post(void *semaphore) {
    sem_post(semaphore);
}

TEST(one_thread_follows_many_requests_by_their_wake_ups) {
    enum {
        COUNT = 100
    };
    qvl_engine *engine = open_model();
    sem_t woken;
    sem_init(&woken, 0, 0);
    qvl_request *requests[COUNT];
    for (int i = 0; i < COUNT; i++) {
        requests[i] = qvl_submit(engine, BRIEF, NULL);
        qvl_request_watch(requests[i], post, &woken);
    }
    for (int open = COUNT; open > 0;) {
        sem_wait(&woken);
        for (int i = 0; i < COUNT; i++) {
            const char *json;
            qvl_event event = requests[i] ? next_result(requests[i], 0, &json, NULL) : QVL_EVENT_NONE;
            if (event == QVL_EVENT_NONE)
                continue;
            assert_int_equal(event, QVL_EVENT_REPLY);
            qvl_request_close(requests[i]);
            requests[i] = NULL;
            open--;
        }
    }
    sem_destroy(&woken);
    qvl_close(engine);
}

// The reply's choices, from malloc, or NULL.
static void *ask(void *engine) {
    qvl_request *request = qvl_submit(engine, BRIEF, NULL);
    const char *json;
    char *choices = NULL;
    if (request && next_result(request, -1, &json, NULL) == QVL_EVENT_REPLY) {
        const char *start = strstr(json, "\"choices\"");
        choices = strndup(start, (size_t)(strstr(json, "\"usage\"") - start));
    }
    qvl_request_close(request);
    return choices;
}

TEST(threads_share_an_engine_and_get_the_same_bits) {
    qvl_engine *engine = open_model();
    char *alone = ask(engine);
    pthread_t threads[8];
    for (int i = 0; i < 8; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, ask, engine), 0);
    for (int i = 0; i < 8; i++) {
        void *choices;
        pthread_join(threads[i], &choices);
        assert_string_equal(choices, alone);
        free(choices);
    }
    free(alone);
    qvl_close(engine);
}

int main(int argc, char **argv) {
    if (argc != 2)
        return 2;
    model = argv[1];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(options_are_checked_as_they_are_set),
        cmocka_unit_test(errors_are_valid_utf8),
        cmocka_unit_test(a_wait_times_out_and_a_cancel_is_final),
        cmocka_unit_test(requests_outlive_their_engine),
        cmocka_unit_test(one_thread_follows_many_requests_by_their_wake_ups),
        cmocka_unit_test(threads_share_an_engine_and_get_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
