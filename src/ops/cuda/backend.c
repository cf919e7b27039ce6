// Finds the GPU, and fills the operation table.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops/cuda/codes.h"
#include "ops/cuda/entries.h"
#include "ops/cuda/graphs.h"
#include "ops/cuda/library.h"
#include "ops/cuda/training.h"

static int ordinal; // among the visible GPUs

int cuda_ordinal(void) {
    return ordinal;
}

static bool fail_to_find(cudaError_t code, struct error *err) {
    int driver = 0;
    cudaGetLastError();
    cudaDriverGetVersion(&driver);
    if (driver == 0 || code == cudaErrorStubLibrary)
        return fail(err, ERROR_NOT_FOUND, "this machine has no NVIDIA driver");
    if (code == cudaErrorNoDevice)
        return fail(err, ERROR_NOT_FOUND, "the NVIDIA driver shows no GPU; see CUDA_VISIBLE_DEVICES");
    if (code == cudaErrorInsufficientDriver)
        return fail(
            err, ERROR_UNSUPPORTED,
            "the NVIDIA driver runs CUDA %d.%d, and this qvl was built with %d.%d; update the driver, "
            "or build with the older toolkit",
            driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    return fail(err, ERROR_DEVICE, "cannot use the GPU: %s", cudaGetErrorString(code));
}

bool cuda_is_present(void) {
    int count;
    cudaError_t code = cudaGetDeviceCount(&count);
    struct error reason;
    return code == cudaSuccess || (!fail_to_find(code, &reason) && reason.kind != ERROR_NOT_FOUND);
}

bool cuda_choose_device(int own, int count, struct error *err) {
    int visible;
    cudaError_t code = cudaGetDeviceCount(&visible);
    if (code)
        return fail_to_find(code, err);
    if (visible > 1 && visible < count)
        return fail(err, ERROR_INVALID,
                    "each of this machine's %d ranks needs a GPU of its own, and it shows %d; see "
                    "CUDA_VISIBLE_DEVICES",
                    count, visible);
    ordinal = visible > 1 ? own : 0;
    return true;
}

bool cuda_find_device(struct cuda_device *device, struct error *err) {
    int count;
    struct cudaDeviceProp properties;
    cudaError_t code = cudaGetDeviceCount(&count);
    code = code ? code : cudaGetDeviceProperties(&properties, ordinal);
    if (code)
        return fail_to_find(code, err);
    if (properties.major < 8)
        return fail(err, ERROR_UNSUPPORTED, "the %s has compute capability %d.%d, and qvl needs 8.0 (Ampere)",
                    properties.name, properties.major, properties.minor);
    size_t free_bytes, total_bytes;
    code = cudaSetDevice(ordinal);
    code = code ? code : cudaMemGetInfo(&free_bytes, &total_bytes);
    if (code)
        return fail_to_find(code, err);
    *device = (struct cuda_device){.processors = properties.multiProcessorCount,
                                   .is_hopper = properties.major == 9,
                                   .total_bytes = (int64_t)total_bytes,
                                   .free_bytes = (int64_t)free_bytes};
    snprintf(device->name, sizeof device->name, "%s", properties.name);
    memcpy(device->uuid, properties.uuid.bytes, sizeof device->uuid);
    return true;
}

static void *alloc(struct backend *backend, int64_t bytes) {
    return queue_alloc(cuda_of(backend)->queue, bytes);
}

static void release(struct backend *backend, void *memory) {
    queue_free(cuda_of(backend)->queue, memory);
}

static void *alloc_host(struct backend *backend, int64_t bytes) {
    (void)backend;
    void *memory;
    if (cudaHostAlloc(&memory, MAX(bytes, 1), cudaHostAllocMapped) == cudaSuccess)
        return memory;
    cudaGetLastError();
    return NULL;
}

static void release_host(struct backend *backend, void *memory) {
    if (!memory)
        return;
    (void)backend_finish(backend, &(struct error){});
    graphs_free_host(memory);
}

static int64_t submit(struct backend *backend) {
    return queue_submit(cuda_of(backend)->queue);
}

static bool wait_for(struct backend *backend, int64_t ticket, struct error *err) {
    return queue_wait(cuda_of(backend)->queue, ticket, err);
}

static void download(struct backend *backend, void *to, const void *from, int64_t bytes) {
    queue_download(cuda_of(backend)->queue, to, from, bytes);
}

#define SHARED_ENTRIES                                                                                       \
    .is_device = true, .alloc = alloc, .alloc_host = alloc_host, .free = release, .free_host = release_host, \
    .submit = submit, .wait = wait_for, .upload = cuda_upload, .download = download, .copy = cuda_copy,      \
    .load_rows = cuda_load_rows, .load_patches = cuda_load_patches, .embed = cuda_embed, .pack = cuda_pack,  \
    .linear = cuda_linear, .route = cuda_route, .linear_experts = cuda_linear_experts,                       \
    .combine = cuda_combine, .norm = cuda_norm, .move = cuda_move, .pick = cuda_pick,                        \
    .rotations = cuda_rotations, .store = cuda_store, .attend = cuda_attend, .training = &cuda_training_ops

const struct ops *cuda_find_ops(bool is_float32) {
    static const struct ops tables[] = {
        {SHARED_ENTRIES, .narrow_type = DTYPE_BF16, .matrix_bytes = cuda_matrix_bytes_bfloat16,
         .page_bytes = cuda_page_bytes_bfloat16},
        {SHARED_ENTRIES, .narrow_type = DTYPE_F32, .matrix_bytes = cuda_matrix_bytes_float32,
         .page_bytes = cuda_page_bytes_float32},
    };
    return &tables[is_float32];
}

int64_t cuda_scratch_bytes(enum quant quant) {
    return CUDA_SCRATCH_BYTES + QUEUE_STAGING_BYTES + (quant ? EXPANSION_BYTES : 0);
}

static void destroy(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    if (cuda->queue) {
        release(backend, cuda->scratch);
        release(backend, cuda->expansion);
    }
    queue_destroy(cuda->queue);
    library_destroy(cuda->library);
    pool_destroy(cuda->pool);
    free(cuda->spans);
    free(cuda);
}

static bool start(struct cuda *cuda, int threads, struct error *err) {
    if (!cuda_find_device(&cuda->device, err))
        return false;
    cuda_tune(&cuda->backend, (struct cuda_tuning){});
    cuda->pool = pool_create(threads, err);
    if (cuda->pool)
        cuda->queue = queue_create(&cuda->settings, &cuda->counts, err);
    if (!cuda->queue)
        return false;
    cuda->scratch = queue_alloc(cuda->queue, CUDA_SCRATCH_BYTES);
    return cuda->scratch || fail(err, ERROR_MEMORY, "out of memory: the GPU has only %.1f GB free",
                                 (double)cuda->device.free_bytes / 1e9);
}

struct backend *cuda_create(const struct ops *ops, int threads, struct error *err) {
    struct cuda *cuda = calloc(1, sizeof *cuda);
    if (!cuda) {
        (void)fail_memory(err);
        return NULL;
    }
    cuda->backend = (struct backend){ops, destroy};
    if (start(cuda, threads, err))
        return &cuda->backend;
    destroy(&cuda->backend);
    return NULL;
}

void cuda_tune(struct backend *backend, struct cuda_tuning tuning) {
    struct cuda *cuda = cuda_of(backend);
    if (cuda->queue)
        queue_submit(cuda->queue);
    cuda->tuning = tuning;
    cuda->settings.overlaps_kernels = cuda_uses_hopper(cuda) && !tuning.no_overlap;
    cuda->settings.uses_graphs = !tuning.no_graphs;
}

struct cuda_counts cuda_counts(const struct backend *backend) {
    return ((const struct cuda *)backend)->counts;
}

void cuda_profile(struct backend *backend, cuda_report *report, void *user) {
    struct cuda *cuda = cuda_of(backend);
    queue_submit(cuda->queue);
    cuda->settings.report = report;
    cuda->settings.report_user = user;
}
