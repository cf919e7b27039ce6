#include "text/tokenizer_config.h"

#include <string.h>

#include "base/file.h"

json_t *read_optional_object(const char *folder, const char *name, struct error *err) {
    char path[PATH_MAX];
    if (!path_format(path, err, "%s/%s", folder, name))
        return NULL;
    if (file_exists(path))
        return json_read_object(path, err);
    json_t *empty = json_object();
    if (!empty)
        error_set(err, ERROR_MEMORY, "out of memory");
    return empty;
}

json_t *tokenizer_config_read(const char *folder, struct error *err) {
    json_t *config = read_optional_object(folder, "tokenizer_config.json", err);
    if (!config || json_member(config, "added_tokens_decoder"))
        return config;
    json_t *map = read_optional_object(folder, "special_tokens_map.json", err);
    if (!map || (json_object_update(config, map) != 0 && !fail_memory(err))) {
        json_decref(config);
        config = NULL;
    }
    json_decref(map);
    return config;
}

json_t *tokenizer_config_content(json_t *token) {
    json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
    return json_is_string(content) ? content : NULL;
}

json_t *tokenizer_config_named_tokens(json_t *config) {
    json_t *sources[] = {config, json_object_get(config, "extra_special_tokens")};
    json_t *named = json_object();
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        const char *key;
        json_t *token;
        json_object_foreach(sources[i], key, token) {
            const char *suffix = strrchr(key, '_');
            if (suffix && strcmp(suffix, "_token") == 0 &&
                json_string_length(tokenizer_config_content(token)) &&
                json_object_set(named, key, token) != 0) {
                json_decref(named);
                return NULL;
            }
        }
    }
    return named;
}
