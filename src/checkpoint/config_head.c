// What follows the decoder's last norm: a language model's head, a classifier's, or nothing.
#include <stdio.h>
#include <string.h>

#include "checkpoint/config_parts.h"
#include "checkpoint/folder.h"

static bool is_architecture(const struct settings *model, const char *suffix) {
    const char *name = json_string_value(json_array_get(json_member(model->object, "architectures"), 0));
    return name && name_ends_with(name, suffix);
}

static void read_labels(const struct settings *model, struct head_config *head) {
    struct settings names = settings_section(model, "id2label");
    size_t count = json_object_size(names.object);
    head->labels = count ? (int)MIN(count, (size_t)CONFIG_MAX_LABELS)
                         : (int)settings_integer(model, "num_labels", 2, 1, CONFIG_MAX_LABELS);
    if (count > CONFIG_MAX_LABELS)
        settings_reject(model, ERROR_UNSUPPORTED, "id2label", "the limit is %d labels", CONFIG_MAX_LABELS);
    for (int i = 0; count && i < head->labels; i++) {
        char key[16];
        snprintf(key, sizeof key, "%d", i);
        if (!*settings_string(&names, key, ""))
            settings_reject(&names, ERROR_INVALID, key, "each of the %d labels needs a name", head->labels);
    }
}

static enum head_activation read_activation(const struct settings *model, int labels) {
    const char *problem = settings_string(model, "problem_type", "single_label_classification");
    if (strcmp(problem, "regression") == 0)
        return HEAD_IDENTITY;
    if (strcmp(problem, "single_label_classification") == 0)
        return labels == 1 ? HEAD_SIGMOID : HEAD_SOFTMAX;
    if (strcmp(problem, "multi_label_classification") != 0)
        settings_reject(model, ERROR_UNSUPPORTED, "problem_type", "qvl knows no such problem");
    return HEAD_SIGMOID;
}

// sentence-transformers lists an embedder's stages. Returns whether one of them pools.
static bool read_modules(const struct config_sources *sources) {
    bool pools = false, has_others = false;
    for (size_t i = 0; i < json_array_size(sources->modules.object); i++) {
        const char *type = json_string_value(json_member(json_array_get(sources->modules.object, i), "type"));
        type = type ? type : "";
        if (name_ends_with(type, ".Pooling"))
            pools = true;
        else
            has_others |= !name_ends_with(type, ".Transformer") && !name_ends_with(type, ".Normalize");
    }
    if (pools && has_others && sources->modules.err->kind == ERROR_NONE)
        error_set(sources->modules.err, ERROR_UNSUPPORTED,
                  "%s: qvl runs only the Transformer, Pooling and Normalize modules", sources->modules.path);
    return pools;
}

static void require_last_token(const struct settings *pooling) {
    if (!settings_has(pooling, "pooling_mode") && !settings_flag(pooling, "pooling_mode_lasttoken", false))
        settings_reject(pooling, ERROR_UNSUPPORTED, "pooling_mode_lasttoken",
                        "qvl pools only the last token");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)pooling->object, key, value) {
        bool is_other =
            strcmp(key, "pooling_mode") == 0
                ? !json_string_is(value, "lasttoken")
                : strstr(key, "pooling_mode_") && !strstr(key, "lasttoken") && json_is_true(value);
        if (is_other)
            settings_reject(pooling, ERROR_UNSUPPORTED, key, "qvl pools only the last token");
    }
}

void config_read_head(const struct config_sources *sources, struct model_config *config) {
    const struct settings *model = &sources->model;
    struct head_config *head = &config->head;
    if (is_architecture(model, "ForSequenceClassification") || settings_has(model, "problem_type")) {
        head->kind = HEAD_LABELS;
        read_labels(model, head);
        if (head->labels > config->decoder.vocab_size)
            settings_reject(model, ERROR_UNSUPPORTED, "id2label", "there are more labels than tokens");
        head->activation = read_activation(model, head->labels);
        const struct settings *holder = settings_has(&sources->text, "pad_token_id") ? &sources->text : model;
        head->pad_token = (int32_t)settings_integer(holder, "pad_token_id", -1, -1, SETTINGS_MAX_SIZE);
    } else if (read_modules(sources)) {
        head->kind = HEAD_NONE;
        require_last_token(&sources->pooling);
    } else if (is_architecture(model, "Model") || is_architecture(model, "ForEmbedding")) {
        head->kind = HEAD_NONE;
    }
    config->decoder.tied_head &= head->kind == HEAD_TOKENS;
}

json_t *config_label_names(const char *folder, const struct head_config *head, struct error *err) {
    struct json_file file;
    if (!folder_read_json(folder, FOLDER_CONFIG, &file, err))
        return NULL;
    json_t *names = json_array();
    for (int i = 0; i < head->labels; i++) {
        char key[16];
        snprintf(key, sizeof key, "%d", i);
        json_t *name = json_member(json_member(file.root, "id2label"), key);
        names = with_item(names, name ? json_incref(name) : json_sprintf("LABEL_%d", i));
    }
    json_decref(file.root);
    if (!names)
        (void)fail_memory(err);
    return names;
}

bool config_check_generates(const struct model_config *config, struct error *err) {
    return config->head.kind == HEAD_TOKENS ||
           fail(err, ERROR_UNSUPPORTED, "this model is %s, and has no head that predicts tokens; use %s",
                config->head.kind == HEAD_LABELS ? "a classifier" : "an embedder",
                config->head.kind == HEAD_LABELS ? "/classify" : "/v1/embeddings");
}
