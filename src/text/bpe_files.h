// Reads the two big tables of a tokenizer. Building them as Jansson trees would take half a second for
// Qwen's, so they are scanned in place. All text must be valid UTF-8, with a NUL at or after its end.
#pragma once

#include <jansson.h>

#include "text/bpe.h"

// Parses a tokenizer.json but for model.vocab and model.merges, which are null in the result, and
// says where those lie. The caller owns the reference.
json_t *bpe_outline_json(struct span file, struct span *vocab, struct span *merges, struct error *err);

// Each of these also builds its index.
bool bpe_read_vocab_json(struct bpe *bpe, struct span text, struct error *err);
// A list of "a b" or of ["a", "b"].
bool bpe_read_merges_json(struct bpe *bpe, struct span text, struct error *err);
// A line "a b" for each merge, after an optional "#version" line.
bool bpe_read_merges_lines(struct bpe *bpe, struct span text, struct error *err);
