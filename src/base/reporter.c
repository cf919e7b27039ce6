#include "base/reporter.h"

#include <stdarg.h>
#include <stdio.h>

bool report_progress(const struct reporter *reporter, const char *task, int64_t done, int64_t total) {
    return !reporter || !reporter->progress || reporter->progress(reporter->user, task, done, total);
}

void report_notice(const struct reporter *reporter, const char *format, ...) {
    if (!reporter || !reporter->notice)
        return;
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    reporter->notice(reporter->user, text);
}
