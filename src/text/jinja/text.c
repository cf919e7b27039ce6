#include "text/jinja/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "text/template.h"
#include "text/unicode.h"

struct text text_from(const char *string) {
    return (struct text){.data = string, .size = strlen(string)};
}

struct text text_trusted(struct run *run, const char *data, size_t size) {
    return (struct text){data, memset(run_alloc(run, size, 1), 1, size), size};
}

struct text text_slice(struct text text, size_t start, size_t end) {
    return (struct text){text.data + start, text.trusted ? text.trusted + start : NULL, end - start};
}

bool text_is(struct text text, const char *string) {
    return text.size == strlen(string) && memcmp(text.data, string, text.size) == 0;
}

int text_compare(struct run *run, struct text a, struct text b) {
    run_scan(run, MIN(a.size, b.size));
    int order = memcmp(a.data, b.data, MIN(a.size, b.size));
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

size_t text_find(struct run *run, struct text text, struct text needle, size_t from) {
    if (needle.size == 0)
        return from;
    const char *found = memmem(text.data + from, text.size - from, needle.data, needle.size);
    size_t at = found ? (size_t)(found - text.data) : TEXT_NOT_FOUND;
    run_scan(run, MIN(at, text.size) - from + needle.size);
    return at;
}

int64_t text_count_characters(struct run *run, struct text text) {
    run_scan(run, text.size);
    int64_t count = 0;
    for (size_t i = 0; i < text.size; i++)
        count += !utf8_is_continuation(text.data[i]);
    return count;
}

size_t text_next(struct text text, size_t at) {
    utf8_next(text.data, text.size, &at);
    return at;
}

bool is_python_space(int32_t character) {
    return unicode_is_space(character) || (character >= 0x1C && character <= 0x1F);
}

// `one` is a single character.
static bool is_stripped(struct run *run, struct text one, const struct text *characters) {
    if (characters)
        return text_find(run, *characters, one, 0) != TEXT_NOT_FOUND;
    run_steps(run, 1);
    return is_python_space(utf8_next(one.data, one.size, &(size_t){0}));
}

struct text text_strip(struct run *run, struct text text, enum strip_side sides,
                       const struct text *characters) {
    size_t start = 0, end = text.size;
    while (sides & STRIP_LEFT && start < end) {
        size_t next = text_next(text, start);
        if (!is_stripped(run, text_slice(text, start, next), characters))
            break;
        start = next;
    }
    while (sides & STRIP_RIGHT && start < end) {
        size_t previous = end;
        utf8_previous(text.data, &previous);
        if (!is_stripped(run, text_slice(text, previous, end), characters))
            break;
        end = previous;
    }
    return text_slice(text, start, end);
}

void writer_reserve(struct writer *writer, size_t size) {
    if (size > TEMPLATE_MAX_TEXT_BYTES - writer->size)
        run_fail(writer->run, "the template makes a text of more than %d MiB", TEMPLATE_MAX_TEXT_BYTES >> 20);
    if (writer->size + size <= writer->capacity)
        return;
    struct text old = writer_text(writer);
    writer->capacity = MIN(MAX(old.size + size, 2 * writer->capacity + 16), (size_t)TEMPLATE_MAX_TEXT_BYTES);
    writer->data = run_alloc(writer->run, writer->capacity, 2);
    writer->trusted = writer->data + writer->capacity;
    if (old.size) {
        memcpy(writer->data, old.data, old.size);
        memcpy(writer->trusted, old.trusted, old.size);
    }
}

void write_text(struct writer *writer, struct text text) {
    if (text.size == 0)
        return;
    writer_reserve(writer, text.size);
    memcpy(writer->data + writer->size, text.data, text.size);
    if (text.trusted)
        memcpy(writer->trusted + writer->size, text.trusted, text.size);
    writer->size += text.size;
}

void write_string(struct writer *writer, const char *string) {
    write_text(writer, text_from(string));
}

void write_character(struct writer *writer, int32_t character) {
    uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char(character, bytes);
    write_text(writer, (struct text){.data = (const char *)bytes, .size = size});
}

void write_format(struct writer *writer, const char *format, ...) {
    char string[64];
    va_list args;
    va_start(args, format);
    vsnprintf(string, sizeof string, format, args);
    va_end(args);
    write_string(writer, string);
}

struct text writer_text(const struct writer *writer) {
    return (struct text){writer->data ? writer->data : "", writer->trusted, writer->size};
}
