// A choice of pages, as `--pages` spells it: "1-3,7,9-".
#pragma once

#include "base/error.h"

struct page_list {
    int *pages; // from 0, ascending, each once; from malloc
    int count;
};

// A NULL `selection` is every page. A page past `page_count` is an error, which does not name the
// document.
bool pages_select(struct page_list *list, const char *selection, int page_count, struct error *err);
// Checks the spelling alone, before any document is open.
bool pages_check(const char *selection, struct error *err);
