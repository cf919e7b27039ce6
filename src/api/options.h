// Engine options. One table declares them, for qvl_options_set and for any front end's flags and help.
#pragma once

#include "base/json.h"
#include "base/reporter.h"
#include "qvl.h"

struct qvl_options {
    json_t *values; // those that were set, checked, under their qvl_option_info names
    struct reporter callbacks;
};

// An option that was not set is 0, false or NULL.
int64_t options_integer(const qvl_options *options, const char *name);
double options_number(const qvl_options *options, const char *name);
const char *options_string(const qvl_options *options, const char *name);
const json_t *options_list(const qvl_options *options, const char *name);
bool options_switch(const qvl_options *options, const char *name);
bool options_equal(const qvl_options *options, const char *name, const char *value);

const char *options_model(const qvl_options *options);
// The base model has at least one name. NULL past the last.
const char *options_served_name(const qvl_options *options, size_t index);
// A new object of the options that were set and bear on replies, or NULL when out of memory.
json_t *options_affecting_replies(const qvl_options *options);
