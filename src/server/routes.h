// What each path does.
#pragma once

#include "server/page.h"
#include "server/problem.h"

enum access {
    ACCESS_OPEN,
    ACCESS_KEY, // if the server has one
    ACCESS_ADMIN,
};

// One of `read`, `call` and `submit` is set. The text that they return is for qvl_free.
struct route {
    const char *path; // one that ends in "/" takes a name after it
    enum access access;
    const char *type; // of the answer

    // A GET, on the loop's thread. It gets the name.
    char *(*read)(qvl_engine *engine, const char *name, qvl_error *err);
    // A POST, on a worker. It gets the body.
    char *(*call)(qvl_engine *engine, const char *body, qvl_error *err);
    qvl_request *(*submit)(qvl_engine *engine, const char *body, qvl_error *err);

    bool while_draining; // it still answers then
};

// Both give NULL when there is none.
const struct route *route_find(const char *path);
const struct page_file *route_find_file(const char *path);
