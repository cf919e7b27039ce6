#include "base/file.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

bool path_format(char path[PATH_MAX], struct error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int length = vsnprintf(path, PATH_MAX, format, args);
    va_end(args);
    if (length < 0 || length >= PATH_MAX)
        return fail(err, ERROR_INVALID, "the path %.80s... is too long", path);
    return true;
}

bool file_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && !S_ISDIR(info.st_mode);
}

bool folder_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err) {
    enum {
        CHUNK_BYTES = 64 << 10
    };
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail_errno(err, "%s", path);
    size_t start = out->size;
    bool ok = true;
    while (ok && !feof(file)) {
        size_t before = out->size;
        char *chunk = buffer_extend(out, CHUNK_BYTES);
        if (chunk)
            buffer_truncate(out, before + fread(chunk, 1, CHUNK_BYTES, file));
        if (!chunk)
            ok = fail_memory(err);
        else if (ferror(file))
            ok = fail_errno(err, "%s", path);
        else if (out->size - start > max_bytes)
            ok = fail(err, ERROR_INVALID, "%s is larger than the limit of %zu bytes", path, max_bytes);
    }
    fclose(file);
    return ok;
}

bool file_read_text(const char *path, size_t max_bytes, struct buffer *out, struct error *err) {
    size_t start = out->size;
    if (!file_read(path, max_bytes, out, err))
        return false;
    if (strncmp(out->data + start, "\xEF\xBB\xBF", 3) == 0) {
        memmove(out->data + start, out->data + start + 3, out->size - start - 3);
        buffer_truncate(out, out->size - 3);
    }
    return true;
}
