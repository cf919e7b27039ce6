// OpenAI's HTTP API over one engine (docs/server.md). One thread runs every connection and never
// waits: workers parse requests and decode media, and a connection sleeps while the engine has its
// request. Of the library, this folder uses only qvl.h.
#pragma once

#include <jansson.h>

#include "qvl.h"

// What it points to must outlive the server.
struct server_options {
    const char *host;
    int64_t port; // 0 for any that is free
    bool admin;
    json_t *api_keys, *allowed_origins, *allowed_hosts; // arrays of strings, or NULL
    int64_t max_body_bytes, max_queued_requests, max_connections;
    int64_t idle_timeout_s, shutdown_timeout_s;
    void (*say)(const char *format, ...) __attribute__((format(printf, 1, 2))); // a line for the operator
};

extern const struct server_options SERVER_DEFAULTS;

struct server;

// Takes the port. Callers wait there until server_run. Unsafe options are QVL_ERROR_INVALID.
struct server *server_create(const struct server_options *options, qvl_error *err);
// Serves until it has been interrupted and has drained. Fails if that cut any request short.
bool server_run(struct server *server, qvl_engine *engine, qvl_error *err);
// The first call starts the drain, and the second ends it. A signal handler may call it.
void server_interrupt(struct server *server);
// Returns false, with the server not freed, while a worker is inside the library for a caller who has left.
// That call cannot be stopped, so the engine must stay open: end the process. Accepts NULL.
bool server_destroy(struct server *server);
