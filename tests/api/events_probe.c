// events_probe MODEL REQUEST prints a request's chunks and its reply, one a line.
#include <stdio.h>

#include "qvl.h"

static bool print_events(qvl_request *request, qvl_error *err) {
    for (;;) {
        const char *json;
        qvl_event event = qvl_request_next(request, -1, &json, err);
        if (event == QVL_EVENT_CHUNK || event == QVL_EVENT_REPLY)
            puts(json);
        if (event == QVL_EVENT_REPLY || event == QVL_EVENT_ERROR)
            return event == QVL_EVENT_REPLY;
    }
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    qvl_error err;
    qvl_options *options = qvl_options_create(&err);
    qvl_engine *engine =
        options && qvl_options_set(options, "model", argv[1], &err) ? qvl_open(options, &err) : NULL;
    qvl_request *request = engine ? qvl_submit(engine, argv[2], &err) : NULL;
    bool ok = request && print_events(request, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    qvl_request_close(request);
    qvl_close(engine);
    qvl_options_destroy(options);
    return ok ? 0 : 1;
}
