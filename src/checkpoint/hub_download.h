// Brings one file of a commit into the cache.
#pragma once

#include "checkpoint/hub_cache.h"
#include "checkpoint/hub_http.h"

// A model, and the means to fetch it.
struct hub_source {
    const char *id;
    const struct reporter *reporter;
    struct hub_env env;
    struct hub_cache cache;
    struct hub_client *client; // NULL until the hub is needed
};

// Does nothing if the snapshot has the file. A file appears there only whole and with the right checksum,
// and whatever stops a download, the next one goes on from the bytes that arrived.
// `name` is a plain one, or one of folder_metadata_files.
bool hub_download(const struct hub_source *source, const struct hub_snapshot *snapshot, const char *name,
                  struct error *err);
