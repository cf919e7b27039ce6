// JSON Schema as terms.
#pragma once

#include "text/grammar/terms.h"

// One JSON value that the schema accepts. Messages start with the path of the keyword.
term_id schema_compile(struct terms *terms, const json_t *schema);
