#include <string.h>

#include "checkpoint/config_parts.h"

static void read_heads(const struct settings *text, const struct family_decoder *defaults,
                       struct decoder_config *decoder) {
    decoder->heads = (int)settings_integer(text, "num_attention_heads", defaults->heads, 1,
                                           SETTINGS_MAX_SIZE / (3 * CONFIG_MAX_HEAD_DIM));

    // For these two keys, null means "derive it" even where the family has a default.
    bool derive = !defaults->kv_heads || settings_is_null(text, "num_key_value_heads");
    decoder->kv_heads =
        settings_size(text, "num_key_value_heads", derive ? decoder->heads : defaults->kv_heads);
    derive = !defaults->head_dim || settings_is_null(text, "head_dim");
    decoder->head_dim = (int)settings_integer(text, "head_dim",
                                              derive ? decoder->hidden / decoder->heads : defaults->head_dim,
                                              2, CONFIG_MAX_HEAD_DIM);

    if (decoder->heads % decoder->kv_heads)
        settings_reject(text, ERROR_INVALID, "num_key_value_heads", "it must divide the %d attention heads",
                        decoder->heads);
    if (decoder->head_dim % 2)
        settings_reject(text, ERROR_INVALID, "head_dim", "RoPE needs an even head size, not %d",
                        decoder->head_dim);
}

static void read_experts(const struct settings *text, const struct family_decoder *defaults,
                         struct decoder_config *decoder) {
    decoder->experts =
        (int)settings_integer(text, settings_spelling(text, "num_local_experts", "num_experts"),
                              defaults->experts, 0, CONFIG_MAX_EXPERTS);
    if (!decoder->experts)
        return;
    decoder->experts_per_token =
        (int)settings_integer(text, "num_experts_per_tok", defaults->experts_per_token, 1,
                              MIN(decoder->experts, CONFIG_MAX_EXPERTS_PER_TOKEN));
    decoder->expert_hidden = settings_size(text, "moe_intermediate_size", defaults->expert_hidden);
    if (defaults->reads_norm_topk_prob && !settings_flag(text, "norm_topk_prob", false))
        settings_reject(text, ERROR_UNSUPPORTED, "norm_topk_prob",
                        "qvl always renormalises the chosen experts' weights");

    int step = settings_size(text, "decoder_sparse_step", 1);
    for (int layer = 0; layer < decoder->layers; layer++)
        decoder->is_sparse[layer] = (layer + 1) % step == 0;
    int dense[CONFIG_MAX_LAYERS];
    int dense_count =
        settings_list(text, "mlp_only_layers", dense, CONFIG_MAX_LAYERS, 0, CONFIG_MAX_LAYERS - 1);
    for (int i = 0; i < dense_count; i++)
        decoder->is_sparse[dense[i]] = false;
}

void config_check_attention(const struct config_sources *sources, const struct decoder_config *decoder) {
    const struct settings *text = &sources->text;
    const struct family_decoder *defaults = sources->family->decoder;
    const json_t *types = json_member(text->object, "layer_types");
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        if (!type || strcmp(type, "full_attention") != 0)
            settings_reject(text, ERROR_UNSUPPORTED, "layer_types",
                            "qvl has only full_attention, and layer %zu is %s", i, type ? type : "no string");
    }
    if (settings_flag(text, "use_sliding_window", false) && !settings_is_null(text, "sliding_window")) {
        int64_t first_layer = 0;
        if (defaults->max_window_layers)
            first_layer =
                settings_integer(text, "max_window_layers", defaults->max_window_layers, 0, INT32_MAX);
        if (first_layer < decoder->layers &&
            settings_size(text, "sliding_window", 4096) < decoder->max_positions)
            settings_reject(text, ERROR_UNSUPPORTED, "use_sliding_window",
                            "qvl has no sliding-window attention");
    }
    if (!settings_flag(text, "is_causal", true))
        settings_reject(text, ERROR_UNSUPPORTED, "is_causal", "qvl's decoder is causal");
}

static bool read_tied_head(const struct config_sources *sources) {
    bool inner = settings_flag(&sources->text, "tie_word_embeddings", false);
    bool outer = settings_flag(&sources->model, "tie_word_embeddings", inner);
    const struct family_vision *vision = sources->family->vision;
    return outer || (inner && vision && vision->either_level_ties);
}

void config_read_decoder(const struct config_sources *sources, struct decoder_config *decoder) {
    const struct settings *text = &sources->text;
    const struct family_decoder *defaults = sources->family->decoder;
    decoder->vocab_size = settings_size(text, "vocab_size", defaults->vocab_size);
    decoder->hidden = settings_size(text, "hidden_size", defaults->hidden);
    decoder->mlp_hidden = settings_size(text, "intermediate_size", defaults->mlp_hidden);
    decoder->layers =
        (int)settings_integer(text, "num_hidden_layers", defaults->layers, 1, CONFIG_MAX_LAYERS);
    decoder->max_positions = settings_size(text, "max_position_embeddings", defaults->max_positions);
    decoder->norm_eps = (float)settings_number(text, "rms_norm_eps", defaults->norm_eps, 1e-30, 1);
    read_heads(text, defaults, decoder);

    decoder->output_bias = !defaults->fixed_qkv_bias && settings_flag(text, "attention_bias", false);
    decoder->qkv_bias = defaults->fixed_qkv_bias || decoder->output_bias;
    decoder->mlp_bias = defaults->optional_mlp_bias && settings_flag(text, "mlp_bias", false);
    decoder->qk_norm = defaults->qk_norm;
    decoder->tied_head = read_tied_head(sources);
    if (defaults->experts)
        read_experts(text, defaults, decoder);

    const char *activation = settings_string(text, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        settings_reject(text, ERROR_UNSUPPORTED, "hidden_act", "qvl's decoder has only silu");
    if (json_object_size(json_member(text->object, "per_layer_config")))
        settings_reject(text, ERROR_UNSUPPORTED, "per_layer_config",
                        "qvl needs every layer to have the same sizes");
}
