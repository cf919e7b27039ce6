// The matrix product. Inputs are encoded once; then each task takes some rows and some panels, and
// goes through the segments in order.

#include "ops/cpu/kernels/backward.h"
#include "ops/cpu/kernels/quant/quant.h"
#include "ops/cpu/kernels/strassen.h"

enum {
    TASK_ROWS = 258, // a segment of their inputs stays in the level-2 cache
    TASK_PANELS = 256 / PANEL,
    FEW_ROWS = 4,     // up to here, weights go straight from memory to registers
    PAIRED_ROWS = 48, // from here, and from PASS_PANELS, Strassen's algorithm repays its sums
    ENCODE_ROWS = 8,
    PREFETCH_BYTES = 1024, // ahead of one row, and twice that for more
};

struct product {
    const struct cpu *cpu;
    struct linear_args args;
    struct packed packed;
    const vi *weights;
    word *inputs;           // [segments][rows][row_words]
    float *scales;          // [segments][rows]
    struct row_pair *pairs; // [segments][rows / 2], in place of those two
    int64_t task_rows;
    int64_t wide_tasks, wide_panels, narrow_panels; // across the matrix, and in a task
    bool keeps_sums; // a gated matrix gives its gates and its ups, and not their products
};

struct task_scratch {
    union {
        vi steps[SEGMENT_STEPS][2]; // one block, unpacked; it stays in the level-1 cache
        struct panel_pair pairs[PASS_PANELS / 2];
    };
    vf sums[TASK_PANELS][SUM_ROWS][2];
};
static_assert(sizeof(struct task_scratch) <= THREAD_SCRATCH_BYTES, "a task fits");

// Returns the scale.
INLINE float encode_row(const struct product *job, word *to, int64_t row, int64_t segment) {
    int64_t width = job->args.matrix->shape.inputs;
    int64_t first = segment * SEGMENT_INPUTS, count = segment_inputs(&job->packed, segment) / LANES;
    const float *in = job->args.in + row * width + first;
    const vf *balance = (const vf *)job->weights + first / LANES;
    vf values[SEGMENT_INPUTS / LANES];
    for (int64_t i = 0; i < count; i++)
        values[i] = vf_load_first(in + i * LANES, width - first - i * LANES) * balance[i];
    if (IS_QUANTISED(&job->packed)) {
        cpu_quant_encode(to, job->packed.quant, values, count * LANES);
        return 1;
    }
    float scale = pairable_scale(length_scale(sum_squares(values, count)), values, count);
    encode(to, values, count, 1 / scale);
    return scale;
}

static void encode_rows(const void *context, int64_t task, int thread) {
    (void)thread;
    const struct product *job = context;
    int64_t rows = job->args.rows;
    for (int64_t row = task * ENCODE_ROWS; row < MIN(rows, (task + 1) * ENCODE_ROWS); row++)
        for (int64_t segment = 0, slot = row; segment < job->packed.segments; segment++, slot += rows)
            job->scales[slot] = encode_row(job, job->inputs + slot * job->packed.row_words, row, segment);
}

INLINE void add_to_sums(int rows, const struct tile *tile, const struct pass *pass, int64_t first) {
    vf(*sums)[2] = pass->sums + first;
    const float *scales = pass->scales + first;
    const vf *weight_scales = (const vf *)pass->block;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int side = 0; side < 2; side++) {
            vf sum = tile_sum(tile, row, side) * weight_scales[side];
            sums[row][side] = vf_fma(sum, vf_splat(scales[row]), sums[row][side]);
        }
    }
}

// Takes the rows from `first` on, as one of `tiles` that each draw their share from `fetch` into the cache.
INLINE void multiply_packed(int rows, const struct pass *pass, int64_t first, const char *fetch, int tiles) {
    struct tile tile;
    tile_clear(&tile, rows);
    const vi *group = pass->block + 2;
    const word *in = pass->inputs + first * SEGMENT_STEPS;
    for (const word *end = in + pass->steps; in < end; in += GROUP_STEPS, fetch += GROUP_BYTES / tiles) {
        prefetch_lines(fetch, GROUP_BYTES / tiles);
        UNROLLED for (int step = 0; step < GROUP_STEPS; step++) {
            vi right[2] = {group_step(group, step), group_step(group + 1, step)};
            tile_step(&tile, rows, in + step, SEGMENT_STEPS, right);
        }
        group += GROUP_VECTORS;
    }
    add_to_sums(rows, &tile, pass, first);
}

// While it runs, it draws `fetch_stride` bytes a step from `fetch` into the cache.
INLINE void multiply_unpacked(int rows, const struct pass *pass, int64_t first, const vi *right,
                              const char *fetch, int64_t fetch_stride) {
    struct tile tile;
    tile_clear(&tile, rows);
    const word *in = pass->inputs + first * SEGMENT_STEPS;
    for (const word *end = in + pass->steps; in < end; in++, right += 2, fetch += fetch_stride) {
        __builtin_prefetch(fetch, 0, 2);
        tile_step(&tile, rows, in, SEGMENT_STEPS, right);
    }
    add_to_sums(rows, &tile, pass, first);
}

void cpu_multiply_steps(const struct pass *pass, int64_t rows, const vi *right, const vi *next_block) {
    // The next block arrives in equal shares during this one's tiles.
    int64_t tiles = ceil_div(rows, TILE_ROWS), stride = ceil_div(GROUP_BYTES / GROUP_STEPS, tiles);
    for (int64_t tile = 0, first = 0; tile < tiles; tile++) {
        int64_t height = ceil_div(rows - first, tiles - tile);
        const char *fetch = (const char *)next_block + tile * pass->steps * stride;
        WITH_TILE_ROWS(multiply_unpacked, height, pass, first, right, fetch, stride);
        first += height;
    }
}

static void multiply_block(const struct pass *pass, int64_t rows, vi (*steps)[2], const vi *next_block) {
    if (rows <= FEW_ROWS) {
        const char *fetch = (const char *)pass->block + PREFETCH_BYTES * MIN(rows, 2);
        WITH_TILE_ROWS(multiply_packed, rows, pass, 0, fetch, 1);
        return;
    }
    // Unpacking twice takes longer than once, but keeps memory busy all the while.
    if (KERNEL_INT16 && rows <= 2 * FEW_ROWS) {
        for (int64_t tile = 0; tile < 2; tile++) {
            const char *fetch = (const char *)next_block + tile * pass->steps / GROUP_STEPS * GROUP_BYTES / 2;
            int64_t height = (rows + tile) / 2;
            WITH_TILE_ROWS(multiply_packed, height, pass, tile * (rows / 2), fetch, 2);
        }
        return;
    }
    const vi *right = pass->block + 2;
    if (KERNEL_INT16) {
        for (int64_t first = 0; first < pass->steps; first += GROUP_STEPS, right += GROUP_VECTORS) {
            vi group[GROUP_VECTORS];
            UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
                group[i] = right[i];
            }
            UNROLLED for (int i = 0; i < 2 * GROUP_STEPS; i++) {
                steps[first + i / 2][i % 2] = group_step(group + i % 2, i / 2);
            }
        }
        right = steps[0];
    }
    cpu_multiply_steps(pass, rows, right, next_block);
}

// `at` counts the matrix's rows, of which `count` are left in this part.
INLINE vf apply_change(vf sum, struct row_change change, int64_t at, int64_t count) {
    if (change.addend)
        sum += vf_load_first(change.addend + at, count);
    if (change.gains)
        sum *= vf_load_first(change.gains + at, count);
    return sum;
}

// A task's finished sums, for some rows and panels.
struct piece {
    int64_t first_row, rows, first_panel, panels;
};

// Adds the bias, applies the activation and writes the outputs.
INLINE void finish_as(const struct product *job, const struct task_scratch *scratch, struct piece piece,
                      enum activation activation, bool gated) {
    const struct linear_args args = job->args;
    const vf *bias = (const vf *)job->weights + bias_offset(&job->packed, piece.first_panel);
    int64_t before = piece.first_panel * job->packed.panel_outputs;
    int64_t count =
        MIN(matrix_outputs(&args.matrix->shape) - before, piece.panels * job->packed.panel_outputs);
    int64_t outputs = args.all_outputs, first = args.first_output + before;

    bool is_apart = gated && job->keeps_sums;
    int64_t width = is_apart ? 2 * outputs : outputs;
    for (int64_t row = 0; row < piece.rows; row++) {
        float *out = args.out + (piece.first_row + row) * width + first;
        struct row_change change = args.changes ? args.changes[piece.first_row + row] : (struct row_change){};
        for (int64_t done = 0, i = 0; done < count; done += LANES, i += gated ? 2 : 1) {
            __builtin_prefetch(out + 4 * width + done, 1); // rows are too far apart for the hardware
            const vf *sums = &scratch->sums[i >> 1][row][i & 1];
            vf value =
                vf_activate(apply_change(sums[0], change, first + done, count - done) + bias[i], activation);
            if (gated) {
                vf up = apply_change(sums[1], change, outputs + first + done, count - done) + bias[i + 1];
                if (is_apart)
                    vf_store_first(out + outputs + done, up, count - done);
                else
                    value *= up;
            }
            if (args.add)
                value += vf_load_first(out + done, count - done);
            vf_store_first(out + done, value, count - done);
        }
    }
}

static void finish(const struct product *job, const struct task_scratch *scratch, struct piece piece) {
    bool gated = job->args.matrix->shape.gated;
    if (job->args.activation == ACTIVATION_NONE && !gated)
        finish_as(job, scratch, piece, ACTIVATION_NONE, false);
    else
        finish_as(job, scratch, piece, job->args.activation, gated);
}

static struct piece task_piece(const struct product *job, int64_t task) {
    int64_t row_tasks = ceil_div(job->args.rows, job->task_rows), column = task / row_tasks;
    int64_t first_row = task % row_tasks * job->task_rows, wide = MIN(column, job->wide_tasks);
    int64_t first_panel = wide * job->wide_panels + (column - wide) * job->narrow_panels;
    int64_t panels = column < job->wide_tasks ? job->wide_panels : job->narrow_panels;
    return (struct piece){first_row, MIN(job->task_rows, job->args.rows - first_row), first_panel,
                          MIN(panels, job->packed.panels - first_panel)};
}

// The last tasks are narrow, so that the threads end together.
static void run_tasks(struct product *job, pool_task *task, int64_t wide_panels, int64_t narrow_panels) {
    int64_t panels = job->packed.panels;
    job->wide_panels = wide_panels;
    job->narrow_panels = narrow_panels;
    job->wide_tasks = MAX(panels / wide_panels - (pool_threads(job->cpu->pool) - 1), 0);
    int64_t columns = job->wide_tasks + ceil_div(panels - job->wide_tasks * wide_panels, narrow_panels);
    pool_run(job->cpu->pool, ceil_div(job->args.rows, job->task_rows) * columns, task, job);
}

static void multiply_task(const void *context, int64_t task, int thread) {
    const struct product *job = context;
    const struct packed *packed = &job->packed;
    struct task_scratch *scratch = thread_scratch(job->cpu, thread);
    struct piece piece = task_piece(job, task);
    int64_t first_row = piece.first_row, rows = piece.rows, end_panel = piece.first_panel + piece.panels;

    // Many rows go across panels, to reuse each segment of inputs. A few go along one panel at a
    // time, which reads the weights in the order that they are stored.
    int64_t across = rows <= 2 * TILE_ROWS ? 1 : TASK_PANELS;
    for (int64_t first_panel = piece.first_panel; first_panel < end_panel; first_panel += across) {
        int64_t panels = MIN(across, end_panel - first_panel);
        prefetch_lines(job->weights + bias_offset(packed, first_panel), PANEL * sizeof(float));
        for (int64_t i = 0; i < panels; i++)
            memset(scratch->sums[i], 0, rows * sizeof scratch->sums[i][0]);
        for (int64_t segment = 0; segment < packed->segments; segment++) {
            for (int64_t i = 0; i < panels; i++) {
                int64_t slot = segment * job->args.rows + first_row, panel = first_panel + i;
                struct pass pass = {
                    .sums = scratch->sums[i],
                    .inputs = job->inputs + slot * packed->row_words,
                    .scales = job->scales + slot,
                    .block = job->weights + block_offset(packed, panel, segment),
                    .steps = segment_inputs(packed, segment) / WORD_VALUES,
                };
                int64_t next = i + 1 < panels ? block_offset(packed, panel + 1, segment)
                               : segment + 1 < packed->segments
                                   ? block_offset(packed, first_panel, segment + 1)
                                   : block_offset(packed, panel + 1, 0);
                if (IS_QUANTISED(packed))
                    cpu_quant_multiply(&pass, rows, packed->quant, scratch->steps[0], job->weights + next);
                else
                    multiply_block(&pass, rows, scratch->steps, job->weights + next);
            }
        }
        finish(job, scratch, (struct piece){first_row, rows, first_panel, panels});
    }
}

static void multiply(struct product *job) {
    enum {
        TASKS_PER_THREAD = 8
    };
    int64_t rows = job->args.rows, panels = job->packed.panels;
    struct pool *pool = job->cpu->pool;
    job->inputs = shared_scratch(job->cpu);
    job->scales = (float *)(job->inputs + job->packed.segments * rows * job->packed.row_words);
    pool_run(pool, ceil_div(rows, ENCODE_ROWS), encode_rows, job);

    job->task_rows = round_up(ceil_div(rows, ceil_div(rows, TASK_ROWS)), TILE_ROWS);
    int64_t row_tasks = ceil_div(rows, job->task_rows);
    int64_t wide_panels = ceil_div(panels * row_tasks, TASKS_PER_THREAD * pool_threads(pool));
    if (rows > 2 * TILE_ROWS)
        wide_panels = MIN(wide_panels, TASK_PANELS);
    run_tasks(job, multiply_task, wide_panels, ceil_div(wide_panels, 4));
}

// An odd last row is paired with itself.
static void encode_pairs(const void *context, int64_t task, int thread) {
    (void)thread;
    const struct product *job = context;
    int64_t rows = job->args.rows;
    for (int64_t row = task * ENCODE_ROWS; row < MIN(rows, (task + 1) * ENCODE_ROWS); row += 2) {
        for (int64_t segment = 0; segment < job->packed.segments; segment++) {
            struct row_pair *pair = job->pairs + segment * ceil_div(rows, 2) + row / 2;
            vi encoded[2][SEGMENT_STEPS / LANES];
            for (int i = 0; i < 2; i++)
                pair->scales[i] = encode_row(job, (word *)encoded[i], MIN(row + i, rows - 1), segment);
            cpu_pair_rows(pair, encoded[0], encoded[1], segment_inputs(&job->packed, segment) / WORD_VALUES);
        }
    }
}

static void paired_task(const void *context, int64_t task, int thread) {
    const struct product *job = context;
    const struct packed *packed = &job->packed;
    struct task_scratch *scratch = thread_scratch(job->cpu, thread);
    struct piece piece = task_piece(job, task);
    int64_t next_panel = task_piece(job, task + pool_threads(job->cpu->pool)).first_panel; // most likely
    struct paired_pass pass = {scratch->sums, .panels = scratch->pairs, .row_pairs = ceil_div(piece.rows, 2),
                               .panel_pairs = ceil_div(piece.panels, 2),
                               .next_stride = packed->panel_vectors};
    for (int64_t i = 0; i < 2 * pass.panel_pairs; i++)
        memset(scratch->sums[i], 0, 2 * pass.row_pairs * sizeof scratch->sums[i][0]);
    for (int64_t segment = 0; segment < packed->segments; segment++) {
        const vi *blocks = job->weights + block_offset(packed, piece.first_panel, segment);
        pass.rows = job->pairs + segment * ceil_div(job->args.rows, 2) + piece.first_row / 2;
        pass.steps = segment_inputs(packed, segment) / WORD_VALUES;
        pass.next_blocks = segment + 1 < packed->segments
                               ? blocks + packed->block_vectors
                               : job->weights + block_offset(packed, next_panel, 0);
        for (int64_t i = 0; i < piece.panels; i += 2) // an odd last panel is paired with itself
            cpu_pair_blocks(&scratch->pairs[i / 2], blocks + i * packed->panel_vectors,
                            blocks + MIN(i + 1, piece.panels - 1) * packed->panel_vectors, pass.steps);
        cpu_multiply_pairs(&pass);
    }
    finish(job, scratch, piece);
}

// Each run of rows pairs the weights again, so there are several only when they do not fit, or threads would
// be idle.
static void multiply_paired(struct product *job) {
    int64_t rows = job->args.rows, panels = job->packed.panels, threads = pool_threads(job->cpu->pool);
    job->pairs = shared_scratch(job->cpu);
    pool_run(job->cpu->pool, ceil_div(rows, ENCODE_ROWS), encode_pairs, job);

    int64_t runs = MAX(ceil_div(rows, SUM_ROWS - 1), MIN(ceil_div(4 * threads, panels), rows / PAIRED_ROWS));
    job->task_rows = round_up(ceil_div(rows, runs), 2 * TILE_ROWS);
    run_tasks(job, paired_task, PASS_PANELS, 2);
}

static void run_product(struct backend *backend, const struct linear_args *args, bool keeps_sums) {
    const struct matrix_shape *shape = &args->matrix->shape;
    struct product job = {.cpu = cpu_of(backend),
                          .args = *args,
                          .packed = packed_layout(shape),
                          .weights = args->matrix->packed,
                          .keeps_sums = keeps_sums};
    job.args.all_outputs = args->all_outputs ? args->all_outputs : matrix_outputs(shape);
    int64_t width = job.args.all_outputs * (keeps_sums && shape->gated ? 2 : 1);
    bool is_paired = KERNEL_INT16 && !job.packed.quant && args->rows >= PAIRED_ROWS &&
                     job.packed.panels >= PASS_PANELS && job.packed.inputs >= SEGMENT_INPUTS;
    int64_t room = SHARED_SCRATCH_BYTES / job.packed.segments;
    int64_t fit = is_paired ? room / (int64_t)sizeof(struct row_pair) * 2
                            : room / ((job.packed.row_words + 1) * (int64_t)sizeof(word));
    for (int64_t done = 0; done < args->rows; done += job.args.rows) {
        int64_t left = args->rows - done;
        job.args.rows = ceil_div(left, ceil_div(left, fit));
        job.args.in = args->in + done * shape->inputs;
        job.args.out = args->out + done * width;
        job.args.changes = args->changes ? args->changes + done : NULL;
        (is_paired ? multiply_paired : multiply)(&job);
    }
}

void cpu_linear(struct backend *backend, const struct linear_args *args) {
    run_product(backend, args, false);
}

void cpu_linear_sums(struct backend *backend, const struct linear_args *args) {
    struct linear_args plain = *args;
    plain.activation = ACTIVATION_NONE;
    plain.add = false;
    run_product(backend, &plain, true);
}
