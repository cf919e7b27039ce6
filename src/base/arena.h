// Many small allocations that are freed together. Zero-initialise to start.
#pragma once

#include <stddef.h>

struct arena {
    struct arena_block *blocks;
    size_t total_bytes; // handed out so far, for callers that enforce a limit
};

// Zeroed and aligned for any type; NULL when out of memory or when count * size overflows.
void *arena_alloc(struct arena *arena, size_t count, size_t size);
// A NUL-terminated copy, or NULL.
char *arena_copy_string(struct arena *arena, const char *text, size_t length);
void arena_free(struct arena *arena);
