#include "server/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

#include "server/problem.h"

// Of "localhost"'s two addresses, IPv4's is the one that every client tries.
static const struct addrinfo *prefer_ipv4(const struct addrinfo *addresses) {
    for (const struct addrinfo *address = addresses; address; address = address->ai_next)
        if (address->ai_family == AF_INET)
            return address;
    return addresses;
}

static void describe(struct listener *listener) {
    char host[80] = "", port[8] = "";
    getnameinfo((struct sockaddr *)&listener->address, listener->address_size, host, sizeof host, port,
                sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    listener->is_loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    snprintf(listener->url, sizeof listener->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
}

bool listener_resolve(struct listener *listener, const char *host, int port, qvl_error *err) {
    *listener = (struct listener){.fd = -1};
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int code = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (code != 0)
        return server_fail(err, QVL_ERROR_INVALID, "--host %s: %s", host, gai_strerror(code));
    const struct addrinfo *chosen = prefer_ipv4(addresses);
    listener->address_size = chosen->ai_addrlen;
    memcpy(&listener->address, chosen->ai_addr, chosen->ai_addrlen);
    freeaddrinfo(addresses);
    describe(listener);
    return true;
}

bool listener_open(struct listener *listener, qvl_error *err) {
    const int on = 1;
    struct sockaddr *address = (struct sockaddr *)&listener->address;
    int fd = listener->fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    // Connections inherit TCP_NODELAY. Without it a token may wait 40 ms for the last one's ACK.
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        bind(fd, address, listener->address_size) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, address, &listener->address_size) != 0)
        return server_fail(err, QVL_ERROR_IO, "cannot listen on %s: %s%s", listener->url, strerror(errno),
                           errno == EADDRINUSE ? "; choose another with --port" : "");
    describe(listener);
    return true;
}
