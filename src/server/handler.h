// libmicrohttpd's callbacks for a request: they admit it, take its body and answer it.
#pragma once

#include <microhttpd.h>

// `user` is the server, and `*context` the exchange.
enum MHD_Result handler_step(void *user, struct MHD_Connection *connection, const char *path,
                             const char *method, const char *version, const char *data, size_t *size,
                             void **context);
void handler_end(void *user, struct MHD_Connection *connection, void **context,
                 enum MHD_RequestTerminationCode code);
