// The files of a checkpoint folder.
#pragma once

#include <limits.h>

#include "base/json.h"

#define FOLDER_CONFIG "config.json"
#define FOLDER_PROCESSOR "processor_config.json"
#define FOLDER_IMAGES "preprocessor_config.json"
#define FOLDER_VIDEOS "video_preprocessor_config.json"
#define FOLDER_MODULES "modules.json"
#define FOLDER_POOLING "1_Pooling/config.json"
#define FOLDER_ADAPTER_CONFIG "adapter_config.json"
#define FOLDER_ADAPTER_WEIGHTS "adapter_model.safetensors"
#define FOLDER_WEIGHTS "model.safetensors"
#define FOLDER_INDEX "model.safetensors.index.json"
#define FOLDER_BLOBS "../../blobs/" // where a hub snapshot's files link to, with one more ../ in a subfolder

// Every file that qvl reads besides the weights and their index: the configs, then the text files.
// None is more than one folder deep.
extern const char *const folder_metadata_files[];
extern const int folder_metadata_count, folder_config_count;

bool name_ends_with(const char *name, const char *suffix);
// Whether the name can only mean a file directly inside a folder.
bool name_is_plain(const char *name);
// What to tell a user who has this file in place of safetensors, or NULL if it holds no weights.
const char *name_explain_format(const char *name);

// True of a broken link too, so that a file that was lost is never taken for one that is optional.
bool folder_has(const char *folder, const char *name);
// Writes the path of a file, which must be a regular one.
bool folder_locate(const char *folder, const char *name, char path[PATH_MAX], struct error *err);
// Fails, saying what the folder holds in place of the file.
bool folder_fail_missing(const char *folder, const char *name, struct error *err);

struct json_file {
    json_t *root; // owned; NULL when there is no such file
    char path[PATH_MAX];
};

// An absent file is no failure.
bool folder_read_json(const char *folder, const char *name, struct json_file *file, struct error *err);
// The same for a file that holds an array.
bool folder_read_list(const char *folder, const char *name, struct json_file *file, struct error *err);
