#include "text/grammar/charset.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    TABLE_SIZE = 8192,   // twice what Unicode 16 needs
    CASED_END = 0x20000, // no later plane has case
};

static struct {
    int32_t runs[TABLE_SIZE + 1]; // where the general category changes, then UNICODE_END
    struct {
        int32_t character, folded;
    } cased[TABLE_SIZE];
    int run_count, cased_count;
} tables;

static pthread_once_t tables_once = PTHREAD_ONCE_INIT;

static void fill_tables(void) {
    int previous = -1;
    for (int32_t c = 0; c < UNICODE_END && tables.run_count < TABLE_SIZE; c++) {
        int category = (int)utf8proc_category(c);
        if (category != previous)
            tables.runs[tables.run_count++] = c;
        previous = category;
    }
    tables.runs[tables.run_count] = UNICODE_END;
    for (int32_t c = 0; c < CASED_END && tables.cased_count < TABLE_SIZE; c++) {
        int32_t folded = utf8proc_tolower(utf8proc_toupper(c));
        if (folded != c) {
            tables.cased[tables.cased_count].character = c;
            tables.cased[tables.cased_count++].folded = folded;
        }
    }
}

void charset_add(struct buffer *set, int32_t first, int32_t last) {
    buffer_append(set, (int32_t[]){first, last + 1}, 2 * sizeof(int32_t));
}

bool charset_add_category(struct buffer *set, const char *name) {
    pthread_once(&tables_once, fill_tables);
    size_t length = strlen(name);
    bool found = false;
    for (int i = 0; length && i < tables.run_count; i++) {
        if (!strncmp(utf8proc_category_string(tables.runs[i]), name, length)) {
            charset_add(set, tables.runs[i], tables.runs[i + 1] - 1);
            found = true;
        }
    }
    return found;
}

// The first pass adds the folded form of each member, and the second whatever folds to one of those.
void charset_add_cases(struct buffer *set) {
    pthread_once(&tables_once, fill_tables);
    for (int pass = 0; pass < 2; pass++) {
        int32_t count = charset_sort(set);
        for (int i = 0; i < tables.cased_count; i++) {
            int32_t pair[] = {tables.cased[i].character, tables.cased[i].folded};
            if (bounds_search((const int32_t *)set->data, count, pair[pass]) % 2)
                charset_add(set, pair[!pass], pair[!pass]);
        }
    }
}

static int compare_ranges(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

int32_t charset_sort(struct buffer *set) {
    int32_t *bounds = (int32_t *)set->data, kept = 0;
    size_t count = set->size / sizeof *bounds;
    if (!count)
        return 0;
    qsort(bounds, count / 2, 2 * sizeof *bounds, compare_ranges);
    for (size_t i = 0; i < count; i += 2) {
        if (kept && bounds[i] <= bounds[kept - 1]) {
            bounds[kept - 1] = MAX(bounds[kept - 1], bounds[i + 1]);
        } else {
            bounds[kept++] = bounds[i];
            bounds[kept++] = bounds[i + 1];
        }
    }
    buffer_truncate(set, (size_t)kept * sizeof *bounds);
    return kept;
}

void charset_invert(struct buffer *set) {
    int32_t count = charset_sort(set);
    const int32_t *bounds = (const int32_t *)set->data;
    struct buffer gaps = {.failed = set->failed};
    for (int32_t i = 0; i <= count; i += 2) {
        int32_t first = i ? bounds[i - 1] : 0, end = i < count ? bounds[i] : UNICODE_END;
        if (first < end)
            charset_add(&gaps, first, end - 1);
    }
    buffer_free(set);
    *set = gaps;
}

int32_t bounds_search(const int32_t *bounds, int32_t count, int32_t character) {
    int32_t low = 0;
    while (low < count) {
        int32_t middle = (low + count) / 2;
        if (bounds[middle] <= character)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}
