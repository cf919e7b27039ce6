// The host's side of a product: it brings the operands into a form that the kernels read, and launches one.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <string.h>

#include "ops/cuda/codes.h"
#include "ops/cuda/entries.h"
#include "ops/cuda/library.h"
#include "ops/cuda/tiles.h"
#include "ops/cuda/transfer.h"

static typeof(cuTensorMapEncodeTiled) *encode_map;

static void find_encoder(void) {
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode_map, 12000, cudaEnableDefault,
                                     NULL);
}

// `layers` of `lines` of bfloat16 inputs, to be read in boxes of BOX_INPUTS by `box_lines`.
static bool map_tensor(struct tensor_map *map, const void *data, int64_t inputs, int64_t lines,
                       int64_t layers, int64_t line_stride, int64_t layer_stride, int box_lines) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_encoder);
    CUtensorMap encoded;
    memset(&encoded, 0, sizeof encoded);
    // The driver wants a context, which a thread that has only recorded so far does not have.
    bool ok =
        encode_map && cudaSetDevice(cuda_ordinal()) == cudaSuccess &&
        encode_map(&encoded, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, (void *)data,
                   (cuuint64_t[]){inputs, lines, layers},
                   (cuuint64_t[]){line_stride, layers > 1 ? layer_stride : lines * line_stride},
                   (cuuint32_t[]){BOX_INPUTS, box_lines, 1}, (cuuint32_t[]){1, 1, 1},
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    memcpy(map, &encoded, sizeof *map);
    return ok;
}

void linear_launch(struct cuda *cuda, const struct product *product) {
    const struct product_tile *tile = tiles_choose(cuda, product);
    struct grid grid = {.x = tiles_count(tile, product)};
    if (!tiles_is_mapped(tile)) {
        queue_launch(cuda->queue, &tile->kernel, grid, product);
        return;
    }
    struct mapped_product mapped = {.product = *product};
    grid.x = MIN(grid.x, cuda->device.processors * (HOPPER_SHARED_BYTES / tile->kernel.shared_bytes));
    if (map_tensor(&mapped.in, product->in, product->inputs, product->rows, 1, product->in_stride, 0,
                   tile->rows) &&
        map_tensor(&mapped.matrix, product->matrix, product->inputs, product->packed_rows,
                   MAX(product->experts, 1), product->weight_stride, product->matrix_stride, tile->columns))
        queue_launch(cuda->queue, &tile->kernel, grid, &mapped);
    else
        queue_fail(cuda->queue, tile->kernel.name, "the driver refused a tensor map");
}

static struct product describe(const struct cuda *cuda, const struct linear_args *args) {
    const struct matrix *matrix = args->matrix;
    enum dtype type = cuda->backend.ops->narrow_type;
    struct packing packing = packing_of(&matrix->shape, type);
    int64_t outputs = matrix_outputs(&matrix->shape), all_outputs = MAX(args->all_outputs, outputs);
    return (struct product){
        .out = (char *)args->out + args->first_output * dtype_bytes(args->narrow_out ? type : DTYPE_F32),
        .in = args->in,
        .matrix = matrix->packed,
        .in_stride = matrix->shape.inputs * (int64_t)sizeof(float),
        .out_stride = all_outputs * (int64_t)sizeof(float),
        .weight_stride = packing.row_bytes,
        .bias_offset = matrix->has_bias ? packing.bias_offset : 0,
        .rows = (int32_t)args->rows,
        .inputs = (int32_t)matrix->shape.inputs,
        .outputs = (int32_t)outputs,
        .packed_rows = (int32_t)packing.rows,
        .activation = args->activation,
        .is_gated = matrix->shape.gated,
        .adds = args->add,
        .narrow_out = args->narrow_out && type != DTYPE_F32,
        .quant = (int16_t)matrix->shape.quant,
        .first_output = (int32_t)args->first_output,
        .all_outputs = (int32_t)all_outputs,
    };
}

// Brings matrices from the host's memory into their window. The product then runs as if they lived there.
static void stream_in(struct cuda *cuda, struct product *product, const struct matrix *matrix) {
    int64_t bytes = cuda->backend.ops->matrix_bytes(&matrix->shape), stride = round_up(bytes, OPS_ALIGNMENT);
    transfer_copy(
        cuda, (struct copy_params){matrix->window, product->matrix, bytes, stride, product->matrix_stride},
        MAX(product->experts, 1));
    product->matrix = matrix->window;
    product->matrix_stride = product->starts ? stride : 0;
}

static bool is_readable(const struct cuda *cuda, const struct linear_args *args) {
    return (args->narrow_in || cuda_is_float32(cuda)) && (uintptr_t)args->in % 16 == 0 &&
           args->matrix->shape.inputs % 4 == 0;
}

// The bytes of a plain matrix's row.
static int64_t line_bytes(const struct cuda *cuda, const struct product *product) {
    return round_up(product->inputs, BOX_INPUTS) * dtype_bytes(cuda->backend.ops->narrow_type);
}

// Other input is rewritten in the scratch memory, in rows of that length.
static int64_t rewritable_rows(const struct cuda *cuda, const struct product *product) {
    return CUDA_SCRATCH_BYTES / line_bytes(cuda, product);
}

static void rewrite_input(struct cuda *cuda, struct product *product, bool is_narrow) {
    enum dtype to = cuda->backend.ops->narrow_type, from = is_narrow ? to : DTYPE_F32;
    int64_t stride = line_bytes(cuda, product);
    transfer_convert(cuda, &convert_kernel,
                     (struct convert_params){cuda->scratch, product->in, stride / dtype_bytes(to),
                                             product->in_stride / dtype_bytes(from), 1, product->rows,
                                             .width = product->inputs, .padded_width = product->inputs,
                                             .to_type = (int16_t)to, .from_type = (int16_t)from});
    product->in = cuda->scratch;
    product->in_stride = stride;
}

static void multiply(struct cuda *cuda, const struct product *product) {
    if (!library_multiply(cuda, product))
        linear_launch(cuda, product);
}

// Each piece of a quantised matrix becomes a plain one, which gives a slice of the outputs.
static void multiply_expanded(struct cuda *cuda, const struct product *whole) {
    int32_t inputs = (int32_t)round_up(whole->inputs, BOX_INPUTS);
    int32_t piece = (int32_t)codes_piece_rows(cuda, whole->packed_rows, inputs), parts = 1 + whole->is_gated;
    struct product product = *whole;
    product.matrix = cuda->expansion;
    product.weight_stride = line_bytes(cuda, whole);
    product.quant = QUANT_NONE;
    for (int32_t row = 0; row < whole->packed_rows; row += piece) {
        product.out =
            (char *)whole->out + row / parts * dtype_bytes(whole->narrow_out ? DTYPE_BF16 : DTYPE_F32);
        product.first_output = whole->first_output + row / parts;
        product.packed_rows = MIN(piece, whole->packed_rows - row);
        product.outputs = MIN(piece / parts, whole->outputs - row / parts);
        codes_expand(
            cuda, whole->quant,
            &(struct expand_params){cuda->expansion, whole->matrix, row, product.packed_rows, inputs, 0});
        if (whole->bias_offset) {
            product.bias_offset = product.packed_rows * product.weight_stride;
            cuda_copy(&cuda->backend, cuda->expansion + product.bias_offset,
                      whole->matrix + whole->bias_offset + row * sizeof(float),
                      product.packed_rows * (int64_t)sizeof(float));
        }
        multiply(cuda, &product);
    }
}

static bool has_changes(const struct linear_args *args) {
    for (int64_t row = 0; args->changes && row < args->rows; row++)
        if (args->changes[row].addend || args->changes[row].gains)
            return true;
    return false;
}

void cuda_linear(struct backend *backend, const struct linear_args *args) {
    struct cuda *cuda = cuda_of(backend);
    struct product whole = describe(cuda, args);
    if (args->rows > 0 && args->matrix->window)
        stream_in(cuda, &whole, args->matrix);
    bool is_changed = has_changes(args), rewrites = !is_readable(cuda, args);
    int64_t piece = rewrites ? rewritable_rows(cuda, &whole) : args->rows;
    for (int64_t row = 0; row < args->rows; row += piece) {
        struct product product = whole;
        product.in = (const char *)whole.in + row * whole.in_stride;
        product.out = (char *)whole.out + row * whole.out_stride;
        product.rows = (int32_t)MIN(piece, args->rows - row);
        if (is_changed) {
            int64_t bytes = product.rows * (int64_t)sizeof *args->changes;
            if (!queue_reserve(cuda->queue, queue_room(bytes)))
                return;
            product.changes = queue_stage_copy(cuda->queue, args->changes + row, bytes);
        }
        if (rewrites)
            rewrite_input(cuda, &product, args->narrow_in);
        if (tiles_want_expansion(cuda, &product))
            multiply_expanded(cuda, &product);
        else
            multiply(cuda, &product);
    }
}

void cuda_linear_experts(struct backend *backend, const struct routing *routing,
                         const struct linear_args *args, int64_t matrix_stride) {
    struct cuda *cuda = cuda_of(backend);
    struct product product = describe(cuda, args);
    product.starts = routing->starts;
    product.experts = routing->experts;
    product.matrix_stride = matrix_stride;
    if (args->rows == 0)
        return;
    // A few slots use only some of the experts, and the tile that reads each once reads them in place.
    if (args->matrix->window &&
        (args->rows >= routing->experts || tiles_is_mapped(tiles_choose(cuda, &product))))
        stream_in(cuda, &product, args->matrix);
    if (!is_readable(cuda, args)) {
        if (args->rows > rewritable_rows(cuda, &product)) {
            queue_fail(cuda->queue, "experts",
                       "their widths are no multiple of 4, which needs a lower --max-num-batched-tokens");
            return;
        }
        rewrite_input(cuda, &product, args->narrow_in);
    }
    linear_launch(cuda, &product);
}
