// Finds a model: a folder as it is, or a Hugging Face id through the standard cache.
#pragma once

#include <limits.h>

#include "base/error.h"
#include "base/reporter.h"

enum hub_files {
    HUB_METADATA, // configs, tokenizer and template
    HUB_EVERYTHING,
    HUB_ADAPTER, // a PEFT adapter: its config and weights
};

// `revision` is a branch, tag or commit; NULL means "main". Fetches what the cache lacks, and falls back on
// a complete cached copy when the hub fails. While it waits for a reply, it reports a total of 0 bytes.
bool hub_resolve(const char *model, const char *revision, enum hub_files files,
                 const struct reporter *reporter, char folder[PATH_MAX], struct error *err);
