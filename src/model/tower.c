#include "model/tower.h"

#include <math.h>
#include <stdlib.h>

#include "model/tower_job.h"

enum {
    CPU_BLOCK_ROWS = 512,
    DEVICE_BLOCK_ROWS = 16384,
};

static int64_t patch_values(const struct tower_config *config) {
    return (int64_t)3 * config->temporal_patch * config->patch * config->patch;
}

static int64_t window_rows(const struct tower_config *config) {
    return tower_token_rows(config) * config->window_tokens * config->window_tokens;
}

static void plan(struct tower_job *job, const struct tower_config *config, const struct ops *ops,
                 struct token_grid grid) {
    int64_t most_rows = ops->is_device ? DEVICE_BLOCK_ROWS : CPU_BLOCK_ROWS;
    job->order.grid = grid;
    job->slice_rows = tower_token_rows(config) * grid.height * grid.width;
    job->group_slices = MAX(MIN(most_rows / job->slice_rows, grid.time), 1);
    int64_t rows = job->group_slices * job->slice_rows;
    int side = config->window_tokens;
    int64_t windows = side ? ceil_div(grid.height, side) * ceil_div(grid.width, side) : 1;
    job->extent = (struct tower_extent){
        .group_rows = rows,
        .block_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), tower_token_rows(config)),
        .pages = job->group_slices * (job->slice_rows / PAGE_TOKENS + windows),
    };
}

struct tower_extent tower_largest_extent(const struct tower_config *config, const struct ops *ops,
                                         int64_t slice_tokens, int64_t tokens) {
    // One line of tokens has the most windows, and slices of one token make the fullest blocks.
    struct tower_job line = {}, dots = {};
    plan(&line, config, ops, (struct token_grid){1, 1, (int)slice_tokens});
    plan(&dots, config, ops, (struct token_grid){(int)tokens, 1, 1});
    return (struct tower_extent){
        MAX(line.extent.group_rows, dots.extent.group_rows),
        MAX(line.extent.block_rows, dots.extent.block_rows + tower_token_rows(config)),
        MAX(line.extent.pages, dots.extent.pages)};
}

static int64_t place_buffers(struct tower_job *job, const struct model_config *model, const struct ops *ops) {
    const struct tower_config *config = &model->tower;
    struct head_shape shape = tower_head_shape(config);
    struct buffers buffers = {job->memory, 0};
    int64_t rows = job->extent.group_rows, block = job->extent.block_rows, hidden = config->hidden;
    job->buffers.stream = buffers_take_floats(&buffers, rows, hidden);
    job->buffers.queries = buffers_take_floats(&buffers, rows, hidden);
    job->buffers.rotation = buffers_take_floats(&buffers, rows, shape.head_dim);
    job->cache.page_stride = ops_page_bytes(ops, &shape);
    job->cache.base = buffers_take(&buffers, job->extent.pages * job->cache.page_stride);
    job->buffers.normed = buffers_take_floats(&buffers, block, hidden);
    job->buffers.qkv = buffers_take_floats(&buffers, block, 3 * hidden);
    job->buffers.attended = buffers_take_floats(&buffers, block, hidden);
    job->buffers.inner =
        buffers_take_floats(&buffers, block, MAX(MAX(config->mlp_hidden, hidden), patch_values(config)));
    job->merged = buffers_take_floats(&buffers, block / tower_token_rows(config), model->decoder.hidden);
    int64_t widest = MAX(MAX(3 * hidden, 2 * config->mlp_hidden), model->decoder.hidden);
    lora_place_buffers(&job->lora, &buffers, block, block * widest);
    return buffers.bytes;
}

int64_t tower_extent_bytes(const struct model_config *config, const struct ops *ops,
                           struct tower_extent extent) {
    return place_buffers(&(struct tower_job){.extent = extent}, config, ops);
}

int64_t tower_job_bytes(const struct model_config *config, const struct ops *ops, struct token_grid grid) {
    struct tower_job job = {};
    plan(&job, &config->tower, ops, grid);
    return place_buffers(&job, config, ops);
}

struct tower_job *tower_job_create(const struct model *model, struct token_grid grid, float *features,
                                   struct error *err) {
    const struct tower_config *config = &model->config.tower;
    const struct ops *ops = model->backend->ops;
    struct tower_job *job = calloc(1, sizeof *job);
    if (job) {
        job->model = model;
        job->features = features;
        plan(job, config, ops, grid);
        job->memory = ops->alloc(model->backend, tower_job_bytes(&model->config, ops, grid));
        job->pages = arena_alloc(&job->arena, job->extent.pages, sizeof *job->pages);
        job->adapters = arena_alloc(&job->arena, job->extent.block_rows, sizeof(struct adapter *));
        job->lora.changes = arena_alloc(&job->arena, job->extent.block_rows, sizeof *job->lora.changes);
        job->spans = arena_alloc(&job->arena, job->extent.block_rows, sizeof *job->spans);
        job->indices = arena_alloc(&job->arena, job->extent.block_rows, sizeof *job->indices);
        job->shares = arena_alloc(&job->arena, job->extent.block_rows, sizeof *job->shares);
        job->places = arena_alloc(&job->arena, job->extent.block_rows, sizeof *job->places);
        job->corners =
            arena_alloc(&job->arena, job->extent.block_rows * config->temporal_patch, sizeof(uint8_t *));
    }
    if (!job || !job->memory || !job->pages || !job->adapters || !job->lora.changes || !job->spans ||
        !job->indices || !job->shares || !job->places || !job->corners ||
        !patch_order_init(&job->order, config, grid)) {
        tower_job_destroy(job);
        (void)fail_memory(err);
        return NULL;
    }
    place_buffers(job, &model->config, ops);
    for (int32_t page = 0; page < job->extent.pages; page++)
        job->pages[page] = page;
    return job;
}

void tower_job_destroy(struct tower_job *job) {
    if (!job)
        return;
    job->model->backend->ops->free(job->model->backend, job->memory);
    patch_order_free(&job->order);
    arena_free(&job->arena);
    free(job);
}

// The current block's, in the order.
static int64_t first_token(const struct tower_job *job) {
    return (job->first_slice * job->slice_rows + job->first_row) /
           tower_token_rows(&job->model->config.tower);
}

struct layer_buffers tower_block_buffers(const struct tower_job *job) {
    const struct tower_config *config = &job->model->config.tower;
    struct layer_buffers buffers = job->buffers;
    buffers.stream += job->first_row * config->hidden;
    buffers.queries += job->first_row * config->hidden;
    buffers.rotation += job->first_row * tower_head_shape(config).head_dim;
    return buffers;
}

void tower_locate_block(struct tower_job *job) {
    const struct tower_config *config = &job->model->config.tower;
    struct backend *backend = job->model->backend;
    int64_t rows = tower_block_rows(job);

    // Half of the pairs turn with the patch's row and half with its column, at the same frequencies.
    int half = tower_head_shape(config).head_dim / 4;
    float frequency[OPS_MAX_HEAD_DIM / 2];
    uint8_t axis[OPS_MAX_HEAD_DIM / 2];
    for (int j = 0; j < 2 * half; j++) {
        frequency[j] = 1 / powf(config->rope_theta, (float)(j % half) / (float)half);
        axis[j] = j < half ? 1 : 2;
    }

    patch_locate(job->places, &job->order, config, first_token(job), rows / tower_token_rows(config));
    backend->ops->rotations(backend, tower_block_buffers(job).rotation, (const int32_t *)job->places, rows,
                            &(struct rope){2 * half, frequency, axis, 1});
}

void tower_load_patches(struct tower_job *job, const struct pixels *pixels) {
    struct patch_args patches = patch_sources(job->corners, pixels, &job->model->config.tower,
                                              (const int32_t *)job->places, tower_block_rows(job));
    patches.out = job->buffers.inner;
    job->model->backend->ops->load_patches(job->model->backend, &patches);
}

void tower_list_corner(struct tower_job *job, int corner) {
    for (int64_t i = 0, rows = tower_block_rows(job); i < rows; i++)
        patch_position_corner(&job->indices[i], &job->shares[i], &job->model->config.tower, job->order.grid,
                              job->places[i], corner);
}

// Keeps the stream, as it enters `layer`, for the backward pass.
static void save_block(const struct tower_job *job, int layer) {
    int64_t hidden = job->model->config.tower.hidden, stride = (job->model->config.tower.layers + 1) * hidden;
    if (job->saved)
        model_move(job->model, (struct move_args){job->saved + job->first_row * stride + layer * hidden,
                                                  tower_block_buffers(job).stream, stride, hidden,
                                                  .rows = tower_block_rows(job), .width = hidden});
}

static void embed_block(struct tower_job *job, const struct pixels *pixels, int64_t rows) {
    const struct model *model = job->model;
    int64_t hidden = model->config.tower.hidden;
    float *stream = tower_block_buffers(job).stream;
    tower_locate_block(job);
    tower_load_patches(job, pixels);
    rows_linear_floats(tower_rows(job, rows), stream, job->buffers.inner, &model->tower.patch);

    const float *positions = adapted_floats(job->adapter, &model->tower.positions);
    for (int corner = 0; positions && corner < 4; corner++) {
        tower_list_corner(job, corner);
        model_move(model,
                   (struct move_args){stream, positions, hidden, hidden, .from_index = job->indices,
                                      .scales = job->shares, .rows = rows, .width = hidden, .add = true});
    }
    save_block(job, 0);
}

struct attention_layout tower_block_attention(struct tower_job *job) {
    const struct tower_config *config = &job->model->config.tower;
    int64_t rows = tower_block_rows(job);
    bool is_windowed = config->is_windowed[job->layer];
    if (job->attention.is_repeated && is_windowed == job->is_attention_windowed)
        return job->attention;
    struct attention_layout layout = {tower_head_shape(config), job->cache, .spans = job->spans};
    const int32_t *pages = job->pages;
    for (int64_t start = 0, index = 0; start < job->first_row + rows; index++) {
        int64_t keys = is_windowed
                           ? job->order.window_tokens[index % job->order.windows] * tower_token_rows(config)
                           : job->slice_rows;
        int64_t first = MAX(start, job->first_row), end = MIN(start + keys, job->first_row + rows);
        if (first < end)
            job->spans[layout.span_count++] = (struct span){end - first, first - start, keys, pages};
        start += keys;
        pages += ceil_div(keys, PAGE_TOKENS);
    }
    job->attention = layout;
    job->attention.is_repeated = true;
    job->is_attention_windowed = is_windowed;
    return layout;
}

static void store_block(struct tower_job *job, int64_t rows) {
    struct layer_buffers buffers = tower_block_buffers(job);
    struct attention_layout attention = tower_block_attention(job);
    layer_store(tower_rows(job, rows), &buffers, &job->model->tower.layers[job->layer], &attention, NULL);
}

bool tower_norm_squares(struct tower_job *job, const struct merger *merger) {
    // Only rows of floats can be read, several at a time, as wider ones.
    bool is_narrow = merger->norm.width == merger->mlp.up.shape.inputs;
    rows_norm(tower_rows(job, tower_block_rows(job) * job->model->config.tower.hidden / merger->norm.width),
              job->buffers.normed, tower_block_buffers(job).stream, &merger->norm, is_narrow);
    return is_narrow;
}

void tower_list_tokens(struct tower_job *job) {
    int64_t tokens = tower_block_rows(job) / tower_token_rows(&job->model->config.tower);
    for (int64_t i = 0, first = first_token(job); i < tokens; i++)
        job->indices[i] = patch_output_row(&job->order, first + i);
}

// Writes one feature of the block's tokens, each in its place in the picture.
static void merge_block(struct tower_job *job, const struct merger *merger, int64_t feature, int64_t rows) {
    const struct model *model = job->model;
    int64_t tokens = rows / tower_token_rows(&model->config.tower), width = model->config.decoder.hidden;
    bool is_narrow = tower_norm_squares(job, merger);
    rows_product(tower_rows(job, tokens),
                 (struct linear_args){job->buffers.inner, job->buffers.normed, .matrix = &merger->mlp.up,
                                      .activation = ACTIVATION_GELU_ERF, .narrow_in = is_narrow,
                                      .narrow_out = true});
    rows_linear_floats(tower_rows(job, tokens), job->merged, job->buffers.inner, &merger->mlp.down);

    tower_list_tokens(job);
    model_move(model, (struct move_args){job->features + feature * width, job->merged,
                                         tower_feature_width(&model->config), width, .to_index = job->indices,
                                         .rows = tokens, .width = width});
}

enum activation tower_activation(const struct tower_config *config) {
    static const enum activation activations[] = {
        [TOWER_QUICK_GELU] = ACTIVATION_QUICK_GELU,
        [TOWER_GELU_TANH] = ACTIVATION_GELU_TANH,
        [TOWER_GELU_ERF] = ACTIVATION_GELU_ERF,
        [TOWER_SWIGLU] = ACTIVATION_SILU,
    };
    return activations[config->activation];
}

static void mix_block(struct tower_job *job, int64_t rows) {
    const struct model *model = job->model;
    const struct tower_config *config = &model->config.tower;
    const struct layer *layer = &model->tower.layers[job->layer];
    struct layer_buffers buffers = tower_block_buffers(job);
    struct attention_layout attention = tower_block_attention(job);
    layer_attend(tower_rows(job, rows), &buffers, layer, &attention);
    layer_mlp(tower_rows(job, rows), &buffers, layer, tower_activation(config));
    save_block(job, job->layer + 1);

    for (int tap = 0; tap < config->taps; tap++)
        if (config->tap_layer[tap] == job->layer)
            merge_block(job, &model->tower.taps[tap], 1 + tap, rows);
    if (job->layer == config->layers - 1)
        merge_block(job, &model->tower.merger, 0, rows);
}

// Operations for one row. The mergers are a few percent, and are left out.
static double row_cost(const struct tower_config *config, enum stage stage, int layer, int64_t slice_rows) {
    double hidden = config->hidden,
           inner = (config->activation == TOWER_SWIGLU ? 3.0 : 2.0) * config->mlp_hidden;
    double keys = (double)(config->is_windowed[layer] ? MIN(window_rows(config), slice_rows) : slice_rows);
    return stage == STAGE_EMBED
               ? 2 * hidden * (double)patch_values(config)
               : 2 * hidden * (stage == STAGE_STORE ? 3 * hidden : hidden + inner + 2 * keys);
}

double tower_cost(const struct tower_config *config, struct token_grid grid) {
    int64_t slice_rows = tower_token_rows(config) * grid.height * grid.width;
    double cost = row_cost(config, STAGE_EMBED, 0, slice_rows);
    for (int layer = 0; layer < config->layers; layer++)
        cost +=
            row_cost(config, STAGE_STORE, layer, slice_rows) + row_cost(config, STAGE_MIX, layer, slice_rows);
    return cost * (double)slice_rows * grid.time;
}

static double run_block(struct tower_job *job, const struct pixels *pixels) {
    const struct tower_config *config = &job->model->config.tower;
    int64_t group_rows = tower_group_rows(job), rows = tower_block_rows(job);
    double cost = (double)rows * row_cost(config, job->stage, job->layer, job->slice_rows);
    // The spans last from stage to stage when one block is the whole group.
    job->attention.is_repeated &= rows == group_rows && job->stage != STAGE_EMBED;
    if (job->stage == STAGE_EMBED)
        embed_block(job, pixels, rows);
    else if (job->stage == STAGE_STORE)
        store_block(job, rows);
    else
        mix_block(job, rows);

    job->first_row += rows;
    if (job->first_row < group_rows)
        return cost;
    job->first_row = 0;
    if (job->stage != STAGE_MIX) {
        job->stage++;
    } else if (++job->layer < config->layers) {
        job->stage = STAGE_STORE;
    } else {
        if (job->saved)
            job->saved += group_rows * (config->layers + 1) * config->hidden;
        job->first_slice += job->group_slices;
        job->layer = 0;
        job->stage = STAGE_EMBED;
    }
    return cost;
}

void tower_use_adapter(struct tower_job *job, const struct adapter *adapter) {
    job->adapter = adapter && adapter->changes_tower ? adapter : NULL;
    for (int64_t i = 0; job->adapter && i < job->extent.block_rows; i++)
        job->adapters[i] = adapter;
}

double tower_job_run(struct tower_job *job, const struct pixels *pixels, const struct adapter *adapter,
                     double budget) {
    tower_use_adapter(job, adapter);
    job->attention.is_repeated = false; // others have used the back end since
    double cost = 0;
    do
        cost += run_block(job, pixels);
    while (cost < budget && !tower_job_is_done(job));
    return cost;
}

bool tower_job_is_done(const struct tower_job *job) {
    return job->first_slice >= job->order.grid.time;
}
