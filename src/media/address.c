#include "media/address.h"

#include <netinet/in.h>
#include <string.h>
#include <strings.h>

#include "base/util.h"

struct range {
    uint8_t prefix[16];
    int bits;
};

static const struct range RESERVED_IPV4[] = {
    {{0}, 8},             // unspecified, which reaches this machine
    {{10}, 8},            // private
    {{100, 64}, 10},      // carrier-grade NAT
    {{127}, 8},           // loopback
    {{169, 254}, 16},     // link-local
    {{172, 16}, 12},      // private
    {{192, 0, 0}, 24},    // protocol assignments
    {{192, 0, 2}, 24},    // documentation
    {{192, 88, 99}, 24},  // 6to4 relays
    {{192, 168}, 16},     // private
    {{198, 18}, 15},      // benchmarks
    {{198, 51, 100}, 24}, // documentation
    {{203, 0, 113}, 24},  // documentation
    {{224}, 3},           // multicast, reserved and broadcast
};

// Loopback, unique local, link-local and multicast addresses all lie outside this.
static const struct range GLOBAL_IPV6 = {{0x20}, 3};

static const struct range RESERVED_IPV6[] = {
    {{0x20, 0x01}, 23},             // protocol assignments, with Teredo
    {{0x20, 0x01, 0x0d, 0xb8}, 32}, // documentation
    {{0x3f, 0xff}, 20},             // documentation
};

// The IPv4 address follows the prefix.
static const struct range IPV4_IN_IPV6[] = {
    {{[10] = 0xff, 0xff}, 96},      // mapped
    {{0x00, 0x64, 0xff, 0x9b}, 96}, // NAT64
    {{0x20, 0x02}, 16},             // 6to4
};

static const struct range *find_range(const uint8_t *bytes, const struct range *ranges, size_t count) {
    for (const struct range *range = ranges; range < ranges + count; range++) {
        int whole = range->bits / 8, rest = range->bits % 8;
        if (memcmp(bytes, range->prefix, (size_t)whole) == 0 &&
            (rest == 0 || (bytes[whole] ^ range->prefix[whole]) >> (8 - rest) == 0))
            return range;
    }
    return NULL;
}

static bool ipv4_is_public(const uint8_t bytes[4]) {
    return !find_range(bytes, RESERVED_IPV4, COUNT_OF(RESERVED_IPV4));
}

static bool ipv6_is_public(const uint8_t bytes[16]) {
    const struct range *wrapper = find_range(bytes, IPV4_IN_IPV6, COUNT_OF(IPV4_IN_IPV6));
    if (wrapper)
        return ipv4_is_public(bytes + wrapper->bits / 8);
    return find_range(bytes, &GLOBAL_IPV6, 1) && !find_range(bytes, RESERVED_IPV6, COUNT_OF(RESERVED_IPV6));
}

bool address_is_public(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return ipv4_is_public((const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr);
    return address->sa_family == AF_INET6 &&
           ipv6_is_public(((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr);
}

bool host_is_listed(const char *host, const char *hosts) {
    static const char SEPARATORS[] = ", []";
    host += *host == '[';
    size_t wanted = strcspn(host, "]");
    for (size_t length; *(hosts += strspn(hosts, SEPARATORS)); hosts += length) {
        length = strcspn(hosts, SEPARATORS);
        if (length == wanted && strncasecmp(hosts, host, length) == 0)
            return true;
    }
    return false;
}
