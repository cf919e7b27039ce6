#include "media/confine.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

// What follows `folder` in `path`, or NULL if the path does not start with it.
static const char *path_below(const char *path, const char *folder) {
    size_t length = strlen(folder);
    while (length > 0 && folder[length - 1] == '/')
        length--;
    bool below = strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
    return below ? path + length : NULL;
}

// Follows `path` from the real path `at`, and ends within `root`. Every step must land within it or on
// the way down to it: a detour such as /secret/../root/a.png would tell that /secret exists.
static bool resolve(char at[PATH_MAX], const char *path, const char *root) {
    for (size_t length; *(path += strspn(path, "/")); path += length) {
        char step[PATH_MAX];
        struct error ignored;
        length = strcspn(path, "/");
        if (!path_format(step, &ignored, "%s/%.*s", at, (int)length, path) || !realpath(step, at) ||
            (!path_below(at, root) && !path_below(root, at)))
            return false;
    }
    return path_below(at, root) != NULL;
}

// Walks down from `root` and follows no link, so one that has been swapped in since `resolve` fails.
static int open_resolved(const char *root, char *below, int flags) {
    int fd = open(root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    char *rest, *name = strtok_r(below, "/", &rest);
    while (name && fd >= 0) {
        char *next = strtok_r(NULL, "/", &rest);
        int child = openat(fd, name, flags | O_NOFOLLOW | (next ? O_DIRECTORY : 0));
        close(fd);
        fd = child;
        name = next;
    }
    return fd;
}

int confine_open(const char *folder, const char *path, int flags, struct error *err) {
    char root[PATH_MAX], at[PATH_MAX] = "/";
    if (!realpath(folder, root)) {
        error_set_errno(err, "cannot open the folder that media may come from");
        return -1;
    }
    const char *from_root = *path == '/' ? path_below(path, folder) : path;
    if (from_root)
        memcpy(at, root, strlen(root) + 1);
    if (!resolve(at, from_root ? from_root : path, root)) {
        error_set(err, ERROR_INVALID, "there is no such file within --allowed-local-media-path");
        return -1;
    }
    int fd = open_resolved(root, at + strlen(root), flags);
    if (fd < 0)
        error_set_errno(err, "cannot open");
    return fd;
}
