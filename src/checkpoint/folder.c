#include "checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"

const char *const folder_metadata_files[] = {
    FOLDER_CONFIG,
    FOLDER_ADAPTER_CONFIG,
    "generation_config.json",
    FOLDER_PROCESSOR,
    FOLDER_IMAGES,
    FOLDER_VIDEOS,
    FOLDER_MODULES,
    FOLDER_POOLING,
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
};
const int folder_metadata_count = COUNT_OF(folder_metadata_files), folder_config_count = 8;

bool name_ends_with(const char *name, const char *suffix) {
    size_t length = strlen(name), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(name + length - suffix_length, suffix) == 0;
}

bool name_is_plain(const char *name) {
    return name[0] && name[0] != '.' && !strchr(name, '/') && strlen(name) <= NAME_MAX;
}

const char *name_explain_format(const char *name) {
    if (name_ends_with(name, ".gguf"))
        return "qvl does not read GGUF: use the model's original safetensors release";
    if (strncmp(name, "pytorch_model", strlen("pytorch_model")) == 0 && name_ends_with(name, ".bin"))
        return "qvl does not read PyTorch pickles: load the model in transformers and call save_pretrained, "
               "which writes safetensors";
    if (strcmp(name, "adapter_model.bin") == 0)
        return "qvl does not read PyTorch pickles: load the adapter in PEFT and call save_pretrained, "
               "which writes safetensors";
    return NULL;
}

bool folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    struct error ignored;
    struct stat info;
    return path_format(path, &ignored, "%s/%s", folder, name) && lstat(path, &info) == 0;
}

bool folder_locate(const char *folder, const char *name, char path[PATH_MAX], struct error *err) {
    struct stat info;
    if (!path_format(path, err, "%s/%s", folder, name))
        return false;
    if (stat(path, &info) == 0)
        return S_ISREG(info.st_mode) || fail(err, ERROR_INVALID, "%s is not a regular file", path);
    if (errno == ENOENT && folder_has(folder, name))
        return fail(err, ERROR_NOT_FOUND,
                    "%s is a broken link: copy a model out of the Hugging Face cache with `cp -rL`", path);
    return fail_errno(err, "%s", path);
}

bool folder_fail_missing(const char *folder, const char *name, struct error *err) {
    DIR *listing = opendir(folder);
    if (!listing)
        return fail_errno(err, "%s", folder);
    error_set(err, ERROR_NOT_FOUND, "%s has no %s", folder, name);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *found = entry->d_name, *advice = name_explain_format(found);
        if (advice)
            error_set(err, ERROR_UNSUPPORTED, "%s has %s but no %s; %s", folder, found, name, advice);
        else if (strcmp(found, "snapshots") == 0 || strcmp(found, "final") == 0 ||
                 (strncmp(found, "checkpoint-", strlen("checkpoint-")) == 0 && !folder_has(folder, "final")))
            error_set(err, ERROR_NOT_FOUND, "%s has no %s; look for the model under %s/%s", folder, name,
                      folder, found);
    }
    closedir(listing);
    return false;
}

static bool read_json(const char *folder, const char *name, json_type type, struct json_file *file,
                      struct error *err) {
    file->root = NULL;
    if (!folder_has(folder, name))
        return path_format(file->path, err, "%s/%s", folder, name);
    if (folder_locate(folder, name, file->path, err))
        file->root = json_read_file(file->path, type, err);
    return file->root != NULL;
}

bool folder_read_json(const char *folder, const char *name, struct json_file *file, struct error *err) {
    return read_json(folder, name, JSON_OBJECT, file, err);
}

bool folder_read_list(const char *folder, const char *name, struct json_file *file, struct error *err) {
    return read_json(folder, name, JSON_ARRAY, file, err);
}
