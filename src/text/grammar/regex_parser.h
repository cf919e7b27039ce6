// What regex.c, which reads a pattern's structure, shares with regex_class.c, which reads its characters.
#pragma once

#include "text/grammar/regex.h"
#include "text/grammar/spelling.h"

struct regex_parser {
    struct terms *terms;
    const char *text;
    size_t size, at;
    enum regex_dialect dialect;
    enum spelling spelling;
    bool ignore_case, dot_all, ascii; // the flags i, s and a
    bool at_start;                    // whether the match begins where the text does
    bool after_text;                  // whether something before this point may take a character
    bool negated;                     // inside an odd number of (?!
    int depth, start_anchors;
};

// Steps over `text` if it comes next.
bool regex_take(struct regex_parser *parser, const char *text);
// Both return NO_TEXT.
term_id regex_malformed(struct regex_parser *parser, const char *problem);
term_id regex_refuse(struct regex_parser *parser, const char *feature);
// Reads what stands for one character: a literal, an escape, a dot or a class in brackets.
term_id regex_read_character(struct regex_parser *parser);
