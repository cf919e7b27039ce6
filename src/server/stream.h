// A request's chunks as server-sent events. It asks for the next only once the socket has taken the
// last, so a slow reader costs one event of memory.
#pragma once

#include "server/exchange.h"

// NULL without memory.
struct MHD_Response *stream_create(struct exchange *exchange);
