// One model's corner of the cache, laid out as huggingface_hub lays it out:
//
//   models--OWNER--NAME/blobs/CHECKSUM             a file's content; CHECKSUM.incomplete while it arrives
//   models--OWNER--NAME/snapshots/COMMIT/FILE      a link to its blob
//   models--OWNER--NAME/refs/REVISION              the commit of a branch or tag
//   models--OWNER--NAME/.no_exist/COMMIT/FILE      says that the commit has no such file
//   models--OWNER--NAME/trees/COMMIT.json          the commit's files, where huggingface_hub has listed them
//   .locks/models--OWNER--NAME/CHECKSUM.lock       held with flock by whoever writes the blob
#pragma once

#include <limits.h>

#include "base/json.h"

enum {
    HUB_SHA1_DIGITS = 40,   // commits, and files kept in Git
    HUB_SHA256_DIGITS = 64, // large files
};

struct hub_cache {
    char model[PATH_MAX], locks[PATH_MAX];
};

struct hub_snapshot {
    char commit[HUB_SHA1_DIGITS + 1];
    char folder[PATH_MAX];
};

bool hub_is_hash(const char *text, size_t digits);

// Touches nothing on disk. `id` is a valid OWNER/NAME.
bool hub_cache_init(struct hub_cache *cache, const char *root, const char *id, struct error *err);
bool hub_cache_snapshot(const struct hub_cache *cache, const char *commit, struct hub_snapshot *snapshot,
                        struct error *err);
// False for a link whose blob is gone.
bool hub_snapshot_has(const struct hub_snapshot *snapshot, const char *name);

// The snapshot that a commit, branch or tag stands for. False when the cache does not know.
bool hub_cache_find(const struct hub_cache *cache, const char *revision, struct hub_snapshot *snapshot);
bool hub_cache_set_ref(const struct hub_cache *cache, const char *revision, const char *commit,
                       struct error *err);

// Absences only spare later questions, so a cache that cannot record one is no failure.
void hub_cache_mark_absent(const struct hub_cache *cache, const char *commit, const char *name);
bool hub_cache_is_absent(const struct hub_cache *cache, const char *commit, const char *name);
// A new object whose keys are the commit's files, or NULL when the cache has no such list.
json_t *hub_cache_listing(const struct hub_cache *cache, const char *commit);

// Opens a file for reading and writing, creating it and its folders as needed. Returns -1 on failure.
int hub_cache_open(const char *path, struct error *err);
// Makes `name` in the snapshot a link to a blob.
bool hub_cache_link(const struct hub_snapshot *snapshot, const char *name, const char *checksum,
                    struct error *err);
