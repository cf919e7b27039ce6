#include "checkpoint/config_parts.h"

// Options of transformers' generate that qvl lacks, each with the number that turns it off.
static const struct {
    const char *key;
    double neutral;
} unsupported[] = {
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"guidance_scale", 1},
    {"typical_p", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"no_repeat_ngram_size", 0},
    {"min_new_tokens", 0},
    {"bad_words_ids", -1},
    {"sequence_bias", -1},
    {"suppress_tokens", -1},
    {"begin_suppress_tokens", -1},
    {"stop_strings", -1},
    {"forced_bos_token_id", -1},
    {"forced_eos_token_id", -1},
};

static void reject_unsupported(const struct settings *s) {
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        const json_t *value = json_member(s->object, unsupported[i].key);
        bool is_off = !value || (json_is_array(value) && json_array_size(value) == 0) ||
                      (json_is_number(value) && json_number_value(value) == unsupported[i].neutral);
        if (!is_off)
            settings_reject(s, ERROR_UNSUPPORTED, unsupported[i].key,
                            "qvl does not decode that way: remove the key to run without it");
    }
}

static bool has_eos(const struct generation_config *generation, int token) {
    for (int i = 0; i < generation->eos_count; i++)
        if (generation->eos[i] == token)
            return true;
    return false;
}

static void add_eos(const struct settings *s, const int *tokens, int count, struct model_config *config) {
    struct generation_config *generation = &config->generation;
    for (int i = 0; i < count; i++) {
        if (has_eos(generation, tokens[i]) || tokens[i] >= config->decoder.vocab_size)
            continue;
        if (generation->eos_count == CONFIG_MAX_EOS)
            settings_reject(s, ERROR_INVALID, "eos_token_id", "qvl takes at most %d end tokens in all",
                            CONFIG_MAX_EOS);
        else
            generation->eos[generation->eos_count++] = tokens[i];
    }
}

static void read_eos(const struct config_sources *sources, struct model_config *config) {
    const struct settings *places[] = {&sources->generation, &sources->model, &sources->text};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        int tokens[CONFIG_MAX_EOS];
        int count = settings_list(places[i], "eos_token_id", tokens, CONFIG_MAX_EOS, 0,
                                  config->decoder.vocab_size - 1);
        add_eos(places[i], tokens, count, config);
    }

    // A checkpoint that ends on other ids has another vocabulary, where the family's ids are ordinary text.
    const struct family *family = sources->family;
    bool has_family_vocabulary = config->generation.eos_count == 0;
    for (int i = 0; i < family->stop_count; i++)
        has_family_vocabulary |= has_eos(&config->generation, family->stops[i]);
    if (has_family_vocabulary)
        add_eos(&sources->generation, family->stops, family->stop_count, config);
}

void config_read_generation(const struct config_sources *sources, struct model_config *config) {
    const struct settings *s = &sources->generation;
    struct generation_config *generation = &config->generation;
    generation->temperature = (float)settings_number(s, "temperature", 1, 0, 1e3);
    if (!settings_flag(s, "do_sample", true))
        generation->temperature = 0;
    generation->top_p = (float)settings_number(s, "top_p", 1, 0, 1);
    generation->min_p = (float)settings_number(s, "min_p", 0, 0, 1);
    generation->repetition_penalty = (float)settings_number(s, "repetition_penalty", 1, 1e-3, 1e3);
    int top_k = (int)settings_integer(s, "top_k", 0, -1, SETTINGS_MAX_SIZE); // vLLM spells "no limit" as -1
    generation->top_k = MAX(top_k, 0);
    if (generation->top_p == 0) { // keeps only the likeliest token, which samplers say another way
        generation->top_p = 1;
        generation->top_k = 1;
    }
    reject_unsupported(s);
    read_eos(sources, config);
}
