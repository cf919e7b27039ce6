// Attention, in memory that does not grow with the number of keys.
//
// A query meets its keys in blocks of BLOCK_KEYS, counted from key 0. Each block is reduced on its
// own, against its own largest score. The blocks of a stretch of STRETCH_KEYS are merged in order, and then
// so are the stretches, which threads may therefore share out. That is the whole summation order, in
// prefill and decode alike.

#include "ops/cpu/kernels/page.h"

enum {
    TASK_QUERIES = 96,
    TASKS_PER_THREAD = 4, // with fewer, each takes only one stretch
    STRETCH_KEYS = 8 * BLOCK_KEYS,
    BLOCK_PAGES = BLOCK_KEYS / PAGE_TOKENS,
    BLOCK_VECTORS = BLOCK_KEYS / LANES,
    BLOCK_STEPS = BLOCK_KEYS / WORD_VALUES,
    // The odd vector spreads queries over the cache's sets.
    QUERY_STRIDE = OPS_MAX_HEAD_DIM / WORD_VALUES + LANES,
};

// A query, and its sums over some keys.
struct query {
    float scale; // from a raw score to a power of two
    float max;   // the raw score that `total` and `out` are relative to
    int64_t keys;
    vf total; // of the weights, lane by lane
    vf out[HEAD_VECTORS];
};

struct task_scratch {
    vi encoded[TASK_QUERIES][QUERY_STRIDE / LANES];
    struct query queries[2][TASK_QUERIES]; // over the stretches so far, and over the next
};
static_assert(sizeof(struct task_scratch) <= THREAD_SCRATCH_BYTES, "a task fits");

// Sums are merged as old * the query's + new * the others'.
struct shares {
    float old, new;
};

// One tile of queries against one block of keys.
struct block {
    vf scores[TILE_ROWS][BLOCK_VECTORS];
    vi weights[TILE_ROWS][BLOCK_STEPS / LANES];
    vf value_scales[BLOCK_VECTORS];
    struct shares shares[TILE_ROWS];
    const word *pages[2 * BLOCK_PAGES]; // then the next block's
    const word *const *fetched;         // the pages that this tile draws into the cache
    struct page_layout layout;
    int64_t first_key;
    int64_t keys; // the most that a query of the tile sees here
};

struct attending {
    const struct cpu *cpu;
    const struct attention_layout *layout;
    float *out;
    const float *queries;
    int64_t group;                 // query heads to a KV head
    int64_t task_rows, task_heads; // their product is at most TASK_QUERIES
    int64_t runs;
    int64_t rows, stretches;
    struct query *parts; // [stretches][rows][heads], if each stretch is a task of its own
};

// Raises the query's maximum to take in sums that are relative to `max`.
INLINE struct shares merge_max(struct query *query, float max) {
    float lesser = vf_exp2(vf_splat(-fabsf(max - query->max) * query->scale))[0];
    vi is_higher = vf_splat(max) > vf_splat(query->max); // no branch could predict it
    query->max = vf_max(vf_splat(max), vf_splat(query->max))[0];
    return (struct shares){vf_select(is_higher, vf_splat(lesser), vf_splat(1))[0],
                           vf_select(is_higher, vf_splat(1), vf_splat(lesser))[0]};
}

INLINE vf merge_sums(vf old, vf new, struct shares shares) {
    return vf_fma(new, vf_splat(shares.new), old * shares.old);
}

INLINE vf page_scales(const struct block *block, int64_t offset, int64_t key) {
    return *(const vf *)(block->pages[(uint64_t)key / PAGE_TOKENS] + offset + (uint64_t)key % PAGE_TOKENS);
}

// A step of the panel at `at` in one of the block's pages.
INLINE void page_step(struct tile *tile, int rows, const word *left, int64_t stride,
                      const struct block *block, int64_t page, int64_t at) {
    prefetch_lines(block->fetched[page] + at, PANEL * sizeof(word));
    tile_step(tile, rows, left, stride, (const vi *)(block->pages[page] + at));
}

INLINE void score(int rows, struct block *block, const word *queries) {
    int64_t steps = block->layout.key_steps;
    for (int64_t key = 0; key < block->keys; key += PANEL) {
        struct tile tile;
        tile_clear(&tile, rows);
        int64_t page = key / PAGE_TOKENS, first = KEYS + key % PAGE_TOKENS * steps;
        for (int64_t step = 0; step < steps; step++)
            page_step(&tile, rows, queries + step, QUERY_STRIDE, block, page, first + step * PANEL);
        UNROLLED for (int side = 0; side < 2; side++) {
            vf scales = page_scales(block, KEY_SCALES, key + side * LANES);
            UNROLLED for (int row = 0; row < rows; row++) {
                block->scores[row][key / LANES + side] = tile_sum(&tile, row, side) * scales;
            }
        }
    }
}

// Turns scores into encoded weights, and merges the block's total into each query's. Each stage
// runs over all rows before the next, so that one row's reductions overlap another's.
INLINE void weigh(struct block *block, struct query *queries, int64_t rows, bool is_full) {
    int64_t vectors = is_full ? BLOCK_VECTORS : round_up(block->keys, PANEL) / LANES;
    float max[TILE_ROWS], factors[TILE_ROWS];
    vf totals[TILE_ROWS], squares[TILE_ROWS];
    for (int64_t row = 0; row < rows; row++) {
        int64_t seen = is_full ? BLOCK_KEYS : queries[row].keys - block->first_key;
        const vf *scores = block->scores[row];
        vf even = vf_splat(-INFINITY), odd = even;
        UNROLLED for (int64_t i = 0; i < BLOCK_VECTORS; i += 2) {
            if (i >= vectors)
                break;
            even = vf_max(even, vf_keep_first(scores[i], seen - i * LANES, -INFINITY));
            odd = vf_max(odd, vf_keep_first(scores[i + 1], seen - (i + 1) * LANES, -INFINITY));
        }
        max[row] = vf_largest(vf_max(even, odd));
    }
    for (int64_t row = 0; row < rows; row++) {
        vf total = {}, square = {};
        float scale = queries[row].scale;
        for (int64_t i = 0; i < vectors; i++) {
            int64_t left = is_full ? LANES : queries[row].keys - block->first_key - i * LANES;
            vf weight = vf_exp2_weight((block->scores[row][i] - max[row]) * scale);
            total += vf_keep_first(weight, left, 0);
            weight = vf_keep_first(weight * block->value_scales[i], left, 0);
            square = vf_fma(weight, weight, square);
            block->scores[row][i] = weight;
        }
        totals[row] = total;
        squares[row] = square;
    }
    for (int64_t row = 0; row < rows; row++) {
        float scale = length_scale(squares[row]);
        struct shares shares = merge_max(&queries[row], max[row]);
        queries[row].total = merge_sums(queries[row].total, totals[row], shares);
        block->shares[row] = (struct shares){shares.old, shares.new * scale};
        factors[row] = 1 / scale;
    }
    for (int64_t row = 0; row < rows; row++)
        encode((word *)block->weights[row], block->scores[row], vectors, factors[row]);
}

INLINE void mix(int rows, const struct block *block, struct query *queries) {
    int64_t steps = ceil_div(block->keys, WORD_VALUES);
    for (int64_t dim = 0; dim < block->layout.padded_dim; dim += PANEL) {
        struct tile tile;
        tile_clear(&tile, rows);
        int64_t values = block->layout.values + dim * PAGE_STEPS;
        for (int64_t first = 0; first < steps; first += PAGE_STEPS) {
            const word *weights = (const word *)block->weights + first;
            for (int64_t step = 0, end = MIN(steps - first, PAGE_STEPS); step < end; step++)
                page_step(&tile, rows, weights + step, BLOCK_STEPS, block, first / PAGE_STEPS,
                          values + step * PANEL);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            struct shares shares = block->shares[row];
            UNROLLED for (int side = 0; side < 2; side++) {
                vf *out = &queries[row].out[dim / LANES + side];
                *out = merge_sums(*out, tile_sum(&tile, row, side), shares);
            }
        }
    }
}

// Queries come in order of the keys that they see.
static void attend_block(struct block *block, const struct task_scratch *scratch, struct query *all,
                         int64_t count) {
    for (int64_t i = 0; i < BLOCK_VECTORS; i++)
        block->value_scales[i] = page_scales(block, VALUE_SCALES, i * LANES);
    for (int64_t first = 0, rows; first < count; first += rows) {
        struct query *queries = &all[first];
        int64_t fewest = queries[0].keys - block->first_key;
        rows = 1;
        if (fewest <= 0)
            continue;
        // A float32 weight of zero does not silence a NaN, so there a tile's rows see the same keys.
        while (rows < MIN(TILE_ROWS, count - first) &&
               (KERNEL_INT16 || fewest >= BLOCK_KEYS || queries[rows].keys == queries[0].keys))
            rows++;
        block->keys = MIN(queries[rows - 1].keys - block->first_key, BLOCK_KEYS);
        block->fetched = block->pages + (first + rows == count ? BLOCK_PAGES : 0);
        WITH_TILE_ROWS(score, rows, block, (const word *)scratch->encoded[first]);
        if (fewest >= BLOCK_KEYS)
            weigh(block, queries, rows, true);
        else
            weigh(block, queries, rows, false);
        WITH_TILE_ROWS(mix, rows, block, queries);
    }
}

// Some rows of one span, on heads that share their keys.
struct task {
    const struct attending *job;
    struct task_scratch *scratch;
    struct row_run run;
    int64_t first_head, count;
    int64_t keys; // that the last query sees
};

// Among all rows and heads.
INLINE int64_t query_index(const struct task *task, int64_t i) {
    const struct attending *job = task->job;
    return (task->run.row + i / job->task_heads) * job->layout->shape.heads + task->first_head +
           i % job->task_heads;
}

INLINE int64_t head_vectors(const struct attending *job) {
    return page_layout_of(&job->layout->shape).padded_dim / LANES;
}

static void load_queries(struct task *task) {
    const struct attending *job = task->job;
    const struct span *span = task->run.span;
    int64_t dim = job->layout->shape.head_dim;
    for (int64_t i = 0; i < task->count; i++) {
        struct query *query = &task->scratch->queries[0][i];
        load_head(query->out, job->queries + query_index(task, i) * dim, dim);
        query->scale = encode_by_length((word *)task->scratch->encoded[i], query->out, head_vectors(job)) *
                       (LOG2_E / sqrtf((float)dim));
        query->keys = task->keys =
            span->keys ? span->keys : span->first_key + task->run.in_span + i / job->task_heads + 1;
    }
}

static void attend_stretch(const struct task *task, struct query *queries, int64_t first_key) {
    const struct attention_layout *layout = task->job->layout;
    for (int64_t i = 0; i < task->count; i++) {
        queries[i].scale = task->scratch->queries[0][i].scale;
        queries[i].keys = task->scratch->queries[0][i].keys;
        queries[i].max = -INFINITY;
        queries[i].total = (vf){0};
        memset(queries[i].out, 0, head_vectors(task->job) * sizeof(vf));
    }
    struct block block;
    block.layout = page_layout_of(&layout->shape);
    int64_t end = MIN(first_key + STRETCH_KEYS, task->keys), head = task->first_head / task->job->group;
    for (block.first_key = first_key; block.first_key < end; block.first_key += BLOCK_KEYS) {
        for (int64_t i = 0; i < 2 * BLOCK_PAGES; i++) {
            int64_t page = MIN(block.first_key + i * PAGE_TOKENS, task->keys - 1) / PAGE_TOKENS;
            block.pages[i] = page_head(&layout->cache, &block.layout, task->run.span->pages[page], head);
        }
        attend_block(&block, task->scratch, queries, task->count);
    }
}

static void merge_stretch(const struct attending *job, struct query *query, const struct query *stretch) {
    struct shares shares = merge_max(query, stretch->max);
    query->total = merge_sums(query->total, stretch->total, shares);
    for (int64_t i = 0; i < head_vectors(job); i++)
        query->out[i] = merge_sums(query->out[i], stretch->out[i], shares);
}

static void write_output(const struct attending *job, const struct query *query, int64_t index) {
    int64_t dim = job->layout->shape.head_dim;
    move_values(job->out + index * dim, (const float *)query->out, dim, 1 / vf_sum(query->total), false);
}

static void attend_task(const void *context, int64_t index, int thread) {
    const struct attending *job = context;
    // Late rows see the most keys, so they go first. Spans that share pages read them one after another.
    struct task task = {job, thread_scratch(job->cpu, thread),
                        .run = find_run(job->layout, job->task_rows, job->runs - 1 - index % job->runs)};
    int64_t heads = job->layout->shape.heads, head = index / job->runs * job->task_heads;
    int64_t stretch = head / heads;
    task.first_head = head % heads;
    task.count = task.run.rows * job->task_heads;
    load_queries(&task);

    struct query *queries = task.scratch->queries[0], *next = task.scratch->queries[1];
    attend_stretch(&task, queries, stretch * STRETCH_KEYS);
    for (int64_t first = STRETCH_KEYS; !job->parts && first < task.keys; first += STRETCH_KEYS) {
        attend_stretch(&task, next, first);
        for (int64_t i = 0; i < task.count; i++)
            if (first < queries[i].keys)
                merge_stretch(job, &queries[i], &next[i]);
    }
    for (int64_t i = 0; i < task.count; i++) {
        if (job->parts)
            job->parts[stretch * job->rows * heads + query_index(&task, i)] = queries[i];
        else
            write_output(job, &queries[i], query_index(&task, i));
    }
}

static void merge_parts(const void *context, int64_t index) {
    const struct attending *job = context;
    struct query *query = &job->parts[index];
    for (int64_t stretch = 1; stretch * STRETCH_KEYS < query->keys; stretch++)
        merge_stretch(job, query, query + stretch * job->rows * job->layout->shape.heads);
    write_output(job, query, index);
}

// A task takes heads that share their keys: all of them, unless that leaves threads idle even when the
// stretches are shared out. Returns the number of tasks.
static int64_t plan_tasks(struct attending *job) {
    int64_t heads = job->layout->shape.heads, threads = pool_threads(job->cpu->pool);
    int64_t part_bytes = job->stretches * job->rows * heads * (int64_t)sizeof(struct query);
    bool may_split = threads > 1 && job->stretches > 1 && part_bytes <= SHARED_SCRATCH_BYTES;
    for (job->task_heads = MIN(job->group, TASK_QUERIES);; job->task_heads--) {
        job->task_rows = TASK_QUERIES / job->task_heads;
        job->runs = count_runs(job->layout, job->task_rows);
        int64_t tasks = job->runs * heads / job->task_heads;
        job->parts = may_split && tasks < TASKS_PER_THREAD * threads ? shared_scratch(job->cpu) : NULL;
        tasks *= job->parts ? job->stretches : 1;
        if (job->group % job->task_heads == 0 && (tasks >= threads || job->task_heads == 1))
            return tasks;
    }
}

void cpu_attend(struct backend *backend, const struct attention_layout *layout, float *out,
                const float *queries) {
    const struct head_shape *shape = &layout->shape;
    struct attending job = {cpu_of(backend), layout, out, queries, .group = shape->heads / shape->kv_heads};
    for (const struct span *span = layout->spans; span < layout->spans + layout->span_count; span++) {
        int64_t keys = span->keys ? span->keys : span->first_key + span->rows;
        job.rows += span->rows;
        job.stretches = MAX(job.stretches, ceil_div(keys, STRETCH_KEYS));
    }
    int64_t tasks = plan_tasks(&job);
    pool_run(job.cpu->pool, tasks, attend_task, &job);
    if (job.parts)
        cpu_for_each_row(backend, job.rows * shape->heads, job.stretches * shape->head_dim, merge_parts,
                         &job);
}
