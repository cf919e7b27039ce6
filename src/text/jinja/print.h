// Values as Python's str and json.dumps write them.
#pragma once

#include "text/jinja/value.h"

struct json_style {
    bool ensure_ascii, sort_keys;
    const struct text *indent; // NULL keeps it to one line
    struct text item_separator, key_separator;
};

void write_value(struct writer *writer, struct value value);
struct text value_to_text(struct run *run, struct value value);
struct text value_to_json(struct run *run, struct value value, const struct json_style *style);
struct text join_values(struct run *run, const struct list *items, struct text separator);
// A margin given as a string, or as a number of spaces.
struct text indentation(struct run *run, struct value width);
