#include <math.h>
#include <string.h>

#include "checkpoint/config_parts.h"

// These keep a patch's length, and a merged token's, below SETTINGS_MAX_SIZE.
enum {
    MAX_PATCH = 64,
    MAX_TEMPORAL_PATCH = 8,
    MAX_MERGE = 8,
    MAX_HIDDEN = SETTINGS_MAX_SIZE / (MAX_MERGE * MAX_MERGE),
    MAX_MLP_RATIO = 64,
    MAX_WINDOW_PIXELS = 1 << 14,
};

static const struct {
    const char *name;
    enum tower_activation activation;
} activations[] = {
    {"quick_gelu", TOWER_QUICK_GELU}, {"gelu_pytorch_tanh", TOWER_GELU_TANH},
    {"gelu_new", TOWER_GELU_TANH},    {"gelu", TOWER_GELU_ERF},
    {"silu", TOWER_SWIGLU},           {"swish", TOWER_SWIGLU},
};

static void read_activation(const struct settings *vision, struct tower_config *tower) {
    const char *name = settings_string(vision, "hidden_act", NULL);
    if (!name)
        return;
    bool is_gated = tower->names.mlp_gate != NULL;
    for (size_t i = 0; i < COUNT_OF(activations); i++) {
        if (strcmp(name, activations[i].name) == 0 &&
            (activations[i].activation == TOWER_SWIGLU) == is_gated) {
            tower->activation = activations[i].activation;
            return;
        }
    }
    settings_reject(vision, ERROR_UNSUPPORTED, "hidden_act", "qvl runs this family's tower only with %s",
                    is_gated ? "silu" : "quick_gelu, gelu or gelu_pytorch_tanh");
}

static void read_sizes(const struct settings *vision, const struct family_vision *family,
                       struct tower_config *tower) {
    tower->hidden = (int)settings_integer(vision, family->hidden_key, tower->hidden, 1, MAX_HIDDEN);
    if (family->mlp_ratio)
        tower->mlp_hidden =
            tower->hidden * (int)settings_integer(vision, "mlp_ratio", family->mlp_ratio, 1, MAX_MLP_RATIO);
    else
        tower->mlp_hidden = settings_size(vision, "intermediate_size", tower->mlp_hidden);
    tower->layers = (int)settings_integer(vision, settings_spelling(vision, "depth", "num_hidden_layers"),
                                          tower->layers, 1, CONFIG_MAX_LAYERS);
    const char *heads_key = settings_spelling(vision, "num_heads", "num_attention_heads");
    tower->heads = settings_size(vision, heads_key, tower->heads);
    if (tower->hidden % (4 * tower->heads) || tower->hidden / tower->heads > CONFIG_MAX_HEAD_DIM)
        settings_reject(vision, ERROR_INVALID, heads_key,
                        "it must split the width of %d into heads whose size is a multiple of 4, up to %d",
                        tower->hidden, CONFIG_MAX_HEAD_DIM);

    tower->patch = (int)settings_integer(vision, "patch_size", tower->patch, 1, MAX_PATCH);
    tower->temporal_patch = (int)settings_integer(vision, "temporal_patch_size", 2, 1, MAX_TEMPORAL_PATCH);
    tower->merge = (int)settings_integer(vision, "spatial_merge_size", 2, 1, MAX_MERGE);
    const char *channels_key = settings_spelling(vision, "in_channels", "in_chans");
    if (settings_size(vision, channels_key, 3) != 3)
        settings_reject(vision, ERROR_UNSUPPORTED, channels_key, "qvl reads pictures as 3 channels");
}

static void read_positions(const struct settings *vision, struct tower_config *tower) {
    struct settings rope = settings_section(vision, "rope_parameters");
    const char *type = settings_string(&rope, "rope_type", "axial");
    if (strcmp(type, "axial") != 0 && strcmp(type, "default") != 0)
        settings_reject(&rope, ERROR_UNSUPPORTED, "rope_type", "qvl's tower has only axial RoPE");
    double theta = settings_number(vision, "rope_theta", 1e4, 1, CONFIG_MAX_ROPE_THETA);
    tower->rope_theta = (float)settings_number(&rope, "rope_theta", theta, 1, CONFIG_MAX_ROPE_THETA);

    if (!tower->position_side)
        return;
    int count = settings_size(vision, "num_position_embeddings", tower->position_side * tower->position_side);
    tower->position_side = (int)sqrt(count);
    if (tower->position_side * tower->position_side != count)
        settings_reject(vision, ERROR_INVALID, "num_position_embeddings", "it must be a square number");
}

static void read_windows(const struct settings *vision, const struct family_vision *family,
                         struct tower_config *tower) {
    int token_pixels = tower->patch * tower->merge;
    tower->window_tokens =
        (int)settings_integer(vision, "window_size", family->window_pixels, token_pixels, MAX_WINDOW_PIXELS) /
        token_pixels;
    int full[CONFIG_MAX_LAYERS];
    memcpy(full, family->full_attention_blocks, sizeof family->full_attention_blocks);
    int count = settings_list(vision, "fullatt_block_indexes", full, CONFIG_MAX_LAYERS,
                              COUNT_OF(family->full_attention_blocks), CONFIG_MAX_LAYERS - 1);
    for (int layer = 0; layer < tower->layers; layer++)
        tower->is_windowed[layer] = true;
    for (int i = 0; i < count; i++)
        tower->is_windowed[full[i]] = false;
}

static void read_taps(const struct settings *vision, int decoder_layers, struct tower_config *tower) {
    const char *key = "deepstack_visual_indexes";
    tower->taps =
        settings_list(vision, key, tower->tap_layer, CONFIG_MAX_TAPS, tower->taps, CONFIG_MAX_LAYERS);
    for (int k = 0; k < tower->taps; k++)
        if (tower->tap_layer[k] >= tower->layers || (k && tower->tap_layer[k] <= tower->tap_layer[k - 1]))
            settings_reject(vision, ERROR_INVALID, key,
                            "it must list blocks below the depth of %d, in rising order", tower->layers);
    if (tower->taps > decoder_layers)
        settings_reject(vision, ERROR_INVALID, key, "the decoder has only %d layers to add these features to",
                        decoder_layers);
}

void config_read_tower(const struct config_sources *sources, struct model_config *config) {
    const struct settings *vision = &sources->vision;
    const struct family_vision *family = sources->family->vision;
    struct tower_config *tower = &config->tower;
    *tower = family->tower;
    read_sizes(vision, family, tower);
    read_activation(vision, tower);
    read_positions(vision, tower);
    if (family->window_pixels)
        read_windows(vision, family, tower);
    if (family->tower.taps)
        read_taps(vision, config->decoder.layers, tower);
    if (settings_size(vision, family->output_key, family->output) != config->decoder.hidden)
        settings_reject(vision, ERROR_INVALID, family->output_key,
                        "it must equal the decoder's hidden_size of %d", config->decoder.hidden);
}
