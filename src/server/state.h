// What the files of this folder share. Only the loop's thread touches it, but for what is marked.
#pragma once

#include <microhttpd.h>
#include <stdatomic.h>

#include "server/listener.h"
#include "server/server.h"

enum server_phase {
    SERVING,
    DRAINING, // new work is refused
    STOPPING, // and what is left is being told so
};

struct server {
    struct server_options options;
    struct listener listener;
    qvl_engine *engine;
    struct MHD_Daemon *daemon;
    struct workers *workers;
    int epoll_fd, wake_fd;
    atomic_int interrupts; // from any thread
    enum server_phase phase;

    struct exchange *exchanges; // a list
    double next_alarm;          // of those that slept at the last sweep
    int64_t connections;
    int64_t tasks;          // with the workers, waiting or running
    int64_t buffered_bytes; // of bodies
    int64_t media_tokens;   // of the open prompts that hold pixels
};

// Makes the loop go round. Any thread may call it.
void server_wake(struct server *server);
double server_clock_seconds(void);
