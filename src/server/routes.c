#include "server/routes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *check_memory(char *text, qvl_error *err) {
    if (!text)
        server_fail(err, QVL_ERROR_MEMORY, "out of memory");
    return text;
}

char *route_text(const char *text, qvl_error *err) {
    return check_memory(strdup(text), err);
}

char *route_json(json_t *value, qvl_error *err) {
    char *text = json_dumps(value, JSON_COMPACT);
    json_decref(value);
    return check_memory(text, err);
}

// As in vLLM, an engine that sleeps or is paused is healthy: a probe must not have it restarted.
static char *read_health(const struct route_input *input, qvl_error *err) {
    return qvl_check_health(input->engine, err) ? route_text("", err) : NULL;
}

static char *read_version(const struct route_input *input, qvl_error *err) {
    (void)input;
    return route_json(json_pack("{ss}", "version", qvl_version()), err);
}

static char *read_metrics(const struct route_input *input, qvl_error *err) {
    return qvl_metrics(input->engine, err);
}

static char *read_models(const struct route_input *input, qvl_error *err) {
    return qvl_models(input->engine, err);
}

static char *read_model(const struct route_input *input, qvl_error *err) {
    char *text = qvl_models(input->engine, err);
    if (!text)
        return NULL;
    json_t *list = json_loads(text, 0, NULL), *models = json_object_get(list, "data"), *found = NULL;
    qvl_free(text);
    for (size_t i = 0; i < json_array_size(models) && !found; i++)
        if (strcmp(json_string_value(json_object_get(json_array_get(models, i), "id")), input->name) == 0)
            found = json_incref(json_array_get(models, i));
    bool is_absent = list && !found;
    json_decref(list);
    if (!is_absent)
        return route_json(found, err);
    server_fail(err, QVL_ERROR_NOT_FOUND, "there is no such model; /v1/models lists them");
    return NULL;
}

static char *tokenize(const struct route_input *input, qvl_error *err) {
    return qvl_tokenize(input->engine, input->body, err);
}

static char *detokenize(const struct route_input *input, qvl_error *err) {
    return qvl_detokenize(input->engine, input->body, err);
}

static const struct route ROUTES[] = {
    {"POST", "/v1/chat/completions", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .submit = qvl_submit},
    {"POST", "/v1/completions", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .submit = qvl_submit_completion},
    {"POST", "/v1/embeddings", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .submit = qvl_submit_embedding},
    {"POST", "/v1/rerank", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .submit = qvl_submit_rerank},
    {"POST", "/v2/rerank", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .submit = qvl_submit_rerank},
    {"POST", "/rerank", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .submit = qvl_submit_rerank},
    {"POST", "/classify", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .submit = qvl_submit_classify},
    {"GET", "/v1/models", ACCESS_KEY, ROUTE_JSON, .call = read_models},
    {"GET", "/v1/models/", ACCESS_KEY, ROUTE_JSON, .call = read_model},
    {"POST", "/tokenize", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .call = tokenize},
    {"POST", "/detokenize", ACCESS_KEY, ROUTE_JSON, BODY_JSON, .call = detokenize},
    {"GET", "/health", ACCESS_OPEN, ROUTE_TEXT, .call = read_health},
    {"GET", "/version", ACCESS_OPEN, ROUTE_JSON, .call = read_version},
    {"GET", "/metrics", ACCESS_OPEN, "text/plain; version=0.0.4; charset=utf-8", .call = read_metrics,
     .while_draining = true},
    {0},
};

static bool has_path(const struct route *route, const char *path) {
    size_t length = strlen(route->path);
    return strncmp(path, route->path, length) == 0 && (!path[length] || route->path[length - 1] == '/');
}

const struct route *route_find(const char *path, const char *method, char methods[ROUTE_METHODS_BYTES]) {
    static const struct route *const lists[] = {ROUTES, ADMIN_ROUTES};
    const struct route *found = NULL;
    *methods = '\0';
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct route *route = lists[i]; route->path; route++) {
            if (!has_path(route, path))
                continue;
            if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) == 0)
                found = route;
            size_t used = strlen(methods);
            snprintf(methods + used, ROUTE_METHODS_BYTES - used, "%s%s", used ? ", " : "",
                     strcmp(route->method, "GET") == 0 ? "GET, HEAD" : route->method);
        }
    return found;
}

const struct page_file *route_find_file(const char *path) {
    if (*path != '/')
        return NULL;
    for (const struct page_file *file = PAGE_FILES; file->name; file++)
        if (strcmp(path[1] ? path + 1 : "index.html", file->name) == 0)
            return file;
    return NULL;
}
