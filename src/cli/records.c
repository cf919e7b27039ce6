#include "cli/records.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/console.h"

enum {
    READ_BYTES = 256 << 10
};

static const char BYTE_ORDER_MARK[3] = {'\xEF', '\xBB', '\xBF'};

static bool ends_line(char c) {
    return c == '\n' || c == '\r';
}

static bool is_blank(char c) {
    return c == ' ' || c == '\t' || ends_line(c);
}

static void consume(struct records *records, size_t count) {
    for (size_t i = 0; i < count; i++) {
        char c = records->data[records->start + i];
        records->newlines += c == '\r' || (c == '\n' && !records->after_return);
        records->after_return = c == '\r';
    }
    records->start += count;
    records->offset += (int64_t)count;
    records->scanned = records->start;
}

// Judges by the first record's opening. False while too little of it has come.
static bool choose_layout(struct records *records) {
    const char *text = records->data + records->start;
    size_t size = records->size - records->start, next = 1;
    while (next < size && is_blank(text[next]))
        next++;
    if (next == size && !records->ended && (text[0] == '[' || text[0] == '{'))
        return false;
    records->layout = LAYOUT_LINES;
    if (next < size && text[0] == '[' && text[next] == '{') {
        records->layout = LAYOUT_ARRAY;
        consume(records, 1);
    } else if (next < size && text[0] == '{' && text[next] == '"' && memchr(text, '\n', next)) {
        records->layout = LAYOUT_OBJECTS;
    }
    return true;
}

// Moves to the first byte of a record. False when that has not come yet.
static bool skip_to_record(struct records *records) {
    while (records->start < records->size) {
        const char *text = records->data + records->start;
        size_t size = records->size - records->start;
        if (size < sizeof BYTE_ORDER_MARK && *text == BYTE_ORDER_MARK[0] && !records->ended)
            return false;
        if (size >= sizeof BYTE_ORDER_MARK && memcmp(text, BYTE_ORDER_MARK, sizeof BYTE_ORDER_MARK) == 0) {
            consume(records, sizeof BYTE_ORDER_MARK);
        } else if (is_blank(*text) || (*text == ',' && records->layout == LAYOUT_ARRAY)) {
            consume(records, 1);
        } else if (*text == ']' && records->layout == LAYOUT_ARRAY) {
            records->layout = LAYOUT_UNKNOWN;
            consume(records, 1);
        } else if (records->layout != LAYOUT_UNKNOWN) {
            return true;
        } else if (!choose_layout(records)) {
            return false;
        }
    }
    return false;
}

// Each of these moves `scanned` to the record's end and is true, or to the end of the data.

static bool scan_line(struct records *records) {
    while (records->scanned < records->size && !ends_line(records->data[records->scanned]))
        records->scanned++;
    return records->scanned < records->size;
}

static bool scan_value(struct records *records) {
    for (; records->scanned < records->size; records->scanned++) {
        char c = records->data[records->scanned];
        if (records->in_string) {
            records->in_string = !ends_line(c) && (c != '"' || records->escaped);
            records->escaped = c == '\\' && !records->escaped;
        } else if (c == '"') {
            records->in_string = true;
        } else if (c == '{' || c == '[') {
            records->depth++;
        } else if (records->depth > 0 && (c == '}' || c == ']') && --records->depth == 0) {
            records->scanned++;
            return true;
        } else if (records->depth == 0 && records->scanned > records->start && strchr(",]\n", c)) {
            return true;
        }
    }
    return false;
}

static bool take_record(struct records *records, struct record *record) {
    if (records->scanned == records->start && !skip_to_record(records))
        return false;
    if (!(records->layout == LAYOUT_LINES ? scan_line(records) : scan_value(records))) {
        if (!records->ended)
            return false;
        records->layout = LAYOUT_LINES; // a record that is cut short says so itself
    }
    *record = (struct record){records->data + records->start, records->scanned - records->start,
                              records->newlines + 1};
    consume(records, record->size);
    return true;
}

static bool make_room(struct records *records) {
    if (records->start > 0) {
        memmove(records->data, records->data + records->start, records->size - records->start);
        records->size -= records->start;
        records->scanned -= records->start;
        records->start = 0;
    }
    if (records->size > RECORD_MAX_BYTES)
        return console_fail("%s: line %lld is longer than the limit of %d bytes", records->name,
                            (long long)records->newlines + 1, RECORD_MAX_BYTES);
    if (records->capacity - records->size >= READ_BYTES)
        return true;
    size_t capacity = records->size + records->size / 2 + READ_BYTES;
    char *data = realloc(records->data, capacity);
    if (!data)
        return console_fail_memory();
    records->data = data;
    records->capacity = capacity;
    return true;
}

static enum next read_more(struct records *records) {
    struct pollfd input = {.fd = records->fd, .events = POLLIN};
    if (poll(&input, 1, 0) <= 0)
        return NEXT_WAIT;
    if (!make_room(records))
        return NEXT_FAILED;
    ssize_t count = read(records->fd, records->data + records->size, READ_BYTES);
    if (count < 0 && (errno == EINTR || errno == EAGAIN))
        return NEXT_WAIT;
    if (count < 0) {
        console_fail_errno("%s", records->name);
        return NEXT_FAILED;
    }
    records->size += (size_t)count;
    records->ended = count == 0;
    return NEXT_READY;
}

enum next records_next(struct records *records, struct record *record) {
    while (!take_record(records, record)) {
        if (records->ended && records->layout != LAYOUT_ARRAY)
            return NEXT_END;
        if (records->ended) {
            records->layout = LAYOUT_LINES;
            *record = (struct record){.line = records->newlines + 1};
            break;
        }
        enum next next = read_more(records);
        if (next != NEXT_READY)
            return next;
    }
    return NEXT_READY;
}

void records_free(struct records *records) {
    free(records->data);
}
