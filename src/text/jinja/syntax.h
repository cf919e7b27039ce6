// The tree of a parsed template.
#pragma once

#include "text/jinja/operators.h"

// Beside each kind is what its node holds. Lists and bodies are chains through `next`.
enum node_kind {
    // Expressions
    NODE_LITERAL,     // value
    NODE_NAME,        // name
    NODE_LIST,        // the items in a
    NODE_TUPLE,       // the items in a
    NODE_DICT,        // keys and values in turn in a
    NODE_ATTRIBUTE,   // a.name
    NODE_ITEM,        // a[b]
    NODE_SLICE,       // a[start:stop:step], the three in b
    NODE_CALL,        // a(b)
    NODE_FILTER,      // a|name(b)
    NODE_TEST,        // a is name(b)
    NODE_KEYWORD,     // name=a, in a list of arguments or parameters
    NODE_NOT,         // not a
    NODE_SIGN,        // op a
    NODE_AND,         // a and b
    NODE_OR,          // a or b
    NODE_BINARY,      // a op b
    NODE_COMPARE,     // a, then the NODE_OPERANDs in b
    NODE_OPERAND,     // op a
    NODE_CONDITIONAL, // b if a else c, where c may be NULL
    NODE_CAPTURE,     // what the body in a writes

    // Statements
    NODE_OUTPUT, // {{ a }}
    NODE_IF,     // the NODE_BRANCHes in a
    NODE_BRANCH, // the body in b, if a is true or NULL
    NODE_FOR,    // for a in b if c, with the body in d and the else in e
    NODE_SET,    // set a = b
    NODE_MACRO,  // name(a), with the body in b
    NODE_BREAK,
    NODE_CONTINUE,
};

struct node {
    enum node_kind kind;
    enum operator_kind op;
    int line;
    struct text name;
    struct value value;
    struct node *a, *b, *c, *d, *e;
    struct node *next;
};

// The body of the template, which may be empty. It lives in the run's arena.
const struct node *parse_template(struct run *run, const char *source, size_t size);
