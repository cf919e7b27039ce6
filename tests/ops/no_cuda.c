// Takes the place of cuda.c in a build without that back end.
#include "ops/harness.h"

bool run_cuda(const struct options *options, struct error *err) {
    (void)options;
    return fail(err, ERROR_NOT_FOUND, "this build has no CUDA back end");
}

int run_peers(int count) {
    return !expect(&(struct subject){"cuda", .precision = "peers"}, false,
                   "%d ranks need a build with the CUDA back end", count);
}

void check_cuda_codes(struct subject *subject) {
    (void)subject;
}
