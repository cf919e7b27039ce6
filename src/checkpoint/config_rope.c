// Builds the decoder's RoPE table. A frequency's error is multiplied by the position, so each step
// here rounds to float32 where transformers' tensor arithmetic does.
#include <math.h>
#include <string.h>

#include "checkpoint/config_parts.h"

static constexpr double MIN_FACTOR = 1e-3;
static constexpr double MAX_FACTOR = 1e6;

static double read_factor(const struct settings *rope, const char *key) {
    if (!settings_has(rope, key))
        settings_reject(rope, ERROR_INVALID, key, "this kind of RoPE scaling needs it");
    return settings_number(rope, key, 1, MIN_FACTOR, MAX_FACTOR);
}

// The context that the model was first trained on.
static int original_context(const struct settings *text, const struct settings *rope,
                            const struct decoder_config *decoder) {
    const char *key = "original_max_position_embeddings";
    return settings_size(text, key, settings_size(rope, key, decoder->max_positions));
}

// What pair j divides a position by.
static float period_of(float base, int j, const struct decoder_config *decoder) {
    double exponent = (float)(2 * j) / (float)decoder->head_dim;
    return (float)pow(base, exponent);
}

static void scale_linearly(const struct settings *rope, struct decoder_config *decoder) {
    float factor = (float)read_factor(rope, "factor");
    for (int j = 0; j < decoder->head_dim / 2; j++)
        decoder->rope_frequency[j] /= factor;
}

// Slows the long waves by `factor`, keeps the short ones, and blends those in between.
static void scale_as_llama3(const struct settings *text, const struct settings *rope,
                            struct decoder_config *decoder) {
    float factor = (float)read_factor(rope, "factor");
    double low = read_factor(rope, "low_freq_factor"), high = read_factor(rope, "high_freq_factor");
    int context = original_context(text, rope, decoder);
    if (high <= low) {
        settings_reject(rope, ERROR_INVALID, "high_freq_factor", "it must exceed low_freq_factor");
        return;
    }
    for (int j = 0; j < decoder->head_dim / 2; j++) {
        float frequency = decoder->rope_frequency[j];
        float wavelength = 1 / frequency * (float)(2 * M_PI);
        float blend = (1 / wavelength * (float)context - (float)low) / (float)(high - low);
        if (wavelength > (float)(context / low))
            decoder->rope_frequency[j] = frequency / factor;
        else if (wavelength >= (float)(context / high))
            decoder->rope_frequency[j] = (1 - blend) * frequency / factor + blend * frequency;
    }
}

static double yarn_gain(const struct settings *rope, double factor) {
    double own = settings_number(rope, "mscale", 0, 0, MAX_FACTOR),
           all = settings_number(rope, "mscale_all_dim", 0, 0, MAX_FACTOR), step = 0.1 * log(MAX(factor, 1));
    double gain = own > 0 && all > 0 ? (step * own + 1) / (step * all + 1) : step + 1;
    return settings_number(rope, "attention_factor", gain, MIN_FACTOR, MAX_FACTOR);
}

// The pair, in fractions, that turns as often within the context as `key` says.
static double yarn_pair(const struct settings *rope, const char *key, double usual, int context, double base,
                        int head_dim) {
    double turns = settings_number(rope, key, 0, 0, MAX_FACTOR);
    return head_dim * log(context / ((turns > 0 ? turns : usual) * 2 * M_PI)) / (2 * log(base));
}

// YaRN slows the pairs that turn seldom, keeps those that turn often, and sharpens attention to match. Model
// cards add it without raising max_position_embeddings, so the context grows here.
static void scale_as_yarn(const struct settings *text, const struct settings *rope, float base,
                          struct decoder_config *decoder) {
    int context = original_context(text, rope, decoder);
    double factor = settings_is_null(rope, "factor") ? (double)decoder->max_positions / context
                                                     : read_factor(rope, "factor");
    double low = yarn_pair(rope, "beta_fast", 32, context, base, decoder->head_dim),
           high = yarn_pair(rope, "beta_slow", 1, context, base, decoder->head_dim);
    bool is_whole = settings_flag(rope, "truncate", true);
    low = fmax(is_whole ? floor(low) : low, 0);
    high = fmin(is_whole ? ceil(high) : high, decoder->head_dim - 1);
    high += low == high ? 0.001 : 0;
    for (int j = 0; j < decoder->head_dim / 2; j++) {
        float kept = 1 - fminf(fmaxf(((float)j - (float)low) / (float)(high - low), 0), 1);
        float slowed = 1 / ((float)factor * period_of(base, j, decoder));
        decoder->rope_frequency[j] = slowed * (1 - kept) + decoder->rope_frequency[j] * kept;
    }
    decoder->rope_gain = (float)yarn_gain(rope, factor);
    decoder->max_positions = MAX(decoder->max_positions, (int)fmin(context * factor, SETTINGS_MAX_SIZE));
}

static void assign_axes(const struct settings *rope, const struct family_vision *family,
                        struct decoder_config *decoder) {
    bool interleaved = family->rope_layout == ROPE_INTERLEAVED;
    if (settings_flag(rope, "mrope_interleaved", interleaved) != interleaved)
        settings_reject(rope, ERROR_UNSUPPORTED, "mrope_interleaved", "this family's M-RoPE is %s",
                        interleaved ? "interleaved" : "sectioned");
    int pairs = decoder->head_dim / 2, section[3];
    memcpy(section, family->mrope_section, sizeof section);
    int count = settings_list(rope, "mrope_section", section, 3, 3, CONFIG_MAX_HEAD_DIM);
    if (count != 3 || section[0] + section[1] + section[2] != pairs)
        settings_reject(rope, ERROR_INVALID, "mrope_section",
                        "it must be three numbers that add up to %d, half of the head size", pairs);
    for (int j = 0; j < pairs; j++) {
        if (interleaved)
            decoder->rope_axis[j] = j < 3 * section[j % 3] ? j % 3 : 0;
        else
            decoder->rope_axis[j] = (j >= section[0]) + (j >= section[0] + section[1]);
    }
}

static void require_whole_heads(const struct settings *s) {
    if (settings_number(s, "partial_rotary_factor", 1, 0, 1) != 1)
        settings_reject(s, ERROR_UNSUPPORTED, "partial_rotary_factor", "qvl rotates the whole of each head");
}

void config_read_rope(const struct config_sources *sources, struct decoder_config *decoder) {
    const struct settings *text = &sources->text;
    struct settings rope = settings_section(text, "rope_scaling");
    if (json_object_size(rope.object) == 0 && settings_has(text, "rope_parameters"))
        rope = settings_section(text, "rope_parameters");
    else if (settings_has(text, "rope_parameters") && !settings_has(text, "rope_theta") &&
             !settings_has(&rope, "rope_theta"))
        settings_reject(text, ERROR_INVALID, "rope_scaling",
                        "it hides the rope_theta of rope_parameters: move its keys into rope_parameters");
    if (settings_has(&rope, "full_attention"))
        settings_reject(&rope, ERROR_UNSUPPORTED, "full_attention", "qvl has one RoPE for all layers");
    require_whole_heads(text);
    require_whole_heads(&rope);

    double theta =
        settings_number(text, "rope_theta", sources->family->decoder->rope_theta, 1, CONFIG_MAX_ROPE_THETA);
    float base = (float)settings_number(&rope, "rope_theta", theta, 1, CONFIG_MAX_ROPE_THETA);
    for (int j = 0; j < decoder->head_dim / 2; j++)
        decoder->rope_frequency[j] = 1 / period_of(base, j, decoder);
    decoder->rope_gain = 1;

    const char *type_key = settings_spelling(&rope, "rope_type", "type");
    const char *type = settings_string(&rope, type_key, "default");
    if (strcmp(type, "linear") == 0)
        scale_linearly(&rope, decoder);
    else if (strcmp(type, "llama3") == 0)
        scale_as_llama3(text, &rope, decoder);
    else if (strcmp(type, "yarn") == 0)
        scale_as_yarn(text, &rope, base, decoder);
    else if (strcmp(type, "default") != 0 && strcmp(type, "mrope") != 0)
        settings_reject(&rope, ERROR_UNSUPPORTED, type_key,
                        "qvl has only default, linear, llama3 and yarn RoPE");

    if (sources->family->vision)
        assign_axes(&rope, sources->family->vision, decoder);
}
