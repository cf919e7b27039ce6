#include <string.h>

#include "text/grammar/schema_parts.h"

#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define LEAP_DAY "(\\d\\d" FOURTH "|" FOURTH "00)-02-29"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|" LEAP_DAY ")"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[-+]" CLOCK ")"
#define COUNT "\\d{1,6}"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define WORD "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
#define GROUPS(more) "(" GROUP "(:" GROUP "){0," #more "})?"
// Eight groups, or at most seven with "::" among them.
#define SPLIT(before, after) "|" GROUPS(before) "::" GROUPS(after)
#define IPV6_SPLIT SPLIT(0, 5) SPLIT(1, 4) SPLIT(2, 3) SPLIT(3, 2) SPLIT(4, 1) SPLIT(5, 0)
#define IPV6 "(" GROUP ":){7}" GROUP "|::" GROUPS(6) "|" GROUPS(6) "::" IPV6_SPLIT

#define URI_CHARACTER(others) "([a-zA-Z0-9._~!$&'()*+,;=" others "-]|%" HEX HEX ")"
#define AUTHORITY                                                                                            \
    "//(" URI_CHARACTER(":") "*@)?" URI_CHARACTER("") "*(:\\d{1,5})?(/" URI_CHARACTER(":@/") "*)?"
#define PATH(start) "/?(" URI_CHARACTER(start) "+(/" URI_CHARACTER(":@/") "*)?)?"
#define QUERY "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define URI "[a-zA-Z][a-zA-Z0-9+.-]*:(" AUTHORITY "|" PATH(":@") ")" QUERY

#define WHOLE(pattern) "^(" pattern ")$"

static const struct format FORMATS[] = {
    {"date", WHOLE(DATE), GRAMMAR_UNBOUNDED},
    {"time", WHOLE(TIME), GRAMMAR_UNBOUNDED},
    {"date-time", WHOLE(DATE "T" TIME), GRAMMAR_UNBOUNDED},
    {"duration", WHOLE("P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)"), GRAMMAR_UNBOUNDED},
    {"email", WHOLE(WORD "(\\." WORD ")*@" LABEL "(\\." LABEL ")+"), GRAMMAR_UNBOUNDED},
    {"hostname", WHOLE(LABEL "(\\." LABEL ")*"), 253},
    {"ipv4", WHOLE(OCTET "(\\." OCTET "){3}"), GRAMMAR_UNBOUNDED},
    {"ipv6", WHOLE(IPV6), GRAMMAR_UNBOUNDED},
    {"uri", WHOLE(URI), GRAMMAR_UNBOUNDED},
    {"uri-reference", WHOLE(URI "|(" AUTHORITY "|" PATH("@") ")" QUERY), GRAMMAR_UNBOUNDED},
    {"uuid", WHOLE(UUID(HEX, HEX)), GRAMMAR_UNBOUNDED},
    {"uuid4", WHOLE(UUID("4", "[89abAB]")), GRAMMAR_UNBOUNDED},
    {"binary", NULL, GRAMMAR_UNBOUNDED},
    {"password", NULL, GRAMMAR_UNBOUNDED},
    {"path", NULL, GRAMMAR_UNBOUNDED},
};

const struct format *format_find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (!strcmp(name, FORMATS[i].name))
            return &FORMATS[i];
    return NULL;
}
