// What happens around BPE: normalisation, the patterns that split text into words, and the tokens that
// frame a whole text.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <jansson.h>
#include <pcre2.h>

#include "base/error.h"

enum {
    PIPELINE_MAX_PATTERNS = 8,
    PIPELINE_MAX_AFFIX = 16,
};

struct affix {
    int32_t ids[PIPELINE_MAX_AFFIX];
    int count;
};

// Zero-initialise to start.
struct pipeline {
    bool nfc;
    // Each pattern cuts the pieces that the one before it made, at both ends of every match.
    pcre2_code *patterns[PIPELINE_MAX_PATTERNS];
    int pattern_count;
    struct affix prefix, suffix; // such as a BOS and an EOS
};

// From the normalizer, pre_tokenizer, post_processor and decoder of a tokenizer.json.
bool pipeline_from_json(struct pipeline *pipeline, const json_t *root, struct error *err);
// What transformers builds for the tokenizer_class of a tokenizer_config.json.
bool pipeline_from_class(struct pipeline *pipeline, const json_t *config, struct error *err);
void pipeline_free(struct pipeline *pipeline);
