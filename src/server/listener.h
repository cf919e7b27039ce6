// The listening socket.
#pragma once

#include <sys/socket.h>

#include "qvl.h"

struct listener {
    struct sockaddr_storage address;
    socklen_t address_size;
    bool is_loopback;
    char url[128]; // once it is open, with the port that was really taken
    int fd;        // -1 until then; the caller closes it even after a failure
};

bool listener_resolve(struct listener *listener, const char *host, int port, qvl_error *err);
bool listener_open(struct listener *listener, qvl_error *err);
