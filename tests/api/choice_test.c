// What a stream may send while stop strings are half matched.
#include "unit.h"

#include "api/choice.h"

static size_t settled(const char *text, const char *finish_reason) {
    const struct params params = {.stops = {"abab", "\xC3\xA9!", "x"}, .stop_count = 3};
    struct choice choice = {.finish_reason = finish_reason};
    buffer_append_string(&choice.text, text);
    size_t size = choice_settled_bytes(&choice, &params);
    choice_free(&choice);
    return size;
}

TEST(the_longest_possible_start_of_a_stop_is_held_back) {
    assert_int_equal(settled("", NULL), 0);
    assert_int_equal(settled("--a", NULL), 2);
    assert_int_equal(settled("--aba", NULL), 2);
    assert_int_equal(settled("--abaa", NULL), 5);
    assert_int_equal(settled("--\xC3\xA9", NULL), 2);
}

TEST(text_is_released_once_it_cannot_be_a_stop) {
    assert_int_equal(settled("--abb", NULL), 5);
    assert_int_equal(settled("--aba", "length"), 5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_possible_start_of_a_stop_is_held_back),
        cmocka_unit_test(text_is_released_once_it_cannot_be_a_stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
