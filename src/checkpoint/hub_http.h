// HTTP requests to the hub. Redirects are followed here, so that the token goes to the hub alone.
#pragma once

#include <stddef.h>

#include "base/reporter.h"
#include "checkpoint/hub_env.h"

struct hub_client;

struct hub_reply {
    long status;
    char etag[80];       // the file's checksum, without quotes
    int64_t size;        // the file's; -1 when unknown
    int64_t range_start; // where this body begins in the file
    bool is_transient;   // the request failed in a way that is worth another try
};

struct hub_request {
    const char *path; // after the endpoint, escaped
    int64_t from;     // the first byte wanted
    int time_limit_s; // for each round trip; 0 lets it run for as long as bytes arrive
    // Takes the body of a successful reply. NULL makes this a HEAD request.
    bool (*receive)(void *user, const struct hub_reply *reply, const char *data, size_t size,
                    struct error *err);
    // Called at least once a second; returning false cancels. NULL reports a wait for the hub.
    bool (*tick)(void *user);
    void *user;
};

// Borrows `env` and `reporter`. One thread at a time may use a client.
struct hub_client *hub_client_create(const struct hub_env *env, const struct reporter *reporter,
                                     struct error *err);
void hub_client_destroy(struct hub_client *client);

// One try. A refusal, or a hub out of reach, is ERROR_NETWORK with the reason and what to do.
bool hub_request_send(struct hub_client *client, const struct hub_request *request, struct hub_reply *reply,
                      struct error *err);
// Call after a failed try, with the count of failures so far. Pauses and returns true if another is due.
bool hub_request_should_retry(struct hub_client *client, const struct hub_request *request,
                              const struct hub_reply *reply, int failures, struct error *err);

// Percent-encodes one segment of a path.
bool hub_escape(const char *text, char escaped[PATH_MAX], struct error *err);
