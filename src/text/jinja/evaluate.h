// Runs a parsed template.
#pragma once

#include "text/jinja/syntax.h"

// `variables` is a dict, which the template's top-level assignments change.
struct text evaluate_template(struct run *run, const struct node *body, const struct list *variables);
