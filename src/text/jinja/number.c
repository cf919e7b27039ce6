#include "text/jinja/number.h"

#include <errno.h>
#include <stdlib.h>

struct reader {
    struct text text;
    size_t at;
};

static bool accept(struct reader *reader, char c) {
    bool found = reader->at < reader->text.size && reader->text.data[reader->at] == c;
    reader->at += found;
    return found;
}

static bool has_digit_at(const struct reader *reader, size_t at) {
    return at < reader->text.size && reader->text.data[at] >= '0' && reader->text.data[at] <= '9';
}

static void copy_sign(struct reader *reader, struct writer *out) {
    if (!accept(reader, '+') && accept(reader, '-'))
        write_string(out, "-");
}

// Copies digits without the underscores between them, and returns how many.
static size_t copy_digits(struct reader *reader, struct writer *out) {
    size_t count = 0;
    for (; has_digit_at(reader, reader->at); count++) {
        write_character(out, reader->text.data[reader->at++]);
        if (has_digit_at(reader, reader->at + 1))
            accept(reader, '_');
    }
    return count;
}

static const char *terminated(struct writer *writer) {
    write_character(writer, '\0');
    return writer->data;
}

struct value parse_number(struct run *run, struct text text, bool as_float) {
    struct reader reader = {.text = text_strip(run, text, STRIP_BOTH, NULL)};
    struct writer digits = {.run = run}, exponent = {.run = run};
    copy_sign(&reader, &digits);
    size_t whole = copy_digits(&reader, &digits);
    bool has_point = accept(&reader, '.');
    size_t decimals = has_point ? copy_digits(&reader, &digits) : 0;
    bool has_exponent = accept(&reader, 'e') || accept(&reader, 'E');
    if (has_exponent)
        copy_sign(&reader, &exponent);
    if (whole + decimals == 0 || (has_exponent && !copy_digits(&reader, &exponent)) ||
        reader.at != reader.text.size)
        return value_none();

    if (as_float || has_point || has_exponent) {
        // The point moves into the exponent, since its spelling is the one thing that a locale changes.
        write_format(&digits, "e%.0f", strtod(terminated(&exponent), NULL) - (double)decimals);
        return value_float(strtod(terminated(&digits), NULL));
    }
    const char *spelling = terminated(&digits);
    errno = 0;
    int64_t integer = strtoll(spelling, NULL, 10);
    if (errno)
        refuse_big_integer(run);
    return value_int(integer);
}

void refuse_big_integer(struct run *run) {
    run_refuse(run, "integers of more than 64 bits are not supported");
}
