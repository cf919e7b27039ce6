#include "server/guard.h"

#include <arpa/inet.h>
#include <microhttpd.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum {
    HOST_BYTES = 256
};

static bool is_listed(const json_t *list, const char *text) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *item = json_string_value(json_array_get(list, i));
        if (strcmp(item, "*") == 0 || strcasecmp(item, text) == 0)
            return true;
    }
    return false;
}

static bool has_key(const struct server_options *options) {
    return json_array_size(options->api_keys) > 0;
}

bool guard_check_options(const struct server_options *options, bool is_loopback, qvl_error *err) {
    if (!options->admin || has_key(options))
        return true;
    if (!is_loopback)
        return server_fail(err, QVL_ERROR_INVALID, "--admin needs --api-key unless --host is loopback");
    if (is_listed(options->allowed_origins, "*") || is_listed(options->allowed_hosts, "*"))
        return server_fail(err, QVL_ERROR_INVALID, "--admin needs --api-key when any web page is allowed");
    return true;
}

bool guard_lists_origin(const struct server_options *options, const char *origin) {
    return origin && is_listed(options->allowed_origins, origin);
}

// No public DNS has these. Containers reach their machine as host.docker.internal and the like.
static bool is_reserved_name(const char *name) {
    const char *dot = strrchr(name, '.');
    return strcasecmp(dot ? dot + 1 : name, "localhost") == 0 || (dot && strcasecmp(dot, ".internal") == 0);
}

// Whether a stranger's DNS could not have led here under this Host header.
static bool is_own_host(const struct server_options *options, const char *host) {
    char name[HOST_BYTES], machine[HOST_BYTES] = "";
    bool bracketed = *host == '[';
    snprintf(name, sizeof name, "%.*s", (int)strcspn(host + bracketed, bracketed ? "]" : ":"),
             host + bracketed);
    struct in6_addr address;
    return inet_pton(bracketed ? AF_INET6 : AF_INET, name, &address) == 1 || is_reserved_name(name) ||
           strcasecmp(name, options->host) == 0 || is_listed(options->allowed_hosts, name) ||
           (gethostname(machine, sizeof machine - 1) == 0 && strcasecmp(name, machine) == 0);
}

// A proxy in front may add TLS, so the scheme does not count. Many rewrite Host too, and then only the
// browser knows: no page can set Sec-Fetch-Site.
static bool is_same_origin(const char *origin, const char *host, const char *fetch_site) {
    if (fetch_site && strcmp(fetch_site, "same-origin") == 0)
        return true;
    const char *separator = strstr(origin, "://");
    return host && separator && strcasecmp(separator + 3, host) == 0;
}

bool guard_check_site(const struct server_options *options, bool is_loopback, const char *host,
                      const char *origin, const char *fetch_site, struct problem *problem) {
    if (guard_lists_origin(options, origin))
        return true;
    if (origin && !is_same_origin(origin, host, fetch_site))
        return refuse(problem, MHD_HTTP_FORBIDDEN, "origin_not_allowed",
                      "a web page from another origin may call only if --allowed-origins names it");
    // A rebound page has no key. On a network, programs come under names that we cannot know, but only
    // a browser can be misled, and it sends Origin with every POST.
    bool may_be_rebound = host && !has_key(options) && (is_loopback || origin);
    return !may_be_rebound || is_own_host(options, host) ||
           refuse(
               problem, MHD_HTTP_FORBIDDEN, "host_not_allowed",
               "the Host header is not a name of this server; add it to --allowed-hosts, or set --api-key");
}

// The time depends on the length of `given` alone. `key` is not empty.
static bool equals_secret(const char *given, const char *key, size_t key_length) {
    size_t length = strlen(given);
    volatile size_t difference = length ^ key_length;
    for (size_t i = 0; i < length; i++)
        difference |= (unsigned char)(given[i] ^ key[i % key_length]);
    return difference == 0;
}

bool guard_check_key(const struct server_options *options, const char *authorization,
                     struct problem *problem) {
    static const char SCHEME[] = "Bearer ";
    bool is_bearer = authorization && strncasecmp(authorization, SCHEME, strlen(SCHEME)) == 0;
    bool admitted = !has_key(options);
    for (size_t i = 0; is_bearer && i < json_array_size(options->api_keys); i++) {
        const json_t *key = json_array_get(options->api_keys, i);
        admitted |=
            equals_secret(authorization + strlen(SCHEME), json_string_value(key), json_string_length(key));
    }
    return admitted || refuse(problem, MHD_HTTP_UNAUTHORIZED, "invalid_api_key", "%s",
                              is_bearer ? "the API key is wrong"
                                        : "this server needs an API key, as Authorization: Bearer KEY");
}

bool guard_check_content_type(const char *type, struct problem *problem) {
    static const char JSON[] = "application/json";
    return (type && strcspn(type, "; ") == strlen(JSON) && strncasecmp(type, JSON, strlen(JSON)) == 0) ||
           refuse(problem, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE, "not_json",
                  "send the body with Content-Type: application/json");
}
