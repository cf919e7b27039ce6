#include "prompt/repeats.h"

#include <stdlib.h>
#include <string.h>

#include "prompt/load.h"

struct loaded {
    const json_t *part;
    struct item item;
};

static bool is_repeated(const struct repeats *repeats, const json_t *part) {
    for (size_t i = 0; repeats && i < json_array_size(repeats->parts); i++)
        if (json_array_get(repeats->parts, i) == part)
            return true;
    return false;
}

// `to` can be freed even after a failure.
static bool borrow(struct item *to, const struct item *from, struct error *err) {
    size_t time_bytes = (size_t)from->media.pixels.frames * sizeof *from->times;
    *to = *from;
    to->media.is_borrowed = true;
    to->description = json_copy(from->description);
    to->times = from->times ? malloc(time_bytes) : NULL;
    if (to->times)
        memcpy(to->times, from->times, time_bytes);
    return (to->description && (to->times || !from->times)) || fail_memory(err);
}

bool repeats_load(struct repeats *repeats, struct items *items, enum media_kind kind, const json_t *part,
                  const char *field, struct error *err) {
    if (!is_repeated(repeats, part))
        return load_media(items, kind, part, field, err);
    int first = items_count(items, kind);
    const struct loaded *list = (const void *)repeats->loaded.data;
    for (size_t i = 0; i < repeats->loaded.size / sizeof *list; i++) {
        if (list[i].part != part)
            continue;
        struct item *item = buffer_extend(&items->lists[kind], sizeof *item);
        if (!(item ? borrow(item, &list[i].item, err) : fail_memory(err)))
            return false;
        items->tokens += token_grid_count(item->grid);
    }
    if (items_count(items, kind) > first)
        return true;

    bool ok = load_media(items, kind, part, repeats->field, err);
    for (int i = first; ok && i < items_count(items, kind); i++) {
        struct loaded *entry = buffer_extend(&repeats->loaded, sizeof *entry);
        if (!entry)
            return fail_memory(err);
        entry->part = part;
        ok = borrow(&entry->item, items_at(items, kind, i), err);
    }
    return ok;
}

void repeats_free(struct repeats *repeats) {
    struct loaded *list = (void *)repeats->loaded.data;
    for (size_t i = 0; i < repeats->loaded.size / sizeof *list; i++)
        item_free(&list[i].item);
    buffer_free(&repeats->loaded);
}
