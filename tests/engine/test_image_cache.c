#include "unit.h"

#include "engine/image_cache.h"
#include "ops/cpu/cpu.h"

// Holds and releases a picture of `megabytes` of features, and returns whether it was cached.
static bool visit(struct image_cache *cache, uint8_t name, int megabytes) {
    struct error err;
    struct prompt_media media = {{1, megabytes, 1, NULL}, .digest = {{name}}};
    struct encoding *encoding = image_cache_hold(cache, (struct sight){&media, NULL}, &err);
    bool was_ready = encoding->is_ready;
    encoding->is_ready = true;
    image_cache_release(cache, encoding);
    return was_ready;
}

TEST(the_oldest_leave_first_and_the_newest_stays_whatever_its_size) {
    static struct model model = {
        .config = {.decoder.hidden = 1 << 18, .tower = {.patch = 1, .merge = 1, .temporal_patch = 1}}};
    struct error err;
    model.backend = cpu_create(cpu_find_tier(NULL, &err)->int16, 1, &err);
    struct image_cache cache;
    image_cache_init(&cache, &model, 2 << 20);

    assert_false(visit(&cache, 'a', 1));
    assert_false(visit(&cache, 'b', 1));
    assert_true(visit(&cache, 'a', 1));
    assert_false(visit(&cache, 'c', 1));
    assert_true(visit(&cache, 'a', 1));
    assert_false(visit(&cache, 'b', 1));

    assert_false(visit(&cache, 'd', 5));
    assert_true(visit(&cache, 'd', 5));
    assert_false(visit(&cache, 'b', 1));
    assert_int_equal(cache.idle_bytes, 1 << 20);
    image_cache_clear(&cache);
    backend_destroy(model.backend);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_oldest_leave_first_and_the_newest_stays_whatever_its_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
