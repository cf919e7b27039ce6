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
#define IPV6                                                                                                 \
    "(" GROUP ":){7}" GROUP                                                                                  \
    "|::" GROUPS(6) "|" GROUPS(0) "::" GROUPS(5) "|" GROUPS(1) "::" GROUPS(4) "|" GROUPS(2) "::" GROUPS(     \
        3) "|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(4) "::" GROUPS(1) "|" GROUPS(5) "::" GROUPS(0) "|" GROUPS(6) "::"

#define URI_CHARACTER(others) "([a-zA-Z0-9._~!$&'()*+,;=" others "-]|%" HEX HEX ")"
#define AUTHORITY                                                                                            \
    "//(" URI_CHARACTER(":") "*@)?" URI_CHARACTER("") "*(:\\d{1,5})?(/" URI_CHARACTER(":@/") "*)?"
#define PATH(start) "/?(" URI_CHARACTER(start) "+(/" URI_CHARACTER(":@/") "*)?)?"
#define QUERY "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define URI "[a-zA-Z][a-zA-Z0-9+.-]*:(" AUTHORITY "|" PATH(":@") ")" QUERY

#define WHOLE(pattern) "^(" pattern ")$"

static const struct {
    const char *name, *pattern;
} FORMATS[] = {
    {"date", WHOLE(DATE)},
    {"time", WHOLE(TIME)},
    {"date-time", WHOLE(DATE "T" TIME)},
    {"duration", WHOLE("P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)")},
    {"email", WHOLE(WORD "(\\." WORD ")*@" LABEL "(\\." LABEL ")+")},
    {"hostname", WHOLE(LABEL "(\\." LABEL ")*")},
    {"ipv4", WHOLE(OCTET "(\\." OCTET "){3}")},
    {"ipv6", WHOLE(IPV6)},
    {"uri", WHOLE(URI)},
    {"uri-reference", WHOLE(URI "|(" AUTHORITY "|" PATH("@") ")" QUERY)},
    {"uuid", WHOLE(UUID(HEX, HEX))},
    {"uuid4", WHOLE(UUID("4", "[89abAB]"))},
    {"binary", ""},
    {"password", ""},
    {"path", ""},
};

const char *format_pattern(const char *name) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (!strcmp(name, FORMATS[i].name))
            return FORMATS[i].pattern;
    return NULL;
}
