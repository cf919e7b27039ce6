// The inside of a tokenizer, which tokenizer_load.c fills and tokenizer.c reads.
#pragma once

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/pipeline.h"
#include "text/tokenizer.h"

struct tokenizer {
    struct added_tokens added;
    struct pipeline pipeline;
    struct bpe bpe; // holds the bytes of added tokens too
    bool *special;  // by id
    int32_t bos, eos;
};
