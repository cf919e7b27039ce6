// Attention's gradient, in memory that does not grow with the number of keys.
//
// It takes two sweeps, so that every sum has one owner. In the first a task owns some queries, meets their
// keys a block at a time, and leaves each query's gradient and softmax. In the second a task owns some keys,
// and meets the queries that see them. The two are mirror images. A token is two vectors: a key and its
// value, or a query and its output's gradient. The first vectors' product is a score, and the second ones'
// is the gradient of that score's weight.

#include "ops/cpu/kernels/backward.h"
#include "ops/cpu/kernels/page.h"

enum {
    OWNERS = 96 * WORD_VALUES, // of a task: whole pages and whole tiles
    BLOCK_STEPS = 64,
    BLOCK_TOKENS = BLOCK_STEPS * WORD_VALUES,
    BLOCK_VECTORS = BLOCK_TOKENS / LANES,
    HEAD_STEPS = OPS_MAX_HEAD_DIM / WORD_VALUES,
    TOKEN_VECTORS = 2 * HEAD_STEPS / LANES + 1, // the odd one spreads tokens over the cache's sets
    SECOND = HEAD_STEPS / LANES,                // where a token's second vector starts
    WEIGHTS_LENGTH = 5780, // with its rounding, times sqrt(BLOCK_TOKENS) times 2^15 is below 2^31
    DOUT_LENGTH = 23000,   // likewise times sqrt(OPS_MAX_HEAD_DIM) times VALUE_LIMIT
    BATCH_SPANS = 64,
    BATCH_ROWS = 4096,
};

// A query's weight for a key is 2^(score - max) * inverse_total.
struct softmax {
    float max, inverse_total;
    float mean; // of the weights' gradients, under the weights
};

// Some spans, whose `rows` count queries: each row has `group` of them for each KV head.
struct batch {
    const struct cpu *cpu;
    const struct attend_backward_args *args;
    struct attention_layout layout;
    struct page_layout page;
    int64_t group, first_row, runs;
    struct softmax *softmaxes; // [kv_heads][queries]
    int64_t queries;
    float root; // 1 / sqrt(head_dim)
};

// Encoded tokens, one after another.
struct tokens {
    vi (*words)[TOKEN_VECTORS];
    float *scales[2];
};

// The tokens that the owners meet, with each of their two vectors as the panels of two products.
struct block {
    vi across[2][BLOCK_VECTORS * HEAD_STEPS]; // a step is a dimension, an output a token
    vi along[2][HEAD_VECTORS * BLOCK_STEPS];  // a step is a token, an output a dimension
    vf scales[2][BLOCK_VECTORS];
    vf maxes[BLOCK_VECTORS], means[BLOCK_VECTORS]; // of queries
};

struct task {
    vi owners[OWNERS][TOKEN_VECTORS];
    vf gradients[OWNERS][2 * HEAD_VECTORS + 1]; // of an owner's two vectors
    vf totals[OWNERS];                          // of a query's weights so far, lane by lane
    float scales[2][OWNERS];
    struct block block;
    vi staged[PAGE_TOKENS][TOKEN_VECTORS];
    // One tile of owners against the block. These become the weights of the block's two vectors.
    vf products[2][TILE_ROWS][BLOCK_VECTORS];
    vi weights[TILE_ROWS][BLOCK_STEPS / LANES];
    const struct batch *batch;
    const struct span *span;
    int64_t head, first_query; // the span's, in the batch
};
static_assert(sizeof(struct task) <= THREAD_SCRATCH_BYTES, "a task fits");

// Queries are counted from the span's first.
INLINE int64_t keys_seen(const struct batch *batch, const struct span *span, int64_t query) {
    return span->keys ? span->keys : span->first_key + query / batch->group + 1;
}

INLINE int64_t first_seeing(const struct task *task, int64_t key) {
    return task->span->keys ? 0 : MAX(key - task->span->first_key, 0) * task->batch->group;
}

INLINE int64_t query_offset(const struct task *task, int64_t query) {
    const struct batch *batch = task->batch;
    int64_t row = batch->first_row + (task->first_query + query) / batch->group;
    return (row * batch->layout.shape.heads + task->head * batch->group + query % batch->group) *
           batch->layout.shape.head_dim;
}

INLINE struct softmax *softmax_of(const struct task *task, int64_t query) {
    return task->batch->softmaxes + task->head * task->batch->queries + task->first_query + query;
}

// Tokens from `count` to `end` become zeros.
static void pad_tokens(const struct task *task, struct tokens to, int64_t count, int64_t end) {
    for (int64_t i = count; i < end; i++) {
        for (int part = 0; part < 2; part++) {
            memset(to.words[i] + part * SECOND, 0, task->batch->page.padded_dim / WORD_VALUES * sizeof(word));
            to.scales[part][i] = 0;
        }
    }
}

// A query is encoded as `attend` does it, and its scale makes scores powers of two.
static void load_queries(const struct task *task, struct tokens to, int64_t first, int64_t count) {
    const struct batch *batch = task->batch;
    int64_t dim = batch->layout.shape.head_dim, vectors = batch->page.padded_dim / LANES;
    for (int64_t i = 0; i < count; i++) {
        int64_t offset = query_offset(task, first + i), ahead = query_offset(task, first + i + 4);
        for (int64_t j = 0; j < dim; j += 16) {
            __builtin_prefetch(batch->args->queries + ahead + j);
            __builtin_prefetch(batch->args->dout + ahead + j);
        }
        vf query[HEAD_VECTORS], dout[HEAD_VECTORS];
        load_head(query, batch->args->queries + offset, dim);
        load_head(dout, batch->args->dout + offset, dim);
        to.scales[0][i] = encode_by_length((word *)to.words[i], query, vectors) * (LOG2_E * batch->root);
        to.scales[1][i] = encode_gradient((word *)(to.words[i] + SECOND), dout, vectors, DOUT_LENGTH);
    }
}

// Reads a whole page, whose first slot has the place `first`, with the bits that the cache holds.
static void load_page(const struct task *task, struct tokens to, int64_t first) {
    const struct page_layout layout = task->batch->page;
    const word *page =
        page_head(&task->batch->layout.cache, &layout, task->span->pages[first / PAGE_TOKENS], task->head);
    memcpy(to.scales[0], page + KEY_SCALES, PAGE_TOKENS * sizeof(float));
    memcpy(to.scales[1], page + VALUE_SCALES, PAGE_TOKENS * sizeof(float));
    for (int64_t slot = 0; slot < PAGE_TOKENS; slot += LANES) {
        const vi *keys = (const vi *)(page + KEYS + slot / PANEL * PANEL * layout.key_steps + slot % PANEL);
        for (int64_t step = 0; step < layout.padded_dim / WORD_VALUES; step += LANES) {
            vi square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = step + i < layout.key_steps ? keys[2 * (step + i)] : (vi){0};
            transpose_square(to.words[slot] + step / LANES, TOKEN_VECTORS, square, 1);
        }
    }
    const vi *values = (const vi *)(page + layout.values);
    for (int64_t panel = 0; panel < layout.padded_dim / PANEL; panel++) {
        for (int64_t slot = 0; slot < PAGE_TOKENS; slot += WORD_VALUES, values += 2) {
            vi *value = to.words[slot] + SECOND + panel * 2 / WORD_VALUES;
            if (KERNEL_INT16) {
                value[0] = (vi)vi_narrow((vi)((vu)values[0] << 16) >> 16, (vi)((vu)values[1] << 16) >> 16);
                value[TOKEN_VECTORS] = (vi)vi_narrow(values[0] >> 16, values[1] >> 16);
            } else {
                memcpy(value, values, 2 * sizeof(vi));
            }
        }
    }
}

// Lays a page's worth of staged tokens out at `first` in the block. Only `mixed` vectors are summed along.
static void lay_out(struct task *task, int64_t first, int mixed) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), may_alias));
    int64_t dim = task->batch->page.padded_dim, steps = dim / WORD_VALUES;
    for (int part = 0; part < 2; part++) {
        for (int64_t i = 0, at = first; i < PAGE_TOKENS; i += LANES, at += LANES)
            for (int64_t step = 0; step < steps; step += LANES)
                transpose_square(task->block.across[part] + 2 * (at / PANEL * steps + step) + at / LANES % 2,
                                 2, task->staged[i] + part * SECOND + step / LANES, TOKEN_VECTORS);
        for (int64_t i = 0; part < mixed && i < PAGE_TOKENS; i += WORD_VALUES) {
            const vi *token = task->staged[i] + part * SECOND;
            vi *along = task->block.along[part] + 2 * ((first + i) / WORD_VALUES);
            for (int64_t j = 0; j < dim / LANES; j++)
                along[(j >> 1) * 2 * BLOCK_STEPS + (j & 1)] =
                    KERNEL_INT16
                        ? pair_up(__builtin_convertvector(((const halves *)token)[j], vi),
                                  __builtin_convertvector(((const halves *)(token + TOKEN_VECTORS))[j], vi))
                        : token[j];
        }
    }
}

// A query's inverse total is folded into its second vector and its mean.
static void load_block(struct task *task, int64_t first, int64_t count, bool of_queries) {
    struct block *block = &task->block;
    for (int64_t done = 0; done < count; done += PAGE_TOKENS) {
        struct tokens to = {task->staged,
                            {(float *)block->scales[0] + done, (float *)block->scales[1] + done}};
        if (of_queries)
            load_queries(task, to, first + done, MIN(count - done, PAGE_TOKENS));
        else
            load_page(task, to, first + done);
        pad_tokens(task, to, count - done, PAGE_TOKENS);
        lay_out(task, done, of_queries ? 2 : 1);
    }
    for (int64_t i = 0; of_queries && i < round_up(count, PANEL); i++) {
        struct softmax softmax = i < count ? *softmax_of(task, first + i) : (struct softmax){};
        ((float *)block->scales[1])[i] *= softmax.inverse_total;
        ((float *)block->maxes)[i] = softmax.max;
        ((float *)block->means)[i] = softmax.mean * softmax.inverse_total;
    }
}

// Both products of a tile of owners with the block's first tokens. A score has the same bits in both sweeps.
static void multiply_across(struct task *task, int64_t owner, int64_t vectors) {
    int64_t steps = task->batch->page.key_steps, padded = task->batch->page.padded_dim / WORD_VALUES;
    for (int part = 0; part < 2; part++) {
        const word *left = (const word *)(task->owners[owner] + part * SECOND);
        const float *scales = task->scales[part] + owner;
        for (int64_t i = 0; i < vectors; i += 2) {
            struct tile tile;
            tile_clear(&tile, TILE_ROWS);
            const vi *right = task->block.across[part] + i * padded;
            for (int64_t step = 0; step < steps; step++)
                tile_step(&tile, TILE_ROWS, left + step, TOKEN_VECTORS * LANES, right + 2 * step);
            UNROLLED for (int j = 0; j < 2 * TILE_ROWS; j++) {
                task->products[part][j / 2][i + j % 2] =
                    tile_sum(&tile, j / 2, j % 2) * (task->block.scales[part][i + j % 2] * scales[j / 2]);
            }
        }
    }
}

// Adds one vector of the block's tokens, weighted by the products, to that vector's gradient in each owner.
static void multiply_along(struct task *task, int64_t owner, int64_t vectors, int part) {
    float scales[TILE_ROWS];
    for (int row = 0; row < TILE_ROWS; row++)
        scales[row] = gradient_scale(task->products[part][row], vectors, WEIGHTS_LENGTH);
    for (int row = 0; row < TILE_ROWS; row++)
        encode((word *)task->weights[row], task->products[part][row], vectors, 1 / scales[row]);
    int64_t steps = vectors * LANES / WORD_VALUES;
    for (int64_t i = 0; i < task->batch->page.padded_dim / LANES; i += 2) {
        struct tile tile;
        tile_clear(&tile, TILE_ROWS);
        const vi *right = task->block.along[part] + i * BLOCK_STEPS;
        for (int64_t step = 0; step < steps; step++)
            tile_step(&tile, TILE_ROWS, (const word *)task->weights + step, BLOCK_STEPS, right + 2 * step);
        UNROLLED for (int j = 0; j < 2 * TILE_ROWS; j++) {
            vf *sum = &task->gradients[owner + j / 2][part * HEAD_VECTORS + i + j % 2];
            *sum = vf_fma(tile_sum(&tile, j / 2, j % 2), vf_splat(scales[j / 2]), *sum);
        }
    }
}

static void fill(vf *values, int64_t first, int64_t end, float value) {
    for (int64_t i = MAX(first, 0); i < end; i++)
        ((float *)values)[i] = value;
}

static void begin_owners(struct task *task, struct tokens owners, int64_t count) {
    pad_tokens(task, owners, count, round_up(count, TILE_ROWS));
    for (int64_t i = 0; i < round_up(count, TILE_ROWS); i++)
        for (int part = 0; part < 2; part++)
            memset(task->gradients[i] + part * HEAD_VECTORS, 0, task->batch->page.padded_dim * sizeof(float));
}

// Weighs the keys for a tile of queries, against each query's largest score so far.
static void weigh_keys(struct task *task, int64_t owner, int64_t vectors, struct softmax *softmaxes,
                       const int64_t *seen) {
    for (int row = 0; row < TILE_ROWS; row++) {
        vf *scores = task->products[0][row], even = vf_splat(softmaxes[row].max), odd = even;
        fill(scores, seen[row], vectors * LANES, -INFINITY);
        for (int64_t i = 0; i < vectors; i += 2) {
            even = vf_max(even, scores[i]);
            odd = vf_max(odd, scores[i + 1]);
        }
        float max = vf_largest(vf_max(even, odd));
        if (max > softmaxes[row].max) {
            vf share = vf_exp2(vf_splat(softmaxes[row].max - max));
            task->totals[owner + row] *= share;
            for (int64_t i = 0; i < task->batch->page.padded_dim / LANES; i++)
                task->gradients[owner + row][i] *= share;
            softmaxes[row].max = max;
        }
    }
    for (int row = 0; row < TILE_ROWS; row++) {
        vf *scores = task->products[0][row], *dweights = task->products[1][row], total = {};
        float max = softmaxes[row].max, mean = softmaxes[row].mean;
        for (int64_t i = 0; i < vectors; i++) {
            vf weight = vf_exp2_weight(scores[i] - max);
            total += weight;
            scores[i] = weight * ((dweights[i] - mean) * task->block.scales[0][i]);
        }
        task->totals[owner + row] += total;
        fill(scores, seen[row], vectors * LANES, 0);
    }
}

static void query_task(const void *context, int64_t index, int thread) {
    const struct batch *batch = context;
    const struct attend_backward_args *args = batch->args;
    struct task *task = thread_scratch(batch->cpu, thread);
    struct row_run run = find_run(&batch->layout, OWNERS, batch->runs - 1 - index % batch->runs);
    task->batch = batch;
    task->span = run.span;
    task->head = index / batch->runs;
    task->first_query = run.row - run.in_span;
    struct tokens owners = {task->owners, {task->scales[0], task->scales[1]}};
    load_queries(task, owners, run.in_span, run.rows);
    begin_owners(task, owners, run.rows);

    struct softmax softmaxes[OWNERS];
    int64_t keys[OWNERS] = {}, dim = batch->layout.shape.head_dim;
    for (int64_t i = 0; i < round_up(run.rows, TILE_ROWS); i++) {
        int64_t query = run.in_span + MIN(i, run.rows - 1), offset = query_offset(task, query);
        softmaxes[i] =
            (struct softmax){-INFINITY, 0, dot_product(args->dout + offset, args->out + offset, dim)};
        keys[i] = keys_seen(batch, run.span, query);
        task->totals[i] = (vf){0};
    }
    int64_t most = keys_seen(batch, run.span, run.in_span + run.rows - 1);
    for (int64_t first = 0; first < most; first += BLOCK_TOKENS) {
        load_block(task, first, MIN(most - first, BLOCK_TOKENS), false);
        for (int64_t owner = 0; owner < run.rows; owner += TILE_ROWS) {
            int64_t seen[TILE_ROWS];
            for (int row = 0; row < TILE_ROWS; row++)
                seen[row] = MIN(keys[owner + row] - first, BLOCK_TOKENS);
            if (seen[TILE_ROWS - 1] <= 0)
                continue;
            int64_t vectors = round_up(seen[TILE_ROWS - 1], PANEL) / LANES;
            multiply_across(task, owner, vectors);
            weigh_keys(task, owner, vectors, softmaxes + owner, seen);
            multiply_along(task, owner, vectors, 0);
        }
    }
    for (int64_t i = 0; i < run.rows; i++) {
        softmaxes[i].inverse_total = 1 / vf_sum(task->totals[i]);
        *softmax_of(task, run.in_span + i) = softmaxes[i];
        move_values(args->dqueries + query_offset(task, run.in_span + i), (const float *)task->gradients[i],
                    dim, softmaxes[i].inverse_total * batch->root, false);
    }
}

// Weighs the block's queries, which start at `first`, for a tile of keys that starts at the place `key`.
static void weigh_queries(struct task *task, int64_t key, int64_t first, int64_t vectors) {
    const struct block *block = &task->block;
    for (int row = 0; row < TILE_ROWS; row++) {
        vf *scores = task->products[0][row], *dweights = task->products[1][row];
        for (int64_t i = 0; i < vectors; i++) {
            vf weight = vf_exp2_weight(scores[i] - block->maxes[i]);
            scores[i] = weight * ((dweights[i] - block->means[i]) * block->scales[0][i]);
            dweights[i] = weight * block->scales[1][i];
        }
        int64_t blind = MIN(first_seeing(task, key + row) - first, vectors * LANES);
        fill(scores, 0, blind, 0);
        fill(dweights, 0, blind, 0);
    }
}

static void sweep_keys(struct task *task, int64_t first_key, int64_t keys) {
    const struct batch *batch = task->batch;
    for (int64_t i = 0; i < keys; i += PAGE_TOKENS)
        load_page(task, (struct tokens){task->owners + i, {task->scales[0] + i, task->scales[1] + i}},
                  first_key + i);
    begin_owners(task, (struct tokens){task->owners, {task->scales[0], task->scales[1]}}, keys);
    for (int64_t first = first_seeing(task, first_key); first < task->span->rows; first += BLOCK_TOKENS) {
        int64_t count = MIN(task->span->rows - first, BLOCK_TOKENS), vectors = round_up(count, PANEL) / LANES;
        int64_t seen = MIN(keys, keys_seen(batch, task->span, first + count - 1) - first_key);
        load_block(task, first, count, true);
        for (int64_t owner = 0; owner < seen; owner += TILE_ROWS) {
            multiply_across(task, owner, vectors);
            weigh_queries(task, first_key + owner, first, vectors);
            multiply_along(task, owner, vectors, 0);
            multiply_along(task, owner, vectors, 1);
        }
    }
    const struct head_shape *shape = &batch->layout.shape;
    int64_t dim = shape->head_dim;
    for (int64_t i = 0; i < keys; i++) {
        float *dkey = slot_gradient(batch->args->dcache, shape, task->span, first_key + i) + task->head * dim;
        move_values(dkey, (const float *)task->gradients[i], dim, 1 / LOG2_E, true);
        move_values(dkey + shape->kv_heads * dim, (const float *)(task->gradients[i] + HEAD_VECTORS), dim, 1,
                    true);
    }
}

// A task has the same places in every span, so it alone adds to a page that spans share, in their order.
static void key_task(const void *context, int64_t index, int thread) {
    const struct batch *batch = context;
    struct task *task = thread_scratch(batch->cpu, thread);
    int64_t first_key = index / batch->layout.shape.kv_heads * OWNERS;
    task->batch = batch;
    task->head = index % batch->layout.shape.kv_heads;
    task->first_query = 0;
    for (int64_t i = 0; i < batch->layout.span_count; i++) {
        task->span = &batch->layout.spans[i];
        int64_t keys = keys_seen(batch, task->span, task->span->rows - 1) - first_key;
        if (keys > 0)
            sweep_keys(task, first_key, MIN(keys, OWNERS));
        task->first_query += task->span->rows;
    }
}

static void run_batch(struct batch *batch) {
    int64_t kv_heads = batch->layout.shape.kv_heads, keys = 0;
    for (int64_t i = 0; i < batch->layout.span_count; i++)
        keys = MAX(keys, keys_seen(batch, &batch->layout.spans[i], batch->layout.spans[i].rows - 1));
    batch->runs = count_runs(&batch->layout, OWNERS);
    pool_run(batch->cpu->pool, batch->runs * kv_heads, query_task, batch);
    pool_run(batch->cpu->pool, ceil_div(keys, OWNERS) * kv_heads, key_task, batch);
    batch->first_row += batch->queries / batch->group;
    batch->queries = batch->layout.span_count = 0;
}

void cpu_attend_backward(struct backend *backend, const struct attention_layout *layout,
                         const struct attend_backward_args *args) {
    const struct head_shape *shape = &layout->shape;
    struct span spans[BATCH_SPANS];
    struct batch batch = {cpu_of(backend),
                          args,
                          {*shape, layout->cache, .spans = spans},
                          page_layout_of(shape),
                          shape->heads / shape->kv_heads,
                          .softmaxes = shared_scratch(cpu_of(backend)),
                          .root = 1 / sqrtf((float)shape->head_dim)};
    int64_t fit = MIN(BATCH_ROWS, SHARED_SCRATCH_BYTES / (shape->heads * (int64_t)sizeof(struct softmax)));
    for (int64_t i = 0; i < layout->span_count; i++) {
        const struct span *span = &layout->spans[i];
        for (int64_t done = 0, rows; done < span->rows; done += rows) {
            rows = MIN(span->rows - done, fit - batch.queries / batch.group);
            spans[batch.layout.span_count++] =
                (struct span){rows * batch.group, span->first_key + done, span->keys, span->pages};
            batch.queries += rows * batch.group;
            if (batch.layout.span_count == BATCH_SPANS || batch.queries == fit * batch.group)
                run_batch(&batch);
        }
    }
    run_batch(&batch);
}
