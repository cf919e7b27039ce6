// From a checkpoint's tensors to float32 rows and to the packed form.

#include "ops/cpu/kernels/backward.h"
#include "ops/cpu/kernels/quant/quant.h"

// Column sizes are summed as integers, so that no split among threads or ranks changes them.
#define COLUMN_UNIT 0x1p-41f
// The signs of a group's inputs. No signs have a flatter Hadamard transform.
#define QUANT_SIGNS 0xE1EA24C4u

static_assert(OPS_MAX_INPUTS * sizeof(int64_t) * 4 <= SHARED_SCRATCH_BYTES, "two bands' sums fit");
static_assert(OPS_MAX_INPUTS * sizeof(float) * 2 <= THREAD_SCRATCH_BYTES, "a row and its sums fit");

typedef uint16_t narrow_vector __attribute__((vector_size(2 * LANES)));

INLINE vf widen(const char *from, enum dtype dtype) {
    if (dtype == DTYPE_F32)
        return vf_load((const float *)from);
    narrow_vector narrow;
    memcpy(&narrow, from, sizeof narrow);
    vu bits = __builtin_convertvector(narrow, vu);
    if (dtype == DTYPE_BF16)
        return (vf)(bits << 16);
    vu magnitude = bits & 0x7FFF;
    vf normal = (vf)((magnitude << 13) + ((127 - 15) << 23));
    vf denormal = __builtin_convertvector((vi)magnitude, vf) * 0x1p-24f;
    vu value = (vu)vf_select(magnitude < 0x400, denormal, normal);
    return (vf)(value | ((vu)(magnitude >= 0x7C00) & 0x7F800000) | (bits & 0x8000) << 16);
}

INLINE void widen_run(float *to, const char *from, int64_t count, enum dtype dtype) {
    enum {
        PREFETCH_BYTES = 2048
    }; // a mapped file's pages are scattered, which stops the hardware's own
    for (int64_t i = 0; i < count; i += PANEL, from += PANEL * dtype_bytes(dtype)) {
        __builtin_prefetch(from + PREFETCH_BYTES);
        vf_store(to + i, widen(from, dtype));
        vf_store(to + i + LANES, widen(from + LANES * dtype_bytes(dtype), dtype));
    }
}

// Reads `count` values of a row from `column` on.
static void read_values(float *to, const struct view *from, int64_t row, int64_t column, int64_t count) {
    enum dtype dtype = from->dtype;
    int64_t size = dtype_bytes(dtype), stride = from->column_stride * size;
    const char *data = (const char *)from->data + row * from->row_stride * size + column * stride;
    int64_t done = stride == size ? count / PANEL * PANEL : 0;
    if (dtype == DTYPE_BF16)
        widen_run(to, data, done, DTYPE_BF16);
    else
        widen_run(to, data, done, dtype);
    for (; done < count; done += LANES) {
        char gathered[LANES * sizeof(float)] = {};
        for (int64_t i = 0; i < MIN(count - done, LANES); i++) {
            if (size == 2)
                memcpy(gathered + 2 * i, data + (done + i) * stride, 2);
            else
                memcpy(gathered + 4 * i, data + (done + i) * stride, 4);
        }
        vf_store_first(to + done, widen(gathered, dtype), count - done);
    }
}

struct load_args {
    float *to;
    const struct view *from;
    int64_t width;
};

static void load_row(const void *context, int64_t row) {
    const struct load_args *args = context;
    read_values(args->to + row * args->width, args->from, row, 0, args->width);
}

void cpu_load_rows(struct backend *backend, float *to, const struct view *from, int64_t rows, int64_t width) {
    cpu_for_each_row(backend, rows, width, load_row, &(struct load_args){to, from, width});
}

static void embed_row(const void *context, int64_t row) {
    const struct embed_args *args = context;
    int32_t token = args->tokens[row];
    read_values(args->out + row * args->width, &args->table, token < 0 ? args->drawn[~token] : token, 0,
                args->width);
}

void cpu_embed(struct backend *backend, const struct embed_args *args) {
    cpu_for_each_row(backend, args->rows, args->width, embed_row, args);
}

struct packing {
    const struct cpu *cpu;
    const struct matrix_shape *shape;
    const struct view *weights, *biases;
    enum dtype rounding; // what the sources are rounded to as they are read
    struct packed packed;
    vf *memory;
    vf *inverse_balance; // this and the next two are in the shared scratch
    int64_t *sums, *band_sums, bands;
};

// Finds the source of a panel's output. Returns false for padding.
static bool find_row(const struct matrix_shape *shape, int64_t panel, int lane, int *part, int64_t *row) {
    if (shape->gated) {
        *part = lane / LANES;
        *row = panel * LANES + lane % LANES;
        return *row < shape->part_rows[0];
    }
    *row = panel * PANEL + lane;
    for (*part = 0; *part < shape->parts; ++*part) {
        if (*row < shape->part_rows[*part])
            return true;
        *row -= shape->part_rows[*part];
    }
    return false;
}

// Some inputs of one output, side by side.
struct strip {
    const char *data;
    bool is_bfloat16;    // or else float32
    int64_t ahead_bytes; // from each to one that is wanted soon
};

// Finds `count` inputs of a panel's output from `column` on, with zeros for padding. Most checkpoints can be
// read where they lie; anything else goes through `room`. The caller will next want them `rows_ahead` further
// on.
INLINE struct strip open_strip(vf *room, const struct packing *job, int64_t panel, int lane, int64_t column,
                               int64_t count, int rows_ahead) {
    int part;
    int64_t row, real = 0;
    if (find_row(job->shape, panel, lane, &part, &row)) {
        const struct view *from = &job->weights[part];
        real = MIN(count, job->shape->inputs - column);
        if (from->dtype == DTYPE_BF16 && from->column_stride == 1 && job->rounding != DTYPE_F16 &&
            real == count) {
            int64_t size = dtype_bytes(DTYPE_BF16), row_bytes = from->row_stride * size;
            return (struct strip){(const char *)from->data + row * row_bytes + column * size, true,
                                  rows_ahead * row_bytes};
        }
        read_values((float *)room, from, row, column, real);
        cpu_round_floats((float *)room, (float *)room, real, job->rounding);
    }
    if (real < count)
        memset((float *)room + real, 0, (count - real) * sizeof(float));
    return (struct strip){(const char *)room, false, 0};
}

// Calls an INLINE function with the strip's type as a constant.
#define WITH_STRIP_TYPE(function, strip, ...)                                                                \
    ((strip).is_bfloat16 ? function(DTYPE_BF16, strip, __VA_ARGS__) : function(DTYPE_F32, strip, __VA_ARGS__))

// Vectors `i` and `i + 1`. Fetching ahead as they are read keeps the memory busy during the arithmetic.
INLINE void read_pair(vf pair[2], enum dtype dtype, struct strip strip, int64_t i) {
    const char *from = strip.data + i * LANES * dtype_bytes(dtype);
    __builtin_prefetch(from + strip.ahead_bytes, 0, 2);
    pair[0] = widen(from, dtype);
    pair[1] = widen(from + LANES * dtype_bytes(dtype), dtype);
}

static struct packing begin_packing(struct backend *backend, const struct matrix_shape *shape,
                                    const struct view *weights, enum dtype rounding) {
    struct packing job = {cpu_of(backend), shape, weights, .rounding = rounding,
                          .packed = packed_layout(shape)};
    job.inverse_balance = shared_scratch(job.cpu);
    job.sums = (int64_t *)shared_scratch(job.cpu) + job.packed.inputs;
    job.band_sums = job.sums + job.packed.inputs;
    job.bands = MIN(SHARED_SCRATCH_BYTES / (job.packed.inputs * (int64_t)sizeof *job.sums) - 2,
                    2 * pool_threads(job.cpu->pool));
    return job;
}

// The squares of a run's rows, summed by column. A row is brought to unit length first, so that a few large
// ones do not speak for all. Its length is known only once it has been read, so it is added while the next
// is.
struct squares {
    vf *sums, *last_row;
    vf last_weight, totals[2]; // the totals are of the row that is being read
    int64_t vectors;
};

INLINE void square_strip(enum dtype dtype, struct strip strip, struct squares *squares, int64_t first,
                         int64_t vectors) {
    vf *sums = squares->sums + first, *row = squares->last_row + first, weight = squares->last_weight;
    vf totals[2] = {squares->totals[0], squares->totals[1]};
    for (int64_t i = 0; i < vectors; i += 2) {
        vf pair[2];
        read_pair(pair, dtype, strip, i);
        UNROLLED for (int j = 0; j < 2; j++) {
            sums[i + j] = vf_fma(row[i + j], weight, sums[i + j]);
            totals[j] += row[i + j] = pair[j] * pair[j];
        }
    }
    squares->totals[0] = totals[0];
    squares->totals[1] = totals[1];
}

static void add_squares(struct squares *squares, const struct packing *job, int64_t panel, int lane) {
    enum {
        STRIP_VECTORS = 2048 / LANES
    };
    vf room[STRIP_VECTORS];
    squares->totals[0] = squares->totals[1] = (vf){};
    for (int64_t first = 0; first < squares->vectors; first += STRIP_VECTORS) {
        int64_t vectors = MIN(squares->vectors - first, STRIP_VECTORS);
        struct strip strip = open_strip(room, job, panel, lane, first * LANES, vectors * LANES, 2);
        WITH_STRIP_TYPE(square_strip, strip, squares, first, vectors);
    }
    squares->last_weight = vf_splat(1 / (vf_sum(squares->totals[0] + squares->totals[1]) + 1e-34f));
}

// Adds the run's sums to `to` in units of COLUMN_UNIT, rounded up, and starts another run.
static void end_run(int64_t *to, struct squares *squares) {
    typedef int64_t wide_vector __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
    constexpr int LOW_BITS = 21; // few tiers convert floats to 64 bits, so this goes in two exact halves
    vf *sums = squares->sums, *row = squares->last_row, weight = squares->last_weight;
    vf limit = vf_splat(2 * SLICE_OUTPUTS);
    for (int64_t i = 0, vectors = squares->vectors; i < vectors; i++) {
        vf sum = vf_fma(row[i], weight, sums[i]);
        // NaN reaches the outputs through its row's scale instead.
        vf scaled = vf_select(sum < limit, sum, limit) * (1 / COLUMN_UNIT / (1 << LOW_BITS));
        vi high = __builtin_convertvector(scaled, vi);
        vi low = __builtin_convertvector((scaled - __builtin_convertvector(high, vf)) * (1 << LOW_BITS), vi);
        ((wide_vector *)to)[i] += (__builtin_convertvector(high, wide_vector) << LOW_BITS) +
                                  __builtin_convertvector(low + 1, wide_vector);
        sums[i] = row[i] = (vf){};
    }
    squares->last_weight = (vf){};
}

// Floats are summed only within a run of outputs that no slice splits.
static void measure_band(const void *context, int64_t band, int thread) {
    const struct packing *job = context;
    int64_t inputs = job->packed.inputs, vectors = inputs / LANES, outputs = matrix_outputs(job->shape);
    int64_t runs = ceil_div(outputs, SLICE_OUTPUTS), *sums = job->band_sums + band * inputs;
    vf *scratch = memset(thread_scratch(job->cpu, thread), 0, 2 * vectors * sizeof(vf));
    struct squares squares = {scratch, scratch + vectors, .vectors = vectors};
    memset(sums, 0, inputs * sizeof *sums);
    for (int64_t run = runs * band / job->bands; run < runs * (band + 1) / job->bands; run++) {
        for (int64_t output = run * SLICE_OUTPUTS; output < MIN((run + 1) * SLICE_OUTPUTS, outputs);
             output++) {
            for (int lane = (int)(output % job->packed.panel_outputs); lane < PANEL;
                 lane += (int)job->packed.panel_outputs)
                add_squares(&squares, job, output / job->packed.panel_outputs, lane);
        }
        end_run(sums, &squares);
    }
}

void cpu_measure_columns(struct backend *backend, int64_t *sums, const struct matrix_shape *shape,
                         const struct view *weights, enum dtype dtype) {
    struct packing job = begin_packing(backend, shape, weights, dtype);
    pool_run(job.cpu->pool, job.bands, measure_band, &job);
    for (int64_t band = 0; band < job.bands; band++)
        for (int64_t i = 0; i < shape->inputs; i++)
            sums[i] += job.band_sums[band * job.packed.inputs + i];
}

// A quantised matrix's errors are large enough to show what balancing costs: a column that is larger than
// most often has large inputs too, so only the smaller ones are balanced. Scattered signs keep the rotation
// from gathering inputs that are all alike into one.
static void temper_balance(float *balance, float *inverse, int64_t inputs) {
    double total = 0;
    for (int64_t i = 0; i < inputs; i++)
        total += balance[i];
    float mean = (float)(total / (double)inputs);
    for (int64_t i = 0; i < inputs; i++) {
        balance[i] = MIN(balance[i], mean) * (QUANT_SIGNS >> i % QUANT_GROUP & 1 ? -1.0f : 1.0f);
        inverse[i] = 1 / (balance[i] * QUANT_GROUP); // each operand's rotation lengthens it
    }
}

static void balance_columns(struct backend *backend, const struct packing *job, const int64_t *sums) {
    if (KERNEL_INT16 && !sums) {
        sums = memset(job->sums, 0, job->shape->inputs * sizeof *sums);
        cpu_measure_columns(backend, job->sums, job->shape, job->weights, job->rounding);
    }
    float *balance = (float *)job->memory, *inverse = (float *)job->inverse_balance;
    for (int64_t i = 0; i < job->packed.inputs; i++) {
        balance[i] = KERNEL_INT16 && i < job->shape->inputs ? sqrtf((float)sums[i] * COLUMN_UNIT) : 1;
        inverse[i] = 1 / balance[i];
    }
    if (IS_QUANTISED(&job->packed))
        temper_balance(balance, inverse, job->shape->inputs);
}

// Writes the values times their factors, and returns their scale.
INLINE float balance_strip(enum dtype dtype, struct strip strip, vf *to, const vf *factors, int64_t vectors) {
    struct peak peak = {};
    for (int64_t i = 0; i < vectors; i += 2) {
        vf pair[2];
        read_pair(pair, dtype, strip, i);
        UNROLLED for (int j = 0; j < 2; j++) {
            to[i + j] = pair[j] *= factors[i + j];
        }
        peak_add(&peak, pair[0], pair[1]);
    }
    return peak_scale(peak, WEIGHT_LIMIT);
}

// Packs the LANES outputs on one side of a block.
static void pack_side(const struct packing *job, int64_t panel, int64_t segment, int side) {
    vi *block = (vi *)job->memory + block_offset(&job->packed, panel, segment);
    int64_t inputs = segment_inputs(&job->packed, segment), steps = inputs / WORD_VALUES;
    const vf *inverse_balance = job->inverse_balance + segment * SEGMENT_INPUTS / LANES;
    vf values[LANES][SEGMENT_INPUTS / LANES], scales;
    for (int lane = 0; lane < LANES; lane++) {
        struct strip strip = open_strip(values[lane], job, panel, side * LANES + lane,
                                        segment * SEGMENT_INPUTS, inputs, PANEL);
        scales[lane] = WITH_STRIP_TYPE(balance_strip, strip, values[lane], inverse_balance, inputs / LANES);
    }
    if (IS_QUANTISED(&job->packed)) {
        cpu_quant_pack(block, side, job->packed.quant, values, inputs);
        return;
    }
    block[side] = (vi)scales;
    vf factors = 1 / scales;
    int64_t block_bytes = block_vectors(QUANT_NONE, inputs) * (int64_t)sizeof(vi);
    for (int64_t step = 0; step < steps; step += LANES) {
        vi square[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            square[lane] = encode_vector(&values[lane][step / LANES * WORD_VALUES], factors[lane]);
        }
        vi_transpose(square);
        UNROLLED for (int i = 0; i < LANES; i += GROUP_STEPS) {
            vi *group = block + 2 + (step + i) / GROUP_STEPS * GROUP_VECTORS;
            group_pack(group + side, square + i);
            if (side == 1) // the first has drawn this block into the cache
                prefetch_lines((const char *)group + block_bytes, GROUP_BYTES);
        }
    }
}

static void pack_panel(const struct packing *job, int64_t panel) {
    float *bias = (float *)(job->memory + bias_offset(&job->packed, panel));
    for (int lane = 0; lane < PANEL; lane++) {
        int part;
        int64_t row;
        bias[lane] = 0;
        if (find_row(job->shape, panel, lane, &part, &row) && job->biases[part].data)
            read_values(&bias[lane], &job->biases[part], 0, row, 1);
    }
    cpu_round_floats(bias, bias, PANEL, job->rounding);
    for (int64_t segment = 0; segment < job->packed.segments; segment++)
        for (int side = 0; side < 2; side++)
            pack_side(job, panel, segment, side);
}

// Long runs of panels keep threads from waiting on the same fresh page.
static void pack_share(const void *context, int64_t share, int thread) {
    (void)thread;
    const struct packing *job = context;
    int64_t panels = job->packed.panels, shares = 2 * pool_threads(job->cpu->pool);
    for (int64_t panel = panels * share / shares; panel < panels * (share + 1) / shares; panel++)
        pack_panel(job, panel);
}

int64_t cpu_matrix_bytes(const struct matrix_shape *shape) {
    struct packed packed = packed_layout(shape);
    return block_offset(&packed, packed.panels, 0) * (int64_t)sizeof(vi);
}

void cpu_repack(struct backend *backend, struct matrix *matrix, const struct view *weights,
                const struct view *biases, enum dtype dtype) {
    struct packing job = begin_packing(backend, &matrix->shape, weights, dtype);
    job.biases = biases;
    job.memory = matrix->packed;
    matrix->has_bias = false;
    for (int part = 0; part < matrix->shape.parts; part++)
        matrix->has_bias |= biases[part].data != NULL;
    balance_columns(backend, &job, matrix->column_sums);
    pool_run(job.cpu->pool, 2 * pool_threads(job.cpu->pool), pack_share, &job);
}

void cpu_pack(struct backend *backend, struct matrix *matrix, const struct view *weights,
              const struct view *biases) {
    cpu_repack(backend, matrix, weights, biases, DTYPE_F32);
}
