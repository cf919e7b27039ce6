// The stages of config_load, in the order that it runs them. Each reports through its settings' error.
#pragma once

#include "checkpoint/family.h"
#include "checkpoint/settings.h"

static constexpr double CONFIG_MAX_ROPE_THETA = 1e15;

// A checkpoint's configs with their nesting resolved. The absent ones read as empty.
struct config_sources {
    const struct family *family;
    struct settings model, text, vision; // config.json: its top level and its two halves
    struct settings images, videos;      // the processors
    struct settings generation;
    struct settings modules, pooling; // of sentence-transformers; the first is an array
};

void config_read_decoder(const struct config_sources *sources, struct decoder_config *decoder);
void config_read_rope(const struct config_sources *sources, struct decoder_config *decoder);
void config_check_attention(const struct config_sources *sources, const struct decoder_config *decoder);
void config_read_head(const struct config_sources *sources, struct model_config *config);
void config_read_tower(const struct config_sources *sources, struct model_config *config);
void config_read_processor(const struct config_sources *sources, struct model_config *config);
void config_read_generation(const struct config_sources *sources, struct model_config *config);
