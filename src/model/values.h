// Sources on the host, one element at a time, for work that has no back end.
#pragma once

#include "model/lora.h"

// The part of a source that begins at a row and column.
static inline struct source source_from(struct source source, int64_t row, int64_t column) {
    int64_t skipped = row * source.row_stride + column * source.column_stride;
    source.data = (const char *)source.data + skipped * dtype_bytes(source.dtype);
    return source;
}

// The LoRA that makes the same change to the weight's transpose. It has no bias or magnitude.
static inline struct lora lora_transposed(const struct lora *lora) {
    return (struct lora){lora->rank, lora->scale, source_transposed(lora->b), source_transposed(lora->a),
                         {0},        {0}};
}

float source_value(const struct source *source, int64_t row, int64_t column);
// Compares values, whatever their types and layouts.
bool source_equal(const struct source *a, const struct source *b, int64_t rows, int64_t width);
// Rounds to the nearest value of the type, with ties to even. False when that is not finite.
bool value_store(void *to, enum dtype dtype, float value);
