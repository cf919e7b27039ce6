#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void write_message(struct error *err, const char *format, va_list args, const char *cause) {
    char *text = err->message;
    vsnprintf(text, sizeof err->message, format, args);
    size_t length = strlen(text);
    if (cause)
        snprintf(text + length, sizeof err->message - length, ": %s", cause);

    // A message that was cut to fit must not end in half a UTF-8 character.
    length = strlen(text);
    if (length == sizeof err->message - 1) {
        length -= sizeof "...";
        while (length > 0 && (text[length] & 0xC0) == 0x80)
            length--;
        memcpy(text + length, "...", sizeof "...");
    }
}

void error_set(struct error *err, enum error_kind kind, const char *format, ...) {
    va_list args;
    va_start(args, format);
    err->kind = kind;
    write_message(err, format, args, NULL);
    va_end(args);
}

void error_set_errno(struct error *err, const char *format, ...) {
    int code = errno;
    va_list args;
    va_start(args, format);
    err->kind = code == ENOENT ? ERROR_NOT_FOUND : code == ENOMEM ? ERROR_MEMORY : ERROR_IO;
    write_message(err, format, args, strerror(code));
    va_end(args);
}

void error_prefix(struct error *err, const char *format, ...) {
    struct error cause = *err;
    va_list args;
    va_start(args, format);
    write_message(err, format, args, cause.message);
    va_end(args);
}
