// Which files hold a checkpoint's weights.
#pragma once

#include "checkpoint/folder.h"

struct shards {
    struct json_file index; // has no root when the folder has no index
    json_t *indexed;        // an object whose keys are the files that the index names, all of them plain
    json_t *files;          // the files to load: `indexed` itself, or just model.safetensors
};

// A model.safetensors that the index does not name is a save of its own, and wins as in transformers.
// `has_single` says whether the checkpoint has that file. Free the result even on failure.
bool shards_find(const char *folder, bool has_single, struct shards *shards, struct error *err);
void shards_free(struct shards *shards);
