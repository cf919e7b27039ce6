// Which files hold a checkpoint's weights.
#pragma once

#include "base/json.h"

enum {
    SHARDS_MAX = 4096
};

// Returns a new object whose keys are the file names in an index's weight_map, all of them plain.
json_t *shards_from_index(const json_t *index, const char *index_path, struct error *err);
