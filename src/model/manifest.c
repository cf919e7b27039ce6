#include "model/manifest.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static constexpr float TOWER_NORM_EPS = 1e-6f;

// Failure is sticky, in the manifest's buffer, so that the listing below reads straight through.
struct builder {
    struct model *model;
    char prefix[96]; // of the module being listed, such as "layers.3."
    int layer_number;
};

static void *allocate(struct builder *builder, size_t count, size_t size) {
    void *memory = arena_alloc(&builder->model->arena, count, size);
    builder->model->manifest.weights.failed |= !memory;
    return memory;
}

PRINTF_LIKE(2, 3) static void enter(struct builder *builder, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(builder->prefix, sizeof builder->prefix, format, args);
    va_end(args);
}

static const char *full_name(struct builder *builder, const char *name, const char *suffix) {
    size_t size = strlen(builder->prefix) + strlen(name) + strlen(suffix) + 1;
    char *text = allocate(builder, size, 1);
    if (text)
        snprintf(text, size, "%s%s%s", builder->prefix, name, suffix);
    return text;
}

// `names` are within the prefix. `weight` brings the rest.
static void add(struct builder *builder, struct weight weight) {
    for (int part = 0; part < MATRIX_MAX_PARTS && weight.names[part]; part++)
        weight.names[part] = full_name(builder, weight.names[part], "");
    weight.layer_number = builder->layer_number;
    buffer_append(&builder->model->manifest.weights, &weight, sizeof weight);
}

static void add_matrix(struct builder *builder, const char *name, int64_t rows, int64_t inputs,
                       struct weight weight) {
    weight.matrix->shape = (struct matrix_shape){inputs, 1, {rows}, .gated = false};
    weight.names[0] = name;
    add(builder, weight);
}

static void add_linear(struct builder *builder, struct matrix *matrix, const char *name, int64_t rows,
                       int64_t inputs, bool has_bias) {
    add_matrix(builder, name, rows, inputs, (struct weight){.matrix = matrix, .has_bias = has_bias});
}

static void add_norm(struct builder *builder, struct norm *norm, const char *name, int64_t width, float eps,
                     bool has_bias) {
    *norm = (struct norm){.width = width, .eps = eps};
    for (int is_bias = 0; is_bias <= has_bias; is_bias++) {
        struct weight weight = {WEIGHT_FLOATS,
                                {full_name(builder, name, is_bias ? ".bias" : ".weight")},
                                .floats = is_bias ? &norm->bias : &norm->weight,
                                .width = width};
        buffer_append(&builder->model->manifest.weights, &weight, sizeof weight);
    }
}

struct mlp_spec {
    const char *gate, *up, *down; // `gate` may be NULL
    int64_t inputs, hidden, outputs;
    struct weight common;
};

static void add_mlp(struct builder *builder, struct mlp *mlp, struct mlp_spec spec) {
    struct weight up = spec.common, down = spec.common;
    up.matrix = &mlp->up;
    down.matrix = &mlp->down;
    if (spec.gate) {
        mlp->up.shape = (struct matrix_shape){spec.inputs, 2, {spec.hidden, spec.hidden}, .gated = true};
        up.names[0] = spec.gate;
        up.names[1] = spec.up;
        add(builder, up);
    } else {
        add_matrix(builder, spec.up, spec.hidden, spec.inputs, up);
    }
    add_matrix(builder, spec.down, spec.outputs, spec.hidden, down);
}

static void add_decoder_mlp(struct builder *builder, struct mlp *mlp, int64_t hidden, struct weight common) {
    int64_t width = builder->model->config.decoder.hidden;
    add_mlp(builder, mlp,
            (struct mlp_spec){"gate_proj", "up_proj", "down_proj", width, hidden, width, common});
}

static void add_experts(struct builder *builder, struct layer *layer, int index) {
    const struct decoder_config *config = &builder->model->config.decoder;
    add_linear(builder, &layer->router, "gate", config->experts, config->hidden, false);
    layer->router.shape.is_whole = true;
    const char *module = full_name(builder, "experts", "");
    layer->experts = allocate(builder, config->experts, sizeof *layer->experts);
    for (int expert = 0; layer->experts && expert < config->experts; expert++) {
        enter(builder, "layers.%d.mlp.experts.%d.", index, expert);
        add_decoder_mlp(builder, &layer->experts[expert], config->expert_hidden,
                        (struct weight){.experts_module = module, .expert = expert});
    }
}

static void add_decoder_layer(struct builder *builder, struct layer *layer, int index) {
    const struct decoder_config *config = &builder->model->config.decoder;
    int64_t queries = (int64_t)config->heads * config->head_dim;
    int64_t keys = (int64_t)config->kv_heads * config->head_dim;
    builder->layer_number = 1 + index;
    enter(builder, "layers.%d.", index);
    add_norm(builder, &layer->attention_norm, "input_layernorm", config->hidden, config->norm_eps, false);
    add_norm(builder, &layer->mlp_norm, "post_attention_layernorm", config->hidden, config->norm_eps, false);

    enter(builder, "layers.%d.self_attn.", index);
    layer->qkv.shape = (struct matrix_shape){config->hidden, 3, {queries, keys, keys}, .gated = false};
    add(builder, (struct weight){.names = {"q_proj", "k_proj", "v_proj"},
                                 .matrix = &layer->qkv,
                                 .has_bias = config->qkv_bias});
    if (config->qk_norm) {
        add_norm(builder, &layer->query_norm, "q_norm", config->head_dim, config->norm_eps, false);
        add_norm(builder, &layer->key_norm, "k_norm", config->head_dim, config->norm_eps, false);
    }
    add_linear(builder, &layer->output, "o_proj", config->hidden, queries, config->output_bias);

    enter(builder, "layers.%d.mlp.", index);
    if (config->is_sparse[index])
        add_experts(builder, layer, index);
    else
        add_decoder_mlp(builder, &layer->mlp, config->mlp_hidden,
                        (struct weight){.has_bias = config->mlp_bias});
}

static void add_decoder(struct builder *builder) {
    const struct decoder_config *config = &builder->model->config.decoder;
    struct decoder *decoder = &builder->model->decoder;
    decoder->layers = allocate(builder, config->layers, sizeof *decoder->layers);
    for (int i = 0; decoder->layers && i < config->layers; i++)
        add_decoder_layer(builder, &decoder->layers[i], i);

    builder->layer_number = 0;
    builder->prefix[0] = '\0';
    add(builder,
        (struct weight){
            WEIGHT_EMBEDDING, {"embed_tokens.weight"}, .rows = config->vocab_size, .width = config->hidden});
    add_norm(builder, &decoder->norm, "norm", config->hidden, config->norm_eps, false);
    const struct head_config *head = &builder->model->config.head;
    if (head->kind == HEAD_TOKENS)
        add_linear(builder, &decoder->head, "lm_head", config->vocab_size, config->hidden, false);
    if (head->kind == HEAD_LABELS) {
        add_linear(builder, &decoder->head, "score", head->labels, config->hidden, false);
        decoder->head.shape.is_whole = true;
    }
}

static void add_tower_layer(struct builder *builder, struct layer *layer, int index) {
    const struct tower_config *config = &builder->model->config.tower;
    const struct tower_names *names = &config->names;
    int64_t width = config->hidden;
    builder->layer_number = 1 + builder->model->config.decoder.layers + index;
    enter(builder, "visual.blocks.%d.", index);
    add_norm(builder, &layer->attention_norm, "norm1", width, TOWER_NORM_EPS, !config->rms_norm);
    add_norm(builder, &layer->mlp_norm, "norm2", width, TOWER_NORM_EPS, !config->rms_norm);
    add_linear(builder, &layer->qkv, "attn.qkv", 3 * width, width, true);
    add_linear(builder, &layer->output, "attn.proj", width, width, true);
    enter(builder, "visual.blocks.%d.mlp.", index);
    add_mlp(builder, &layer->mlp,
            (struct mlp_spec){names->mlp_gate,
                              names->mlp_up,
                              names->mlp_down,
                              width,
                              config->mlp_hidden,
                              width,
                              {.has_bias = true}});
}

static void add_merger(struct builder *builder, struct merger *merger, bool norms_whole_square) {
    const struct tower_config *config = &builder->model->config.tower;
    const struct tower_names *names = &config->names;
    int64_t square = (int64_t)config->hidden * config->merge * config->merge;
    add_norm(builder, &merger->norm, names->merger_norm, norms_whole_square ? square : config->hidden,
             TOWER_NORM_EPS, !config->rms_norm);
    add_mlp(builder, &merger->mlp,
            (struct mlp_spec){NULL,
                              names->merger_up,
                              names->merger_down,
                              square,
                              square,
                              builder->model->config.decoder.hidden,
                              {.has_bias = true}});
}

static void add_tower(struct builder *builder) {
    const struct tower_config *config = &builder->model->config.tower;
    struct tower *tower = &builder->model->tower;
    enter(builder, "visual.");
    add_matrix(
        builder, "patch_embed.proj", config->hidden,
        (int64_t)3 * config->temporal_patch * config->patch * config->patch,
        (struct weight){.matrix = &tower->patch, .has_bias = config->patch_bias, .is_convolution = true});
    if (config->position_side)
        add(builder, (struct weight){WEIGHT_FLOATS,
                                     {"pos_embed.weight"},
                                     .floats = &tower->positions,
                                     .rows = (int64_t)config->position_side * config->position_side,
                                     .width = config->hidden});
    tower->layers = allocate(builder, config->layers, sizeof *tower->layers);
    for (int i = 0; tower->layers && i < config->layers; i++)
        add_tower_layer(builder, &tower->layers[i], i);
    builder->layer_number = 0;
    for (int tap = 0; tap < config->taps; tap++) {
        enter(builder, "visual.deepstack_merger_list.%d.", tap);
        add_merger(builder, &tower->taps[tap], true);
    }
    enter(builder, "visual.merger.");
    add_merger(builder, &tower->merger, false);
}

bool manifest_build(struct model *model, struct error *err) {
    const struct manifest *manifest = &model->manifest;
    struct builder builder = {.model = model};
    if (model->config.has_tower)
        add_tower(&builder);
    add_decoder(&builder);
    if (manifest->weights.failed)
        return fail_memory(err);

    const struct tower_config *tower = &model->config.tower;
    if (model->config.has_tower && tower->hidden / tower->heads > OPS_MAX_HEAD_DIM)
        return fail(err, ERROR_UNSUPPORTED, "config.json: the vision heads are %d wide; the limit is %d",
                    tower->hidden / tower->heads, OPS_MAX_HEAD_DIM);
    if (model->config.decoder.vocab_size > PICK_MAX_WIDTH)
        return fail(err, ERROR_UNSUPPORTED, "config.json: the vocabulary has %d tokens; the limit is %d",
                    model->config.decoder.vocab_size, PICK_MAX_WIDTH);
    for (int64_t i = 0; i < manifest_count(manifest); i++) {
        const struct weight *weight = manifest_weight(manifest, i);
        if (weight->kind == WEIGHT_MATRIX && weight->matrix->shape.inputs > OPS_MAX_INPUTS)
            return fail(err, ERROR_UNSUPPORTED, "config.json gives %s %lld inputs; the limit is %d",
                        weight->names[0], (long long)weight->matrix->shape.inputs, OPS_MAX_INPUTS);
    }
    return true;
}
