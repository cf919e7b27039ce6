#include "checkpoint/family.h"

#include <stddef.h>

enum {
    QWEN_END_OF_TEXT = 151643,
    QWEN_END_OF_TURN = 151645,
};

static const struct family_decoder qwen2_vl_decoder = {
    .vocab_size = 152064,
    .hidden = 8192,
    .mlp_hidden = 29568,
    .layers = 80,
    .heads = 64,
    .kv_heads = 8,
    .max_positions = 32768,
    .norm_eps = 1e-5F,
    .rope_theta = 1e6,
    .max_window_layers = 80,
    .fixed_qkv_bias = true,
};

static const struct family_decoder qwen3_vl_decoder = {
    .vocab_size = 151936,
    .hidden = 4096,
    .mlp_hidden = 22016,
    .layers = 32,
    .heads = 32,
    .kv_heads = 32,
    .head_dim = 128,
    .max_positions = 128000,
    .norm_eps = 1e-6F,
    .rope_theta = 5e5,
    .qk_norm = true,
};

static const struct family_decoder qwen3_vl_moe_decoder = {
    .vocab_size = 151936,
    .hidden = 2048,
    .mlp_hidden = 5632,
    .layers = 24,
    .heads = 16,
    .kv_heads = 16,
    .max_positions = 128000,
    .norm_eps = 1e-6F,
    .rope_theta = 5e5,
    .experts = 60,
    .experts_per_token = 4,
    .expert_hidden = 1408,
    .qk_norm = true,
};

static const struct family_decoder qwen2_decoder = {
    .vocab_size = 151936,
    .hidden = 4096,
    .mlp_hidden = 22016,
    .layers = 32,
    .heads = 32,
    .kv_heads = 32,
    .max_positions = 32768,
    .norm_eps = 1e-6F,
    .rope_theta = 1e4,
    .max_window_layers = 28,
    .fixed_qkv_bias = true,
};

static const struct family_decoder qwen3_decoder = {
    .vocab_size = 151936,
    .hidden = 4096,
    .mlp_hidden = 22016,
    .layers = 32,
    .heads = 32,
    .kv_heads = 32,
    .head_dim = 128,
    .max_positions = 32768,
    .norm_eps = 1e-6F,
    .rope_theta = 1e4,
    .max_window_layers = 28,
    .qk_norm = true,
};

static const struct family_decoder qwen3_moe_decoder = {
    .vocab_size = 151936,
    .hidden = 2048,
    .mlp_hidden = 6144,
    .layers = 24,
    .heads = 32,
    .kv_heads = 4,
    .max_positions = 32768,
    .norm_eps = 1e-6F,
    .rope_theta = 1e4,
    .experts = 128,
    .experts_per_token = 8,
    .expert_hidden = 768,
    .qk_norm = true,
    .reads_norm_topk_prob = true,
};

static const struct family_decoder llama_decoder = {
    .vocab_size = 32000,
    .hidden = 4096,
    .mlp_hidden = 11008,
    .layers = 32,
    .heads = 32,
    .max_positions = 2048,
    .norm_eps = 1e-6F,
    .rope_theta = 1e4,
    .optional_mlp_bias = true,
};

static const struct family_vision qwen2_vision = {
    .tower = {.hidden = 1280,
              .layers = 32,
              .heads = 16,
              .patch = 14,
              .activation = TOWER_QUICK_GELU,
              .names = {NULL, "fc1", "fc2", "ln_q", "mlp.0", "mlp.2"}},
    .hidden_key = "embed_dim",
    .output_key = "hidden_size",
    .output = 3584,
    .mlp_ratio = 4,
    .rope_layout = ROPE_SECTIONED,
    .mrope_section = {16, 24, 24},
    .either_level_ties = true,
    .video_processor_prefix = "Qwen2",
    .processor = {.video_min_pixels = 100352,
                  .video_max_pixels = 602112,
                  .video_time = VIDEO_TIME_INDEX,
                  .boxes = BOXES_PER_MILLE},
};

static const struct family_vision qwen2_5_vision = {
    .tower = {.hidden = 3584,
              .mlp_hidden = 3420,
              .layers = 32,
              .heads = 16,
              .patch = 14,
              .rms_norm = true,
              .activation = TOWER_SWIGLU,
              .names = {"gate_proj", "up_proj", "down_proj", "ln_q", "mlp.0", "mlp.2"}},
    .hidden_key = "hidden_size",
    .output_key = "out_hidden_size",
    .output = 3584,
    .window_pixels = 112,
    .full_attention_blocks = {7, 15, 23, 31},
    .rope_layout = ROPE_SECTIONED,
    .mrope_section = {16, 24, 24},
    .either_level_ties = true,
    .video_processor_prefix = "Qwen2",
    .processor = {.video_min_pixels = 100352,
                  .video_max_pixels = 602112,
                  .video_time = VIDEO_TIME_SECONDS,
                  .tokens_per_second = 4,
                  .boxes = BOXES_RESIZED_PIXELS},
};

static const struct family_vision qwen3_vision = {
    .tower = {.hidden = 1152,
              .mlp_hidden = 4304,
              .layers = 27,
              .heads = 16,
              .patch = 16,
              .patch_bias = true,
              .activation = TOWER_GELU_TANH,
              .position_side = 48,
              .taps = 3,
              .tap_layer = {8, 16, 24},
              .names = {NULL, "linear_fc1", "linear_fc2", "norm", "linear_fc1", "linear_fc2"}},
    .hidden_key = "hidden_size",
    .output_key = "out_hidden_size",
    .output = 3584,
    .rope_layout = ROPE_INTERLEAVED,
    .mrope_section = {24, 20, 20},
    .video_processor_prefix = "Qwen3",
    .video_centres_on_half = true,
    .processor = {.video_min_pixels = 131072,
                  .video_max_pixels = 786432,
                  .video_limit_spans_frames = true,
                  .video_time = VIDEO_TIME_TEXT,
                  .boxes = BOXES_PER_MILLE},
};

const struct family families[] = {
    {"qwen2_vl", &qwen2_vl_decoder, &qwen2_vision, 2, {QWEN_END_OF_TURN, QWEN_END_OF_TEXT}},
    {"qwen2_5_vl", &qwen2_vl_decoder, &qwen2_5_vision, 2, {QWEN_END_OF_TURN, QWEN_END_OF_TEXT}},
    {"qwen3_vl", &qwen3_vl_decoder, &qwen3_vision, 2, {QWEN_END_OF_TURN, QWEN_END_OF_TEXT}},
    {"qwen3_vl_moe", &qwen3_vl_moe_decoder, &qwen3_vision, 2, {QWEN_END_OF_TURN, QWEN_END_OF_TEXT}},
    {"qwen2", &qwen2_decoder, NULL, 2, {QWEN_END_OF_TURN, QWEN_END_OF_TEXT}},
    {"qwen3", &qwen3_decoder, NULL, 2, {QWEN_END_OF_TURN, QWEN_END_OF_TEXT}},
    {"qwen3_moe", &qwen3_moe_decoder, NULL, 2, {QWEN_END_OF_TURN, QWEN_END_OF_TEXT}},
    {"llama", &llama_decoder, NULL, 1, {2}},
};
const int family_count = COUNT_OF(families);
