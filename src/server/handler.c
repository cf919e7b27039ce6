#include "server/handler.h"

#include <stdlib.h>
#include <string.h>

#include "server/guard.h"
#include "server/respond.h"

enum {
    MAX_UPLOAD_SECONDS = 600
};

// ---- Headers

static bool check_size(struct exchange *exchange, int64_t bytes) {
    long long limit = exchange->server->options.max_body_bytes;
    return bytes <= limit ||
           refuse(&exchange->problem, 413, "too_large",
                  "the request is larger than the limit of %lld bytes (--max-body-bytes)", limit);
}

static bool check_room(struct exchange *exchange) {
    const struct server *server = exchange->server;
    long long limit = server->options.max_queued_requests;
    return exchange->route->access == ACCESS_ADMIN ||
           server->tasks + qvl_open_requests(server->engine) < limit ||
           refuse(&exchange->problem, MHD_HTTP_SERVICE_UNAVAILABLE, "overloaded",
                  "the server has its limit of %lld requests (--max-queued-requests); try again", limit);
}

static bool admit_to_route(struct exchange *exchange) {
    const struct server *server = exchange->server;
    const struct route *route = exchange->route;
    struct problem *problem = &exchange->problem;
    if (route->access != ACCESS_OPEN &&
        !guard_check_key(&server->options, exchange_header(exchange, "Authorization"), problem))
        return false;
    if (route->access == ACCESS_ADMIN && !server->options.admin)
        return refuse(problem, MHD_HTTP_NOT_FOUND, "not_found", "this call exists only with --admin");
    if (server->phase != SERVING && !route->while_draining)
        return refuse_for_shutdown(problem);
    return route->read || (guard_check_content_type(exchange_header(exchange, "Content-Type"), problem) &&
                           check_room(exchange));
}

static bool admit(struct exchange *exchange, const char *path, const char *method) {
    const struct server *server = exchange->server;
    struct problem *problem = &exchange->problem;
    if (exchange->is_surplus)
        return refuse(problem, MHD_HTTP_SERVICE_UNAVAILABLE, "overloaded",
                      "the server has its limit of %lld connections (--max-connections); try again",
                      (long long)server->options.max_connections);
    if (!guard_check_site(&server->options, server->listener.is_loopback, exchange_header(exchange, "Host"),
                          exchange_header(exchange, "Origin"), exchange_header(exchange, "Sec-Fetch-Site"),
                          problem))
        return false;
    exchange->route = route_find(path);
    exchange->file = route_find_file(path);
    if (!exchange->route && !exchange->file)
        return refuse(problem, MHD_HTTP_NOT_FOUND, "not_found",
                      "there is nothing at this path; OpenAI's calls are under /v1");
    exchange->is_preflight = strcmp(method, "OPTIONS") == 0;
    if (exchange->is_preflight)
        return true;
    bool reads = exchange->file || exchange->route->read;
    if (reads ? strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0 : strcmp(method, "POST") != 0)
        return refuse(problem, MHD_HTTP_METHOD_NOT_ALLOWED, "wrong_method", "this path takes %s",
                      reads ? "GET" : "POST");
    return exchange->file || admit_to_route(exchange);
}

// To answer before the body closes the connection, and a caller who is still sending may never see why.
// So a refusal waits for the body, unless that is too large or has not been sent.
static enum MHD_Result take_headers(struct exchange *exchange, const char *path, const char *method) {
    bool admitted = admit(exchange, path, method);
    const char *length = exchange_header(exchange, "Content-Length");
    if ((length && !check_size(exchange, strtoll(length, NULL, 10))) ||
        (!admitted && exchange_header(exchange, "Expect")))
        return respond_with_problem(exchange);
    return MHD_YES;
}

// ---- The body

// libmicrohttpd cannot answer in the middle of a body, so one that goes on and on is only cut off.
static enum MHD_Result take_data(struct exchange *exchange, const char *data, size_t size) {
    exchange->received_bytes += (int64_t)size;
    check_size(exchange, exchange->received_bytes);
    exchange_receive(exchange, data, size);
    bool goes_on = exchange->received_bytes <= 2 * exchange->server->options.max_body_bytes &&
                   server_clock_seconds() - exchange->started < MAX_UPLOAD_SECONDS;
    return goes_on ? MHD_YES : MHD_NO;
}

// ---- The answer

static enum MHD_Result begin(struct exchange *exchange, const char *path) {
    const struct route *route = exchange->route;
    if (exchange->is_preflight)
        return respond_to_preflight(exchange);
    if (exchange->file)
        return respond_with_file(exchange);
    if (route->read) {
        exchange->text = route->read(exchange->server->engine, path + strlen(route->path), &exchange->error);
        if (exchange->text)
            return respond_with_text(exchange, exchange->text);
        refuse_with(&exchange->problem, &exchange->error);
    } else if (check_room(exchange)) { // again, since others have come in during the upload
        exchange_start_work(exchange);
        return MHD_YES;
    }
    return respond_with_problem(exchange);
}

static enum MHD_Result await_reply(struct exchange *exchange) {
    const char *unused;
    qvl_event event = exchange_next_event(exchange, &unused);
    if (event == QVL_EVENT_NONE) {
        exchange_sleep(exchange);
        return MHD_YES;
    }
    if (event == QVL_EVENT_REPLY && !exchange_write_reply(exchange))
        return MHD_YES;
    return exchange->text ? respond_with_text(exchange, exchange->text) : respond_with_problem(exchange);
}

static enum MHD_Result answer(struct exchange *exchange, const char *path) {
    if (exchange->has_hung_up)
        return MHD_NO;
    if (exchange->problem.status)
        return respond_with_problem(exchange);
    if (exchange->stage == STAGE_RECEIVING)
        return begin(exchange, path);
    if (exchange->text)
        return respond_with_text(exchange, exchange->text);
    return qvl_request_streams(exchange->request) ? respond_with_stream(exchange) : await_reply(exchange);
}

enum MHD_Result handler_step(void *user, struct MHD_Connection *connection, const char *path,
                             const char *method, const char *version, const char *data, size_t *size,
                             void **context) {
    (void)version;
    if (!*context) {
        *context = exchange_create(user, connection);
        return *context ? take_headers(*context, path, method) : MHD_NO;
    }
    size_t count = *size;
    *size = 0;
    return count > 0 ? take_data(*context, data, count) : answer(*context, path);
}

void handler_end(void *user, struct MHD_Connection *connection, void **context,
                 enum MHD_RequestTerminationCode code) {
    (void)connection, (void)code;
    const struct server *server = user;
    struct exchange *exchange = *context;
    if (!exchange)
        return;
    if (exchange->problem.status == MHD_HTTP_INTERNAL_SERVER_ERROR)
        server->options.say("a request failed: %s", exchange->problem.message);
    exchange_end(exchange);
    *context = NULL;
}
