// A product's two gradients: of its input, and of its weight. Both lay their operands out as the forward
// product's are, and run its inner loop.

#include "ops/cpu/kernels/backward.h"
#include "ops/cpu/kernels/quant/quant.h"

enum {
    TASK_ROWS = 258,
    SEGMENT_PANELS = SEGMENT_INPUTS / PANEL,
    PANEL_STEPS = PANEL / WORD_VALUES,
    ROW_VECTORS = SEGMENT_STEPS / LANES,
    BLOCK_VECTORS = 2 + 2 * SEGMENT_STEPS, // unpacked, after its scales
};

typedef vf panel_sums[TASK_ROWS + 1][2];

static void write_sums(float *out, int64_t stride, panel_sums *sums, int64_t rows, int64_t width, bool add) {
    for (int64_t row = 0; row < rows; row++, out += stride) {
        for (int64_t done = 0, i = 0; done < width; done += LANES, i++) {
            __builtin_prefetch(out + 4 * stride + done, 1);
            vf value = sums[i >> 1][row][i & 1];
            if (add)
                value += vf_load_first(out + done, width - done);
            vf_store_first(out + done, value, width - done);
        }
    }
}

// The input's gradient sums along the matrix's outputs, each of which has its own scale in each segment of
// inputs. So a task takes one segment's columns, and folds their scales into the gradient before it encodes
// it. It goes down the matrix a square of SEGMENT_PANELS blocks at a time, and transposes them as it goes.
struct input_job {
    const struct cpu *cpu;
    float *din;
    const float *dsums;
    const struct matrix *matrix;
    struct packed packed;
    int64_t rows, task_rows;
    bool add;
};

struct input_scratch {
    vi block[BLOCK_VECTORS];
    vi encoded[TASK_ROWS][ROW_VECTORS];
    panel_sums sums[SEGMENT_PANELS];
    float scales[TASK_ROWS];
};
static_assert(sizeof(struct input_scratch) <= THREAD_SCRATCH_BYTES, "a task fits");

// Some panels' blocks in one segment.
struct square {
    const vi *blocks;
    int64_t first_panel, panels;
};

static void encode_dsums(const struct input_job *job, struct input_scratch *scratch, struct square square,
                         int64_t first_row, int64_t rows) {
    const struct matrix_shape *shape = &job->matrix->shape;
    int64_t width = matrix_rows(shape), outputs = matrix_outputs(shape), step = job->packed.panel_outputs;
    int64_t first = square.first_panel * step, second = shape->gated ? outputs : LANES;
    int64_t left = outputs - first, second_left = shape->gated ? left : left - LANES;
    vf scales[SEGMENT_PANELS][2], values[SEGMENT_PANELS][2];
    for (int64_t i = 0; i < square.panels; i++)
        memcpy(scales[i], square.blocks + i * job->packed.panel_vectors, sizeof scales[i]);
    for (int64_t row = 0; row < rows; row++) {
        const float *dsums = job->dsums + (first_row + row) * width + first;
        for (int64_t i = 0, at = 0; i < square.panels; i++, at += step) {
            __builtin_prefetch(dsums + 2 * width + at);
            __builtin_prefetch(dsums + 2 * width + at + second);
            values[i][0] = vf_load_first(dsums + at, left - at) * scales[i][0];
            values[i][1] = vf_load_first(dsums + at + second, second_left - at) * scales[i][1];
        }
        scratch->scales[row] = gradient_scale((const vf *)values, 2 * square.panels, ENCODED_LENGTH);
        vf factor = vf_splat(1 / scratch->scales[row]);
        for (int64_t i = 0; i < square.panels; i++)
            encode_lanes(scratch->encoded[row] + i * PANEL_STEPS / LANES, 1, values[i][0], values[i][1],
                         factor);
    }
}

// PANEL inputs of a block, each as words that pair the block's sides in int16.
INLINE void read_inputs(vi *inputs, const vi *block, int64_t input_panel) {
    enum {
        VECTORS = PANEL_STEPS / GROUP_STEPS * GROUP_VECTORS
    };
    const vi *groups = block + 2 + input_panel * VECTORS;
    for (size_t line = 0; line < VECTORS * sizeof(vi); line += 64)
        __builtin_prefetch((const char *)(groups + VECTORS) + line, 0, 2);
    UNROLLED for (int step = 0; step < PANEL_STEPS; step++) {
        const vi *group = groups + step / GROUP_STEPS * GROUP_VECTORS;
        vi a = group_step(group, step % GROUP_STEPS), b = group_step(group + 1, step % GROUP_STEPS);
        inputs[WORD_VALUES * step] = KERNEL_INT16 ? pair_up(a, b) : a;
        inputs[KERNEL_INT16 ? 2 * step + 1 : PANEL + step] = KERNEL_INT16 ? pair_up(a >> 16, b >> 16) : b;
    }
}

// Turns PANEL inputs of each block into steps along its outputs, in the order that encode_lanes gives.
static void transpose_blocks(vi *steps, const struct packed *packed, struct square square, int64_t width,
                             int64_t input_panel) {
    for (int64_t i = 0; i < square.panels; i++) {
        const vi *block = square.blocks + i * packed->panel_vectors;
        vi inputs[PANEL_STEPS / LANES][PANEL];
        if (IS_QUANTISED(packed))
            cpu_quant_widen(inputs[0], block, packed->quant, width, input_panel * PANEL);
        else
            read_inputs((vi *)inputs, block, input_panel);
        for (int part = 0; part < PANEL_STEPS / LANES; part++, steps += 2 * LANES)
            for (int side = 0; side < 2; side++)
                transpose_square(steps + side, 2, inputs[part] + side * LANES, 1);
    }
}

// A quantised matrix has given the gradient of its rotated inputs. This takes it on to the inputs themselves.
INLINE void rotate_back(panel_sums *sums, int64_t rows, int64_t vectors, const vf *balance) {
    enum {
        SPAN = QUANT_GROUP / LANES
    };
    for (int64_t first = 0; first < vectors; first += SPAN) {
        for (int64_t row = 0; row < rows; row += LANES) {
            vf groups[LANES][SPAN] = {};
            int64_t count = MIN(rows - row, LANES) * SPAN;
            for (int64_t i = 0; i < count; i++)
                groups[i / SPAN][i % SPAN] = sums[(first + i % SPAN) / 2][row + i / SPAN][i % 2];
            cpu_quant_rotate_back(groups);
            for (int64_t i = 0; i < count; i++)
                sums[(first + i % SPAN) / 2][row + i / SPAN][i % 2] =
                    groups[i / SPAN][i % SPAN] * balance[first + i % SPAN];
        }
    }
}

static void input_task(const void *context, int64_t task, int thread) {
    const struct input_job *job = context;
    const struct packed *packed = &job->packed;
    struct input_scratch *scratch = thread_scratch(job->cpu, thread);
    int64_t row_tasks = ceil_div(job->rows, job->task_rows), segment = task / row_tasks;
    int64_t first_row = task % row_tasks * job->task_rows, rows = MIN(job->task_rows, job->rows - first_row);
    int64_t input_panels = segment_inputs(packed, segment) / PANEL, first_input = segment * SEGMENT_INPUTS;
    const vi *weights = job->matrix->packed, *balance = weights + first_input / LANES;
    for (int64_t i = 0; i < input_panels; i++)
        memset(scratch->sums[i], 0, rows * sizeof scratch->sums[i][0]);
    for (int64_t panel = 0; panel < packed->panels; panel += SEGMENT_PANELS) {
        struct square square = {weights + block_offset(packed, panel, segment), panel,
                                MIN(SEGMENT_PANELS, packed->panels - panel)};
        encode_dsums(job, scratch, square, first_row, rows);
        for (int64_t i = 0; i < input_panels; i++) {
            for (int side = 0; side < 2; side++)
                scratch->block[side] = IS_QUANTISED(packed)
                                           ? (vi)vf_splat((float)(1 << quant_widened_shift(packed->quant)))
                                           : balance[2 * i + side];
            transpose_blocks(scratch->block + 2, packed, square, input_panels * PANEL, i);
            struct pass pass = {scratch->sums[i], (const word *)scratch->encoded, scratch->scales,
                                scratch->block, square.panels * PANEL_STEPS};
            int64_t next = MIN(panel + SEGMENT_PANELS + i, packed->panels - 1);
            cpu_multiply_steps(&pass, rows, scratch->block + 2,
                               weights + block_offset(packed, next, segment));
        }
    }
    if (IS_QUANTISED(packed))
        rotate_back(scratch->sums, rows, 2 * input_panels, (const vf *)balance);
    int64_t inputs = job->matrix->shape.inputs;
    write_sums(job->din + first_row * inputs + first_input, inputs, scratch->sums, rows,
               MIN(SEGMENT_INPUTS, inputs - first_input), job->add);
}

void cpu_linear_backward(struct backend *backend, float *din, const float *dsums, int64_t rows,
                         const struct matrix *matrix, bool add) {
    if (rows == 0)
        return;
    const struct cpu *cpu = cpu_of(backend);
    struct input_job job = {cpu, din, dsums, matrix, packed_layout(&matrix->shape), rows, .add = add};
    // Each run of rows transposes the matrix again, so there are only as many as keep the threads busy.
    int64_t segments = job.packed.segments, threads = pool_threads(cpu->pool);
    int64_t row_tasks = round_up(ceil_div(rows, TASK_ROWS) * segments, threads) / segments;
    job.task_rows = round_up(ceil_div(rows, row_tasks), TILE_ROWS);
    pool_run(cpu->pool, ceil_div(rows, job.task_rows) * segments, input_task, &job);
}

// The weight's gradient sums along rows, a segment of them at a time, and each column of either side is
// encoded by its length there. A row that is huge on one side is often tiny on the other, and would take a
// column's range from the rows that matter. So each row is first made equally large on both sides.
enum {
    SLAB_COLUMNS = 6144, // of each side, that are encoded at once
    STRIP_COLUMNS = 64,  // that one task encodes
    STRIP_VECTORS = STRIP_COLUMNS / LANES,
    OUTER_PANELS = 256 / PANEL,
};

struct outer_scratch {
    vi left[SLAB_COLUMNS][ROW_VECTORS];
    vi right[SLAB_COLUMNS / PANEL][BLOCK_VECTORS];
    vf left_scales[SLAB_COLUMNS / LANES];
    float factors[2][SEGMENT_INPUTS]; // for each side and row
};
static_assert(sizeof(struct outer_scratch) <= SHARED_SCRATCH_BYTES, "two slabs fit");

struct operand {
    const float *values; // from the segment's first row
    int64_t stride, width;
    int64_t first, columns; // of the slab
    float scale;            // undoes what the rows' factors have in common
};

struct outer_job {
    const struct cpu *cpu;
    const struct outer_args *args;
    struct outer_scratch *scratch;
    struct operand sides[2]; // left and right
    int64_t rows, task_rows;
    int side; // that is being encoded
};

static void measure_row(const void *context, int64_t row) {
    const struct outer_job *job = context;
    for (int side = 0; side < 2; side++) {
        const float *values = job->sides[side].values + row * job->sides[side].stride;
        vf largest = vf_splat(1e-30f);
        for (int64_t i = 0, width = job->sides[side].width; i < width; i += LANES)
            largest = vf_max(largest, vf_abs(vf_load_first(values + i, width - i)));
        job->scratch->factors[side][row] = vf_largest(largest);
    }
}

// No value is above 1 afterwards, so squares neither overflow nor, where they matter, underflow.
static void balance_rows(struct backend *backend, struct outer_job *job) {
    float *left = job->scratch->factors[0], *right = job->scratch->factors[1], largest = 0;
    cpu_for_each_row(backend, job->rows, job->sides[0].width + job->sides[1].width, measure_row, job);
    for (int64_t row = 0; row < job->rows; row++)
        largest = fmaxf(largest, sqrtf(left[row]) * sqrtf(right[row]));
    for (int64_t row = 0; row < job->rows; row++) {
        float size = sqrtf(left[row]) * sqrtf(right[row]) / largest;
        left[row] = size / left[row];
        right[row] = size / right[row];
    }
    job->sides[0].scale *= largest;
    job->sides[1].scale *= largest;
}

// Writes LANES columns as one side of a block, or as rows of the left operand.
static void encode_columns(const struct outer_job *job, int64_t column, const vf *values, vf squares) {
    struct outer_scratch *scratch = job->scratch;
    vf scales = vf_splat(1);
    for (int lane = 0; KERNEL_INT16 && lane < LANES; lane++)
        scales[lane] = sqrtf(squares[lane] + 1e-34f) * (1.0f / ENCODED_LENGTH);
    vf factors = 1 / scales;
    vi *block = scratch->right[column / PANEL] + column / LANES % 2, steps[SEGMENT_STEPS];
    vi *to = job->side ? block + 2 : steps;
    int64_t stride = job->side ? 2 : 1, rows = round_up(job->rows, PANEL);
    for (int64_t row = 0; row < rows; row += 2)
        encode_lanes(to + row / WORD_VALUES * stride, stride, values[row], values[row + 1], factors);
    *(job->side ? (vf *)block : &scratch->left_scales[column / LANES]) = scales * job->sides[job->side].scale;
    for (int64_t step = 0; !job->side && step < rows / WORD_VALUES; step += LANES)
        transpose_square(&scratch->left[column][step / LANES], ROW_VECTORS, steps + step, 1);
}

static void encode_strip(const void *context, int64_t strip, int thread) {
    const struct outer_job *job = context;
    const struct operand side = job->sides[job->side];
    vf(*values)[SEGMENT_INPUTS + 2] = thread_scratch(job->cpu, thread); // the 2 spread it over the cache
    int64_t first = strip * STRIP_COLUMNS, columns = MIN(STRIP_COLUMNS, side.columns - first);
    int64_t vectors = round_up(columns, PANEL) / LANES;
    vf squares[STRIP_VECTORS] = {};
    for (int64_t row = 0; row < job->rows; row++) {
        const float *from = side.values + row * side.stride + side.first + first;
        float factor = KERNEL_INT16 ? job->scratch->factors[job->side][row] : 1;
        for (int64_t i = 0; i < vectors; i++) {
            __builtin_prefetch(from + 8 * side.stride + i * LANES);
            vf value = values[i][row] = vf_load_first(from + i * LANES, columns - i * LANES) * factor;
            squares[i] = vf_fma(value, value, squares[i]);
        }
    }
    for (int64_t i = 0; i < vectors; i++) {
        memset(values[i] + job->rows, 0, (round_up(job->rows, PANEL) - job->rows) * sizeof(vf));
        encode_columns(job, first + i * LANES, values[i], squares[i]);
    }
}

static void encode_slab(struct outer_job *job, int side, int64_t first) {
    job->side = side;
    job->sides[side].first = first;
    job->sides[side].columns = MIN(SLAB_COLUMNS, job->sides[side].width - first);
    pool_run(job->cpu->pool, ceil_div(job->sides[side].columns, STRIP_COLUMNS), encode_strip, job);
}

static void outer_task(const void *context, int64_t task, int thread) {
    const struct outer_job *job = context;
    const struct operand *left = &job->sides[0], *right = &job->sides[1];
    panel_sums *sums = thread_scratch(job->cpu, thread);
    int64_t row_tasks = ceil_div(left->columns, job->task_rows);
    int64_t first_row = task % row_tasks * job->task_rows, first = task / row_tasks * OUTER_PANELS * PANEL;
    int64_t rows = MIN(job->task_rows, left->columns - first_row);
    int64_t columns = MIN(OUTER_PANELS * PANEL, right->columns - first);
    for (int64_t i = 0; i < ceil_div(columns, PANEL); i++) {
        const vi *block = job->scratch->right[first / PANEL + i];
        struct pass pass = {
            memset(sums[i], 0, rows * sizeof sums[i][0]), (const word *)job->scratch->left[first_row],
            (const float *)job->scratch->left_scales + first_row, block, ceil_div(job->rows, WORD_VALUES)};
        cpu_multiply_steps(&pass, rows, block + 2, block + BLOCK_VECTORS);
    }
    write_sums(job->args->out + (left->first + first_row) * right->width + right->first + first, right->width,
               sums, rows, columns, true);
}

static struct operand operand_from(struct view view, int64_t row, int64_t width, float scale) {
    return (struct operand){(const float *)view.data + row * view.row_stride, view.row_stride, width,
                            .scale = scale};
}

void cpu_outer(struct backend *backend, const struct outer_args *args) {
    struct outer_job job = {cpu_of(backend), args, .scratch = shared_scratch(cpu_of(backend))};
    for (int64_t done = 0; done < args->rows; done += job.rows) {
        job.rows = ceil_div(args->rows - done, ceil_div(args->rows - done, SEGMENT_INPUTS));
        job.sides[0] = operand_from(args->left, done, args->left_width, args->scale);
        job.sides[1] = operand_from(args->right, done, args->right_width, 1);
        if (KERNEL_INT16)
            balance_rows(backend, &job);
        for (int64_t left = 0; left < args->left_width; left += SLAB_COLUMNS) {
            encode_slab(&job, 0, left);
            int64_t height = job.sides[0].columns;
            job.task_rows = round_up(ceil_div(height, ceil_div(height, TASK_ROWS)), TILE_ROWS);
            for (int64_t right = 0; right < args->right_width; right += SLAB_COLUMNS) {
                if (left == 0 || args->right_width > SLAB_COLUMNS)
                    encode_slab(&job, 1, right);
                int64_t across = ceil_div(job.sides[1].columns, OUTER_PANELS * PANEL);
                pool_run(job.cpu->pool, ceil_div(height, job.task_rows) * across, outer_task, &job);
            }
        }
    }
}
