// Paths and whole files. Errors name the path.
#pragma once

#include <limits.h>

#include "base/buffer.h"
#include "base/error.h"

// Writes a formatted path; fails when it does not fit.
bool path_format(char path[PATH_MAX], struct error *err, const char *format, ...) PRINTF_LIKE(3, 4);
bool file_exists(const char *path);
bool folder_exists(const char *path);
// Appends the file to `out`, which the caller frees even on failure.
bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err);
// The same for text: a leading UTF-8 byte order mark is dropped.
bool file_read_text(const char *path, size_t max_bytes, struct buffer *out, struct error *err);
