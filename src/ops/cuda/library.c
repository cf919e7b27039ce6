#include "ops/cuda/library.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "ops/cuda/transfer.h"

#define QUOTED(text) #text
#define FILE_NAME(version) "libcublasLt.so." QUOTED(version)

// clang-format off
#define EACH_FUNCTION(X) \
    X(Create) X(Destroy) X(GetStatusString) X(Matmul) X(MatmulAlgoGetHeuristic) \
    X(MatmulDescCreate) X(MatmulDescDestroy) X(MatmulDescSetAttribute) \
    X(MatmulPreferenceCreate) X(MatmulPreferenceDestroy) X(MatmulPreferenceSetAttribute) \
    X(MatrixLayoutCreate) X(MatrixLayoutDestroy)
// clang-format on

enum {
    MAX_PLANS = 512,
    CANDIDATES = 3,
    MAX_TRIAL_BYTES = 512 << 20,
};

struct shape {
    int64_t rows, inputs, outputs, in_stride, out_stride, narrow_out, adds;
};

struct plan {
    struct shape shape;
    cublasLtMatrixLayout_t matrix, in, out;
    cublasLtMatmulAlgo_t algorithm;
    bool is_proved;
};

struct library {
#define DECLARE(name) typeof(cublasLt##name) *(name);
    EACH_FUNCTION(DECLARE)
#undef DECLARE
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatmulPreference_t preference;
    bool is_usable;
    int plan_count;
    struct plan plans[MAX_PLANS];
};

// The file stays loaded: unloading it while its kernels are registered is unsafe.
static bool open_library(struct library *library) {
    void *file = dlopen(FILE_NAME(CUBLAS_VER_MAJOR), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!file)
        return false;
    bool ok = true;
#define FIND(name) ok &= (*(void **)&library->name = dlsym(file, "cublasLt" #name)) != NULL;
    EACH_FUNCTION(FIND)
#undef FIND
    dlclose(file);
    // With no workspace and no reduction scheme, few of its kernels can split a sum.
    return ok && !library->Create(&library->handle) &&
           !library->MatmulDescCreate(&library->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) &&
           !library->MatmulDescSetAttribute(library->operation, CUBLASLT_MATMUL_DESC_TRANSA,
                                            &(int32_t){CUBLAS_OP_T}, sizeof(int32_t)) &&
           !library->MatmulPreferenceCreate(&library->preference) &&
           !library->MatmulPreferenceSetAttribute(
               library->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
               &(uint32_t){CUBLASLT_REDUCTION_SCHEME_NONE}, sizeof(uint32_t));
}

void library_destroy(struct library *library) {
    if (!library)
        return;
    for (const struct plan *plan = library->plans; plan < library->plans + library->plan_count; plan++) {
        cublasLtMatrixLayout_t layouts[] = {plan->matrix, plan->in, plan->out};
        for (int i = 0; i < 3 && layouts[i]; i++)
            library->MatrixLayoutDestroy(layouts[i]);
    }
    if (library->preference)
        library->MatmulPreferenceDestroy(library->preference);
    if (library->operation)
        library->MatmulDescDestroy(library->operation);
    if (library->handle)
        library->Destroy(library->handle);
    free(library);
}

struct call_params {
    const struct library *library;
    const struct plan *plan;
    const void *matrix, *in;
    void *out;
};

static const char *run_call(const void *params, void *stream) {
    const struct call_params *p = params;
    const struct library *library = p->library;
    const struct plan *plan = p->plan;
    float one = 1, old_share = (float)plan->shape.adds;
    cublasStatus_t status =
        library->Matmul(library->handle, library->operation, &one, p->matrix, plan->matrix, p->in, plan->in,
                        &old_share, p->out, plan->out, p->out, plan->out, &plan->algorithm, NULL, 0, stream);
    return status ? library->GetStatusString(status) : NULL;
}

static void record_call(struct cuda *cuda, const struct plan *plan, const struct product *product) {
    static const struct call call = {"cuBLASLt", run_call, sizeof(struct call_params), false};
    queue_call(cuda->queue, &call,
               &(struct call_params){cuda->library, plan, product->matrix, product->in, product->out});
}

static void record_noise(struct cuda *cuda, struct noise_params params) {
    queue_launch(cuda->queue, &noise_kernel, (struct grid){.x = ceil_div(params.bytes, COPY_BLOCK_BYTES)},
                 &params);
}

// Runs both on the same random operands, onto the same random output. The second half of each sum cancels
// the first, so all that is left is its rounding, which any other order changes even in a narrow output.
static bool gives_same_bits(struct cuda *cuda, const struct plan *plan, struct product trial) {
    int64_t matrix_bytes = round_up(trial.packed_rows * trial.weight_stride, OPS_ALIGNMENT);
    int64_t in_bytes = round_up(trial.rows * trial.in_stride, OPS_ALIGNMENT);
    int64_t out_bytes = round_up(trial.rows * trial.out_stride, OPS_ALIGNMENT);
    int64_t bytes = matrix_bytes + in_bytes + 2 * out_bytes;
    char *memory = bytes <= MAX_TRIAL_BYTES ? queue_alloc(cuda->queue, bytes + OPS_ALIGNMENT) : NULL;
    if (!memory)
        return false;
    char *out = memory + matrix_bytes + in_bytes, *flag = memory + bytes;
    int32_t differs = 0;
    uint16_t *values = (void *)memory;
    int64_t half = trial.inputs / 2;
    record_noise(cuda, (struct noise_params){values, matrix_bytes, trial.weight_stride / 2, half, 0});
    record_noise(
        cuda, (struct noise_params){values + matrix_bytes / 2, in_bytes, trial.in_stride / 2, half, 0x8000});
    record_noise(cuda, (struct noise_params){(void *)out, out_bytes, 1, 1, 0});
    cuda->backend.ops->copy(&cuda->backend, out + out_bytes, out, out_bytes);
    cuda->backend.ops->upload(&cuda->backend, flag, &differs, sizeof differs);
    trial.matrix = memory;
    trial.in = memory + matrix_bytes;
    trial.out = out;
    linear_launch(cuda, &trial);
    trial.out = out + out_bytes;
    record_call(cuda, plan, &trial);
    queue_launch(cuda->queue, &compare_kernel, (struct grid){.x = ceil_div(out_bytes, COPY_BLOCK_BYTES)},
                 &(struct copy_params){flag, out, out_bytes, .from_stride = out_bytes});
    queue_download(cuda->queue, &differs, flag, sizeof differs);
    queue_free(cuda->queue, memory);
    cuda->counts.library_refusals += differs;
    return !differs;
}

// cuBLASLt counts by columns, so it sees out^T = matrix * in^T.
static void make_plan(struct cuda *cuda, struct plan *plan, const struct product *product) {
    const struct library *library = cuda->library;
    cublasLtMatmulHeuristicResult_t found[CANDIDATES];
    int count = 0;
    if (library->MatrixLayoutCreate(&plan->matrix, CUDA_R_16BF, product->inputs, product->outputs,
                                    product->weight_stride / 2) ||
        library->MatrixLayoutCreate(&plan->in, CUDA_R_16BF, product->inputs, product->rows,
                                    product->in_stride / 2) ||
        library->MatrixLayoutCreate(&plan->out, product->narrow_out ? CUDA_R_16BF : CUDA_R_32F,
                                    product->outputs, product->rows,
                                    product->out_stride / (product->narrow_out ? 2 : 4)) ||
        library->MatmulAlgoGetHeuristic(library->handle, library->operation, plan->matrix, plan->in,
                                        plan->out, plan->out, library->preference, CANDIDATES, found, &count))
        return;
    for (int i = 0; i < count && !plan->is_proved; i++) {
        plan->algorithm = found[i].algo;
        plan->is_proved = gives_same_bits(cuda, plan, *product);
    }
}

// Our kernels have the fused outputs, and stream weights better for a few rows. Each row count needs a
// proof of its own, so only the round ones are worth it: padded decode steps and full prefill chunks.
static bool is_worthwhile(const struct cuda *cuda, const struct product *product) {
    uintptr_t addresses = (uintptr_t)product->in | (uintptr_t)product->out | (uintptr_t)product->matrix;
    return !cuda->tuning.no_library && !cuda->tuning.product_tile && !cuda_is_float32(cuda) &&
           !product->quant && !product->changes && !product->bias_offset && !product->is_gated &&
           product->activation == ACTIVATION_NONE && product->rows >= 64 &&
           product->rows % (product->rows > 512 ? 256 : 16) == 0 &&
           MIN(product->inputs, product->outputs) >= 256 && addresses % OPS_ALIGNMENT == 0;
}

bool library_multiply(struct cuda *cuda, const struct product *product) {
    if (!is_worthwhile(cuda, product))
        return false;
    if (!cuda->library && (cuda->library = calloc(1, sizeof *cuda->library)))
        cuda->library->is_usable = open_library(cuda->library);
    struct library *library = cuda->library;
    if (!library || !library->is_usable)
        return false;

    struct shape shape = {product->rows,       product->inputs,     product->outputs, product->in_stride,
                          product->out_stride, product->narrow_out, product->adds};
    struct plan *plan = library->plans, *end = plan + library->plan_count;
    while (plan < end && memcmp(&plan->shape, &shape, sizeof shape) != 0)
        plan++;
    if (plan == end) {
        if (library->plan_count == MAX_PLANS)
            return false;
        library->plan_count++;
        plan->shape = shape;
        make_plan(cuda, plan, product);
    }
    if (plan->is_proved)
        record_call(cuda, plan, product);
    cuda->counts.library_products += plan->is_proved;
    return plan->is_proved;
}
