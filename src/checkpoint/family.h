// What sets each model family apart, and the defaults that its saved configs may leave out.
// The defaults are those of transformers' config and processor classes.
#pragma once

#include "checkpoint/config.h"

// How the decoder's rotary pairs are shared among time, height and width.
enum rope_layout {
    ROPE_PLAIN,
    ROPE_SECTIONED,
    ROPE_INTERLEAVED,
};

// A default of 0 means that the family lacks the feature, or derives the value from others.
struct family_decoder {
    int vocab_size, hidden, mlp_hidden, layers, heads, kv_heads, head_dim, max_positions;
    float norm_eps;
    double rope_theta;
    int experts, experts_per_token, expert_hidden;
    int max_window_layers; // with use_sliding_window, layers from this one on slide
    bool fixed_qkv_bias;   // otherwise attention_bias decides, for the output too
    bool optional_mlp_bias;
    bool qk_norm;
    bool reads_norm_topk_prob;
};

struct family_vision {
    struct tower_config tower;
    const char *hidden_key, *output_key; // in vision_config
    int output, mlp_ratio;
    int window_pixels, full_attention_blocks[4];
    enum rope_layout rope_layout;
    int mrope_section[3];
    bool either_level_ties;             // otherwise the outer tie_word_embeddings overrides text_config's
    const char *video_processor_prefix; // of the class name
    bool video_centres_on_half; // the video processor defaults to a mean and std of 0.5, not to those of CLIP
    struct processor_config processor; // its video fields and boxes
};

struct family {
    const char *model_type;
    const struct family_decoder *decoder;
    const struct family_vision *vision; // NULL for a text model
    int stop_count, stops[2];           // tokens that end a reply, and that checkpoints list only in part
};

extern const struct family families[];
extern const int family_count;
