#include "checkpoint/config.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "checkpoint/config_parts.h"
#include "checkpoint/folder.h"

struct config_files {
    struct json_file adapter, model, generation, processor, images, videos, modules, pooling;
};

static struct settings settings_of(const struct json_file *file, struct error *err) {
    return (struct settings){.object = file->root, .path = file->path, .err = err};
}

static bool read_files(const char *folder, struct config_files *files, struct error *err) {
    if (!folder_read_json(folder, FOLDER_ADAPTER_CONFIG, &files->adapter, err))
        return false;
    if (files->adapter.root) {
        const char *base = json_string_value(json_member(files->adapter.root, "base_model_name_or_path"));
        return fail(err, ERROR_UNSUPPORTED,
                    "%s makes this a PEFT adapter for %s, not a whole model: give it as an adapter of that "
                    "model, merge the two with qvl merge, or remove the file if the weights beside it are "
                    "already merged",
                    files->adapter.path, base ? base : "another model");
    }
    if (!folder_read_json(folder, FOLDER_CONFIG, &files->model, err))
        return false;
    if (!files->model.root)
        return folder_fail_missing(folder, FOLDER_CONFIG, err);
    return folder_read_json(folder, "generation_config.json", &files->generation, err) &&
           folder_read_json(folder, FOLDER_PROCESSOR, &files->processor, err) &&
           folder_read_json(folder, FOLDER_IMAGES, &files->images, err) &&
           folder_read_json(folder, FOLDER_VIDEOS, &files->videos, err) &&
           folder_read_list(folder, FOLDER_MODULES, &files->modules, err) &&
           folder_read_json(folder, FOLDER_POOLING, &files->pooling, err);
}

static const struct family *find_family(const struct settings *model) {
    const char *model_type = settings_string(model, "model_type", "");
    for (int i = 0; i < family_count; i++)
        if (strcmp(model_type, families[i].model_type) == 0)
            return &families[i];

    struct buffer known = {};
    for (int i = 0; i < family_count; i++)
        buffer_printf(&known, "%s%s", i ? ", " : "", families[i].model_type);
    settings_reject(model, ERROR_UNSUPPORTED, "model_type", "qvl runs only %s", buffer_string(&known));
    buffer_free(&known);
    return NULL;
}

// As in transformers, a section of processor_config.json wins over the separate file, and videos
// fall back on preprocessor_config.json.
static struct settings find_processor(const struct config_files *files, const char *section,
                                      const struct json_file *separate, struct error *err) {
    struct settings processor = settings_of(&files->processor, err);
    if (settings_has(&processor, section))
        return settings_section(&processor, section);
    return settings_of(separate->root ? separate : &files->images, err);
}

static void reject_quantized(const struct settings *s) {
    const char *key = settings_spelling(s, "quantization_config", "quantization"); // the second is MLX's
    if (settings_has(s, key))
        settings_reject(s, ERROR_UNSUPPORTED, key,
                        "qvl reads only bfloat16, float16 and float32 weights: use the unquantized release");
}

static bool describe(const struct config_files *files, struct model_config *config, struct error *err) {
    struct config_sources sources = {
        .model = settings_of(&files->model, err),
        .generation = settings_of(&files->generation, err),
        .modules = settings_of(&files->modules, err),
        .pooling = settings_of(&files->pooling, err),
    };
    sources.family = find_family(&sources.model);
    if (!sources.family)
        return false;
    *config = (struct model_config){.family = sources.family->model_type,
                                    .has_tower = sources.family->vision != NULL};
    bool is_nested = config->has_tower && settings_has(&sources.model, "text_config");
    sources.text = is_nested ? settings_section(&sources.model, "text_config") : sources.model;

    reject_quantized(&sources.model);
    reject_quantized(&sources.text);
    config_read_decoder(&sources, &config->decoder);
    if (err->kind != ERROR_NONE) // the stages below index by the decoder's sizes
        return false;
    config_read_rope(&sources, &config->decoder);
    config_check_attention(&sources, &config->decoder);
    config_read_head(&sources, config);
    if (config->has_tower) {
        sources.vision = settings_section(&sources.model, "vision_config");
        sources.images = find_processor(files, "image_processor", &files->images, err);
        sources.videos = find_processor(files, "video_processor", &files->videos, err);
        config_read_tower(&sources, config);
        config_read_processor(&sources, config);
    }
    config_read_generation(&sources, config);
    return err->kind == ERROR_NONE;
}

bool config_load(const char *folder, struct model_config *config, struct error *err) {
    struct config_files *files = calloc(1, sizeof *files);
    if (!files)
        return fail_memory(err);
    err->kind = ERROR_NONE;
    bool ok = read_files(folder, files, err) && describe(files, config, err);
    json_decref(files->adapter.root);
    json_decref(files->model.root);
    json_decref(files->generation.root);
    json_decref(files->processor.root);
    json_decref(files->images.root);
    json_decref(files->videos.root);
    json_decref(files->modules.root);
    json_decref(files->pooling.root);
    free(files);
    return ok;
}
