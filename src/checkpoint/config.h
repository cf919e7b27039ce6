// A checkpoint's JSON files, in every published spelling, reduced to one description.
#pragma once

#include "base/json.h"

enum {
    CONFIG_MAX_LAYERS = 256,
    CONFIG_MAX_TAPS = 8,
    CONFIG_MAX_EOS = 16,
    CONFIG_MAX_HEAD_DIM = 256,
    CONFIG_MAX_EXPERTS = 1024,
    CONFIG_MAX_EXPERTS_PER_TOKEN = 32,
    CONFIG_MAX_LABELS = 32768,
};

struct decoder_config {
    int vocab_size; // embedding rows, which outnumber the tokenizer's ids
    int hidden, mlp_hidden, layers;
    int heads, kv_heads, head_dim; // head_dim is even, and kv_heads divides heads
    int max_positions;
    float norm_eps;
    bool qkv_bias, output_bias, mlp_bias;
    bool qk_norm;
    bool tied_head;

    // Pair j of a head turns by position[rope_axis[j]] * rope_frequency[j], for j below head_dim / 2.
    // Axes are 0 time, 1 height, 2 width. This covers plain, sectioned, interleaved and scaled RoPE.
    float rope_frequency[CONFIG_MAX_HEAD_DIM / 2];
    uint8_t rope_axis[CONFIG_MAX_HEAD_DIM / 2];
    float rope_gain; // of cosines and sines

    int experts, experts_per_token, expert_hidden; // 0 in dense models
    bool is_sparse[CONFIG_MAX_LAYERS];             // the layer has experts in place of an MLP
};

enum head_kind {
    HEAD_TOKENS, // a language model's
    HEAD_LABELS, // a classifier's or a reward model's
    HEAD_NONE,   // an embedder has none
};

enum head_activation {
    HEAD_SOFTMAX,
    HEAD_SIGMOID,
    HEAD_IDENTITY,
};

struct head_config {
    enum head_kind kind;
    // The rest is for HEAD_LABELS.
    int labels;
    enum head_activation activation;
    int32_t pad_token; // or -1
};

enum tower_activation {
    TOWER_QUICK_GELU,
    TOWER_GELU_TANH,
    TOWER_GELU_ERF,
    TOWER_SWIGLU,
};

// Tensor names inside the tower, which differ by family. None ends in ".weight".
struct tower_names {
    const char *mlp_gate;                              // NULL unless TOWER_SWIGLU
    const char *mlp_up, *mlp_down;                     // under "blocks.N.mlp."
    const char *merger_norm, *merger_up, *merger_down; // under "merger." and "deepstack_merger_list.N."
};

struct tower_config {
    int hidden, mlp_hidden, layers,
        heads;                        // hidden / heads is a multiple of 4; the output is decoder.hidden wide
    int patch, temporal_patch, merge; // pixels a side, frames, patches a side
    bool patch_bias;
    bool rms_norm; // in place of LayerNorm, in blocks and mergers
    enum tower_activation activation;
    float rope_theta;
    int position_side;                    // the learned position table is side x side; 0 for none
    int window_tokens;                    // merged tokens on a window's side; 0 for no windows
    bool is_windowed[CONFIG_MAX_LAYERS];  // the block attends within windows, not whole frames
    int taps, tap_layer[CONFIG_MAX_TAPS]; // DeepStack: feature k leaves the tower after block tap_layer[k]
    float mean[3], std[3];                // of pixels scaled to 0..1
    struct tower_names names;
};

enum video_time {
    VIDEO_TIME_INDEX,   // the time position counts frame pairs
    VIDEO_TIME_SECONDS, // it is seconds * tokens_per_second
    VIDEO_TIME_TEXT,    // each pair is placed like an image, after a timestamp in text
};

enum box_convention {
    BOXES_PER_MILLE,      // 0 to 1000 across the picture
    BOXES_RESIZED_PIXELS, // pixels of the resized picture
};

// Areas, or 0 for none; see pixel_defaults.h.
struct pixel_defaults {
    int64_t min, max;
};

// How media become prompt rows.
struct processor_config {
    int32_t image_token, video_token, vision_start_token, vision_end_token;
    int64_t image_min_pixels, image_max_pixels;
    struct pixel_defaults default_pixels;
    int64_t video_min_pixels, video_max_pixels;
    bool video_limit_spans_frames; // the video limits count frames * height * width, not one frame
    double video_fps;
    int video_min_frames, video_max_frames;
    enum video_time video_time;
    double tokens_per_second;
    enum box_convention boxes;
};

// generation_config.json. A checkpoint that is silent gets plain sampling at temperature 1.
struct generation_config {
    float temperature, top_p, min_p, repetition_penalty; // temperature is 0 when do_sample is false
    int top_k;                                           // 0 for no limit
    int eos_count;
    int32_t eos[CONFIG_MAX_EOS];
};

struct model_config {
    const char *family; // model_type; static storage
    struct decoder_config decoder;
    struct head_config head;
    bool has_tower; // `tower` and `processor` are zero without one
    struct tower_config tower;
    struct processor_config processor;
    struct generation_config generation;
};

// Reads and cross-checks a checkpoint folder's configs. Every size is then positive and below 2^24.
bool config_load(const char *folder, struct model_config *config, struct error *err);
// A classifier's, as a JSON array that the caller owns.
json_t *config_label_names(const char *folder, const struct head_config *head, struct error *err);
// Fails for a model that cannot sample, score or train on tokens.
bool config_check_generates(const struct model_config *config, struct error *err);
