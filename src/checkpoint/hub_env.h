// The environment variables that huggingface_hub reads, with the same precedence.
#pragma once

#include <limits.h>

#include "base/error.h"

struct hub_env {
    char cache[PATH_MAX];
    char endpoint[PATH_MAX]; // with no slash at its end
    char token_path[PATH_MAX];
    const char *token;        // HF_TOKEN, which wins over the file; or NULL
    const char *certificates; // a file of authorities; NULL for the system's
    bool offline;
    int reply_timeout_s, stall_timeout_s;
};

bool hub_env_read(struct hub_env *env, struct error *err);
