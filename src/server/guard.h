// Who may call. These judge headers alone; a header that is absent is NULL.
#pragma once

#include "server/problem.h"
#include "server/server.h"

// Refuses options that would give the admin calls to strangers.
bool guard_check_options(const struct server_options *options, bool is_loopback, qvl_error *err);

// Whether --allowed-origins lets a page from there call.
bool guard_lists_origin(const struct server_options *options, const char *origin);
// Refuses a web page from elsewhere, even one whose name has been pointed at this machine. `fetch_site`
// is Sec-Fetch-Site.
bool guard_check_site(const struct server_options *options, bool is_loopback, const char *host,
                      const char *origin, const char *fetch_site, struct problem *problem);
bool guard_check_key(const struct server_options *options, const char *authorization,
                     struct problem *problem);
// A page can post forms and plain text anywhere, but JSON only with the server's consent.
bool guard_check_content_type(const char *type, struct problem *problem);
