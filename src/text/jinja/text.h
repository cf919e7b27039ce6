// A template's strings: valid UTF-8, with the trust flags that template.h describes.
#pragma once

#include "text/jinja/run.h"

// Immutable, not terminated, and not owned.
struct text {
    const char *data;
    const char *trusted; // a flag for each byte, or NULL when none is set
    size_t size;
};

// For printf's "%.*s".
#define TEXT_FORMAT(text) (int)(text).size, (text).data
#define TEXT_NOT_FOUND SIZE_MAX

struct text text_from(const char *string);
// A view of the bytes in which every one is trusted.
struct text text_trusted(struct run *run, const char *data, size_t size);
struct text text_slice(struct text text, size_t start, size_t end);
bool text_is(struct text text, const char *string);
// In code point order.
int text_compare(struct run *run, struct text a, struct text b);
// The offset of the first `needle` at or after `from`.
size_t text_find(struct run *run, struct text text, struct text needle, size_t from);
int64_t text_count_characters(struct run *run, struct text text);
// The offset just after the character at `at`.
size_t text_next(struct text text, size_t at);

// What Python's str.isspace accepts.
bool is_python_space(int32_t character);

enum strip_side {
    STRIP_LEFT = 1,
    STRIP_RIGHT = 2,
    STRIP_BOTH = 3,
};

// Removes any of `characters`, or white space if that is NULL.
struct text text_strip(struct run *run, struct text text, enum strip_side sides,
                       const struct text *characters);

// Builds a text in the run's arena. Start with `struct writer writer = {.run = run}`.
struct writer {
    struct run *run;
    char *data, *trusted;
    size_t size, capacity;
};

// Makes room for `size` more bytes.
void writer_reserve(struct writer *writer, size_t size);
void write_text(struct writer *writer, struct text text);
void write_string(struct writer *writer, const char *string);
void write_character(struct writer *writer, int32_t character);
// For numbers and escapes: at most 63 bytes.
void write_format(struct writer *writer, const char *format, ...) PRINTF_LIKE(2, 3);
struct text writer_text(const struct writer *writer);
