// Stands in the back end's place in a build without the toolkit.
#include <stddef.h>
#include <unistd.h>

#include "ops/cuda/cuda.h"

bool cuda_is_present(void) {
    return access("/dev/nvidiactl", F_OK) == 0;
}

bool cuda_find_device(struct cuda_device *device, struct error *err) {
    (void)device;
    return fail(err, cuda_is_present() ? ERROR_UNSUPPORTED : ERROR_NOT_FOUND,
                "this qvl was built without CUDA; install the CUDA toolkit, then run `make clean all`");
}

const struct ops *cuda_find_ops(bool is_float32) {
    (void)is_float32;
    return NULL;
}

struct backend *cuda_create(const struct ops *ops, int threads, struct error *err) {
    (void)ops;
    (void)threads;
    (void)cuda_find_device(NULL, err);
    return NULL;
}

int64_t cuda_scratch_bytes(enum quant quant) {
    (void)quant;
    return 0;
}

bool cuda_choose_device(int own, int count, struct error *err) {
    (void)own;
    (void)count;
    return cuda_find_device(NULL, err);
}

struct peers *cuda_create_peers(struct backend *backend, const struct cuda_team *team, struct error *err) {
    (void)backend;
    (void)team;
    (void)cuda_find_device(NULL, err);
    return NULL;
}

bool cuda_check_peers(struct error *err) {
    (void)err;
    return true;
}
