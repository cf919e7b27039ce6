// Opens files for a caller who may see only one folder.
#pragma once

#include "base/error.h"

// Opens `path` with `flags` if, after symbolic links and "..", it lies within `folder`. A relative
// path starts there. Returns the descriptor, or -1. A file that is outside and one that is absent get
// the same error, and neither is opened.
int confine_open(const char *folder, const char *path, int flags, struct error *err);
