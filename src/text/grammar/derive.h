// Derivatives: what is left of a term's texts after their first byte or character.
#pragma once

#include "text/grammar/terms.h"

// `alike` receives bytes, `byte` among them, that give the same result.
term_id derive_byte(struct terms *terms, term_id id, int byte, struct byte_set *alike);
// For terms made of whole characters. Those from `character` up to `*alike_end` give the same result.
term_id derive_character(struct terms *terms, term_id id, int32_t character, int32_t *alike_end);
// Whether such a term holds these characters, however it spells them.
bool term_holds(struct terms *terms, term_id id, const char *text, size_t size);
