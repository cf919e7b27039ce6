// tokenizer_config.json, which both the tokenizer and the chat template draw on.
#pragma once

#include "base/json.h"

// Reads the object in `folder`/`name`; a file that is absent reads as empty. The caller owns it.
json_t *read_optional_object(const char *folder, const char *name, struct error *err);

// Reads the config, with what older saves keep in special_tokens_map.json. The caller owns it.
json_t *tokenizer_config_read(const char *folder, struct error *err);

// A token's text, from a string or from an object with "content"; otherwise NULL.
json_t *tokenizer_config_content(json_t *token);

// A new object that maps bos_token, eos_token, image_token and the like to their entries, or NULL when
// out of memory.
json_t *tokenizer_config_named_tokens(json_t *config);
