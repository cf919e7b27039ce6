#pragma once

#include "media/source.h"

// False when the file's own framing shows that its end is missing. This covers the formats in which
// ffmpeg takes a cut for the end.
bool container_is_whole(const struct source *source);
