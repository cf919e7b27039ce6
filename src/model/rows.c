#include "model/rows.h"

#include "model/edits.h"

void lora_place_buffers(struct lora_buffers *lora, struct buffers *buffers, int64_t max_rows,
                        int64_t addend_values) {
    lora->low_rank = buffers_take_floats(buffers, max_rows, (int64_t)MATRIX_MAX_PARTS * LORA_MAX_RANK);
    lora->addends = buffers_take_floats(buffers, 1, addend_values);
}

// The end of the rows from `first` on that have its adapter.
static int64_t run_end(struct rows rows, int64_t first) {
    int64_t end = first + 1;
    while (end < rows.count && rows.adapters[end] == rows.adapters[first])
        end++;
    return end;
}

// `args` covers all rows; this runs those from `first` to `end`.
static void multiply(struct backend *backend, struct linear_args args, int64_t first, int64_t end) {
    args.in += first * args.matrix->shape.inputs;
    args.out += first * matrix_outputs(&args.matrix->shape);
    args.changes = args.changes ? args.changes + first : NULL;
    args.rows = end - first;
    backend->ops->linear(backend, &args);
}

static void linear(struct rows rows, struct linear_args args) {
    struct backend *backend = rows.model->backend;
    const struct lora_buffers *lora = rows.lora;
    const struct matrix *base = args.matrix;
    int64_t width = matrix_rows(&base->shape), waiting = 0; // the first row whose product has not run
    args.changes = lora->changes;
    for (int64_t first = 0, end; first < rows.count; first = end) {
        end = run_end(rows, first);
        const struct override *override = adapter_find(rows.adapters[first], base);
        if (override->a.packed) {
            const float *in = args.in + first * base->shape.inputs;
            multiply(backend, (struct linear_args){lora->low_rank, in, .matrix = &override->a}, 0,
                     end - first);
            multiply(
                backend,
                (struct linear_args){lora->addends + first * width, lora->low_rank, .matrix = &override->b},
                0, end - first);
        }
        for (int64_t row = first; row < end; row++)
            lora->changes[row] =
                (struct row_change){override->a.packed ? lora->addends + row * width : NULL, override->gains};

        const struct matrix *matrix = override->replacement.packed ? &override->replacement : base;
        if (matrix != args.matrix) {
            multiply(backend, args, waiting, first);
            args.matrix = matrix;
            waiting = first;
        }
    }
    multiply(backend, args, waiting, rows.count);
}

void rows_linear(struct rows rows, float *out, const float *in, const struct matrix *matrix,
                 enum activation activation) {
    linear(rows, (struct linear_args){out, in, .matrix = matrix, .activation = activation});
}

void rows_linear_add(struct rows rows, float *out, const float *in, const struct matrix *matrix) {
    linear(rows, (struct linear_args){out, in, .matrix = matrix, .add = true});
}

const float *adapted_floats(const struct adapter *adapter, float *const *floats) {
    const float *replacement = adapter_find(adapter, (const void *)floats)->floats;
    return replacement ? replacement : *floats;
}

struct norm adapted_norm(const struct adapter *adapter, const struct norm *norm) {
    return (struct norm){(float *)adapted_floats(adapter, &norm->weight),
                         (float *)adapted_floats(adapter, &norm->bias), norm->width, norm->eps};
}

void rows_norm(struct rows rows, float *out, const float *in, const struct norm *norm) {
    struct backend *backend = rows.model->backend;
    for (int64_t first = 0, end; first < rows.count; first = end) {
        end = run_end(rows, first);
        struct norm adapted = adapted_norm(rows.adapters[first], norm);
        backend->ops->norm(backend, out + first * norm->width, in + first * norm->width, end - first,
                           &adapted);
    }
}

void adapted_embedding(const struct model *model, const struct adapter *adapter, float *out, int32_t token) {
    struct backend *backend = model->backend;
    const struct view *table =
        adapter && adapter->embedding.data ? &adapter->embedding : &model->decoder.embedding;
    backend->ops->load_row(backend, out, table, token, model->config.decoder.hidden);
    const struct override *override = adapter_find(adapter, &model->decoder.embedding);
    if (override->b.packed)
        multiply(backend,
                 (struct linear_args){out, override->floats + token * override->b.shape.inputs,
                                      .matrix = &override->b,
                                      .changes = &(struct row_change){out, override->gains}},
                 0, 1);
}
