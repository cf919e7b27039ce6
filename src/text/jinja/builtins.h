// The functions, methods, filters and tests that a template can call.
#pragma once

#include "text/jinja/value.h"

enum {
    BUILTIN_MAX_PARAMETERS = 4
};

struct arguments {
    struct list positional;
    struct list keywords; // names and values in turn
};

struct call {
    struct run *run;
    struct value self;                        // what is filtered or tested, or whose method this is
    struct value arg[BUILTIN_MAX_PARAMETERS]; // by parameter; VALUE_ABSENT where none was given
    const struct arguments *arguments;        // as given
    int variant;
};

struct builtin {
    const char *name;
    struct value (*function)(const struct call *call);
    int variant;                                    // tells apart the builtins that share a function
    const char *parameters[BUILTIN_MAX_PARAMETERS]; // or {"*"} to take any arguments
};

// Each table ends with an entry that has no name.
extern const struct builtin GLOBALS[], DICT_METHODS[], STRING_METHODS[];
extern const struct builtin VALUE_FILTERS[], STRING_FILTERS[], SEQUENCE_FILTERS[], TESTS[];

// What was given for the parameter at `index`, by position or by `name`; NULL if nothing was.
const struct value *find_argument(struct run *run, const struct arguments *arguments, size_t index,
                                  struct text name);
const struct builtin *builtin_find(const struct builtin *table, struct text name);
struct value builtin_call(struct run *run, const struct builtin *builtin, struct value self,
                          const struct arguments *arguments);
// A name that is not known fails only here, so a template loads as long as it does not need that branch.
struct value apply_filter(struct run *run, struct text name, struct value self,
                          const struct arguments *arguments);
struct value apply_test(struct run *run, struct text name, struct value self,
                        const struct arguments *arguments);
