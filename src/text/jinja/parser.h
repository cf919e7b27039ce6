// What the parsers of statements and of expressions share.
#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

struct parser {
    struct run *run;
    const struct token *token; // the next one
    bool in_loop;
};

// These compare the next token with a name or a symbol.
bool parser_sees(const struct parser *parser, const char *spelling);
bool parser_accept(struct parser *parser, const char *spelling);
void parser_expect(struct parser *parser, const char *spelling);
const struct token *parser_advance(struct parser *parser);
struct text parser_expect_name(struct parser *parser);
struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *a, struct node *b);

typedef struct node *node_parser(struct parser *parser);

struct node *parse_expression(struct parser *parser);
// An expression that stops before an `if`.
struct node *parse_or(struct parser *parser);
// One item, or a tuple if there are commas.
struct node *parse_tuple(struct parser *parser, node_parser *item);
// A bracketed list of expressions and NODE_KEYWORDs.
struct node *parse_arguments(struct parser *parser);
// Any filters, tests and calls that follow `node`.
struct node *parse_filters(struct parser *parser, struct node *node);
