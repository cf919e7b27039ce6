// Sets of Unicode characters. A set is a buffer of int32_t bounds, in pairs: a range's first character, and
// the one after its last.
#pragma once

#include "base/buffer.h"

enum {
    UNICODE_END = 0x110000,
};

// Adding leaves the ranges in any order, and overlapping.
void charset_add(struct buffer *set, int32_t first, int32_t last);
// A general category, such as "Lu", or a group of them, such as "L". False if there is none of that name.
bool charset_add_category(struct buffer *set, const char *name);
// Adds what equals a member when case is ignored.
void charset_add_cases(struct buffer *set);
// Makes the bounds strictly increasing, and returns how many there are.
int32_t charset_sort(struct buffer *set);
void charset_invert(struct buffer *set);

// How many of the sorted bounds are at most `character`: an odd number for a member.
int32_t bounds_search(const int32_t *bounds, int32_t count, int32_t character);
