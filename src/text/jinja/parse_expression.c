// Recursive descent, with Jinja's precedence. From the loosest: if, or, and, not, comparisons, + -, ~,
// * / // %, **, filters and tests, signs, subscripts and calls.
#include "text/jinja/parser.h"

static struct node *literal(struct parser *parser, struct value value) {
    struct node *node = parser_node(parser, NODE_LITERAL, NULL, NULL);
    node->value = value;
    return node;
}

static bool sees_string(const struct parser *parser) {
    return parser->token->kind == TOKEN_LITERAL && parser->token->value.kind == VALUE_STRING;
}

// Strings that stand side by side are one.
static struct node *parse_strings(struct parser *parser) {
    struct writer writer = {.run = parser->run};
    while (sees_string(parser))
        write_text(&writer, parser_advance(parser)->value.text);
    return literal(parser, value_string(writer_text(&writer)));
}

// Items with commas between them, and perhaps one after, through `close`. An item may be a chain.
static struct node *parse_items(struct parser *parser, node_parser *item, const char *close) {
    struct node *first = NULL, **tail = &first;
    while (!parser_sees(parser, close)) {
        for (*tail = item(parser); *tail;)
            tail = &(*tail)->next;
        if (!parser_accept(parser, ","))
            break;
    }
    parser_expect(parser, close);
    return first;
}

static struct node *parse_entry(struct parser *parser) {
    struct node *key = parse_expression(parser);
    parser_expect(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static struct node *parse_argument(struct parser *parser) {
    if (parser_sees(parser, "*") || parser_sees(parser, "**"))
        run_refuse(parser->run, "unpacking arguments with * is not supported");
    const struct token *token = parser->token;
    if (token->kind != TOKEN_NAME || !text_is(token->next->spelling, "="))
        return parse_expression(parser);
    parser->token = token->next->next;
    struct node *node = parser_node(parser, NODE_KEYWORD, parse_expression(parser), NULL);
    node->name = token->spelling;
    return node;
}

struct node *parse_arguments(struct parser *parser) {
    parser_expect(parser, "(");
    return parse_items(parser, parse_argument, ")");
}

static struct node *parse_primary(struct parser *parser) {
    if (sees_string(parser))
        return parse_strings(parser);
    if (parser->token->kind == TOKEN_LITERAL)
        return literal(parser, parser_advance(parser)->value);
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return literal(parser, value_bool(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return literal(parser, value_bool(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return literal(parser, value_none());
    if (parser_accept(parser, "["))
        return parser_node(parser, NODE_LIST, parse_items(parser, parse_expression, "]"), NULL);
    if (parser_accept(parser, "{"))
        return parser_node(parser, NODE_DICT, parse_items(parser, parse_entry, "}"), NULL);
    if (parser_accept(parser, "(")) {
        struct node *node = parser_sees(parser, ")") ? parser_node(parser, NODE_TUPLE, NULL, NULL)
                                                     : parse_tuple(parser, parse_expression);
        parser_expect(parser, ")");
        return node;
    }
    struct node *node = parser_node(parser, NODE_NAME, NULL, NULL);
    node->name = parser_expect_name(parser);
    return node;
}

static struct node *parse_bound(struct parser *parser) {
    bool omitted = parser_sees(parser, ":") || parser_sees(parser, "]");
    return omitted ? literal(parser, value_none()) : parse_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *object) {
    struct node *node = parser_node(parser, NODE_ITEM, object, parse_bound(parser));
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        struct node *stop = node->b->next = parse_bound(parser);
        stop->next = parser_accept(parser, ":") ? parse_bound(parser) : literal(parser, value_none());
    }
    parser_expect(parser, "]");
    return node;
}

static struct node *parse_postfix(struct parser *parser, struct node *node) {
    for (;;) {
        if (parser_sees(parser, "(")) {
            node = parser_node(parser, NODE_CALL, node, parse_arguments(parser));
        } else if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (!parser_accept(parser, ".")) {
            return node;
        } else if (parser->token->value.kind == VALUE_INT) {
            node = parser_node(parser, NODE_ITEM, node, parse_primary(parser));
        } else {
            node = parser_node(parser, NODE_ATTRIBUTE, node, NULL);
            node->name = parser_expect_name(parser);
        }
    }
}

// A test may take one argument without brackets, as in `x is divisibleby 3`.
static bool sees_bare_argument(const struct parser *parser) {
    if (parser->token->kind == TOKEN_NAME)
        return !parser_sees(parser, "else") && !parser_sees(parser, "or") && !parser_sees(parser, "and");
    return parser->token->kind == TOKEN_LITERAL || parser_sees(parser, "[") || parser_sees(parser, "{");
}

static struct node *parse_application(struct parser *parser, enum node_kind kind, struct node *subject) {
    struct node *node = parser_node(parser, kind, subject, NULL);
    node->name = parser_expect_name(parser);
    if (parser_sees(parser, "("))
        node->b = parse_arguments(parser);
    else if (kind == NODE_TEST && sees_bare_argument(parser))
        node->b = parse_postfix(parser, parse_primary(parser));
    return node;
}

struct node *parse_filters(struct parser *parser, struct node *node) {
    for (;;) {
        if (parser_accept(parser, "|"))
            node = parse_application(parser, NODE_FILTER, node);
        else if (parser_sees(parser, "("))
            node = parser_node(parser, NODE_CALL, node, parse_arguments(parser));
        else if (!parser_accept(parser, "is"))
            return node;
        else if (parser_accept(parser, "not"))
            node = parser_node(parser, NODE_NOT, parse_application(parser, NODE_TEST, node), NULL);
        else
            node = parse_application(parser, NODE_TEST, node);
    }
}

// Takes the next token if it is one of the operators from `first` to `last`.
static bool accept_operator(struct parser *parser, enum operator_kind first, enum operator_kind last,
                            enum operator_kind *op) {
    for (*op = first; *op <= last; ++*op)
        if (parser_accept(parser, operator_spelling(*op)))
            return true;
    return false;
}

static struct node *parse_signed(struct parser *parser) {
    enum operator_kind op;
    if (!accept_operator(parser, OP_ADD, OP_SUBTRACT, &op))
        return parse_postfix(parser, parse_primary(parser));
    run_enter(parser->run);
    struct node *node = parser_node(parser, NODE_SIGN, parse_signed(parser), NULL);
    run_leave(parser->run);
    node->op = op;
    return node;
}

static struct node *parse_arithmetic(struct parser *parser, size_t level) {
    static const enum operator_kind LEVELS[][2] = {
        {OP_ADD, OP_SUBTRACT}, {OP_CONCAT, OP_CONCAT}, {OP_MULTIPLY, OP_MODULO}, {OP_POWER, OP_POWER}};
    if (level == COUNT_OF(LEVELS))
        return parse_filters(parser, parse_signed(parser));
    struct node *node = parse_arithmetic(parser, level + 1);
    for (enum operator_kind op; accept_operator(parser, LEVELS[level][0], LEVELS[level][1], &op);) {
        node = parser_node(parser, NODE_BINARY, node, parse_arithmetic(parser, level + 1));
        node->op = op;
    }
    return node;
}

static bool accept_comparison(struct parser *parser, enum operator_kind *op) {
    if (!parser_accept(parser, "not"))
        return accept_operator(parser, OP_EQUAL, OP_IN, op);
    parser_expect(parser, "in");
    *op = OP_NOT_IN;
    return true;
}

static struct node *parse_comparison(struct parser *parser) {
    struct node *left = parse_arithmetic(parser, 0), *operands = NULL, **tail = &operands;
    for (enum operator_kind op; accept_comparison(parser, &op); tail = &(*tail)->next) {
        *tail = parser_node(parser, NODE_OPERAND, parse_arithmetic(parser, 0), NULL);
        (*tail)->op = op;
    }
    return operands ? parser_node(parser, NODE_COMPARE, left, operands) : left;
}

static struct node *parse_not(struct parser *parser) {
    run_enter(parser->run);
    struct node *node = parser_accept(parser, "not") ? parser_node(parser, NODE_NOT, parse_not(parser), NULL)
                                                     : parse_comparison(parser);
    run_leave(parser->run);
    return node;
}

static struct node *parse_and(struct parser *parser) {
    struct node *node = parse_not(parser);
    while (parser_accept(parser, "and"))
        node = parser_node(parser, NODE_AND, node, parse_not(parser));
    return node;
}

struct node *parse_or(struct parser *parser) {
    struct node *node = parse_and(parser);
    while (parser_accept(parser, "or"))
        node = parser_node(parser, NODE_OR, node, parse_and(parser));
    return node;
}

struct node *parse_expression(struct parser *parser) {
    run_enter(parser->run);
    struct node *node = parse_or(parser);
    while (parser_accept(parser, "if")) {
        node = parser_node(parser, NODE_CONDITIONAL, parse_or(parser), node);
        if (parser_accept(parser, "else"))
            node->c = parse_expression(parser);
    }
    run_leave(parser->run);
    return node;
}

static bool sees_tuple_end(const struct parser *parser) {
    return parser_sees(parser, ")") || parser_sees(parser, "}}") || parser_sees(parser, "%}") ||
           parser_sees(parser, "in");
}

struct node *parse_tuple(struct parser *parser, node_parser *item) {
    struct node *first = item(parser), *last = first;
    if (!parser_sees(parser, ","))
        return first;
    while (parser_accept(parser, ",") && !sees_tuple_end(parser))
        last = last->next = item(parser);
    return parser_node(parser, NODE_TUPLE, first, NULL);
}
