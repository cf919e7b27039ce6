#include "base/json.h"

#include "base/file.h"

enum {
    MAX_FILE_BYTES = 256 << 20
};

json_t *json_read_file(const char *path, json_type type, struct error *err) {
    struct buffer text = {};
    json_t *root = NULL;
    if (file_read_text(path, MAX_FILE_BYTES, &text, err)) {
        json_error_t why;
        root = json_loadb(text.data, text.size, 0, &why);
        if (!root) {
            error_set(err, ERROR_INVALID, "%s is not valid JSON: line %d: %s", path, why.line, why.text);
        } else if (json_typeof(root) != type) {
            error_set(err, ERROR_INVALID, "%s must hold a JSON %s", path,
                      type == JSON_ARRAY ? "array" : "object");
            json_decref(root);
            root = NULL;
        }
    }
    buffer_free(&text);
    return root;
}

json_t *with_member(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

json_t *with_item(json_t *array, json_t *value) {
    if (json_array_append_new(array, value) == 0)
        return array;
    json_decref(array);
    return NULL;
}
