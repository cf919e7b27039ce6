#include "checkpoint/shards.h"

#include "checkpoint/folder.h"

static bool collect(json_t *weight_map, json_t *shards, struct error *err) {
    if (json_object_size(weight_map) == 0)
        return fail(err, ERROR_INVALID, "weight_map must map tensors to their files");
    const char *tensor;
    json_t *value;
    json_object_foreach(weight_map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || !name_is_plain(name) || !name_ends_with(name, ".safetensors"))
            return fail(err, ERROR_INVALID,
                        "tensor %s must be in a .safetensors file beside the index, not in %s", tensor,
                        name ? name : "a value that is no string");
        if (json_object_set(shards, name, json_true()) != 0)
            return fail_memory(err);
        if (json_object_size(shards) > SHARDS_MAX)
            return fail(err, ERROR_INVALID, "weight_map names more than the limit of %d files", SHARDS_MAX);
    }
    return true;
}

json_t *shards_from_index(const json_t *index, const char *index_path, struct error *err) {
    json_t *shards = json_object();
    if (collect(json_member(index, "weight_map"), shards, err))
        return shards;
    error_prefix(err, "%s", index_path);
    json_decref(shards);
    return NULL;
}
