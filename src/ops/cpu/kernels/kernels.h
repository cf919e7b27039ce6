// This folder is compiled once for each tier and precision, and quant/ only for int16. The build defines:
//
//   KERNEL_SIMD    the tier's header in ops/cpu/simd/
//   KERNEL_INT16   1 for the default arithmetic, 0 for float32
//   KERNEL_SUFFIX  what makes this build's names its own, such as avx2_int16
#pragma once

#include "ops/cpu/entries.h"

#include KERNEL_SIMD

#define KERNEL_JOIN(name, suffix) name##_##suffix
#define KERNEL_EXPAND(name, suffix) KERNEL_JOIN(name, suffix)
#define KERNEL(name) KERNEL_EXPAND(name, KERNEL_SUFFIX)

#define cpu_load_rows KERNEL(cpu_load_rows)
#define cpu_embed KERNEL(cpu_embed)
#define cpu_matrix_bytes KERNEL(cpu_matrix_bytes)
#define cpu_measure_columns KERNEL(cpu_measure_columns)
#define cpu_pack KERNEL(cpu_pack)

#define cpu_linear KERNEL(cpu_linear)
#define cpu_norm KERNEL(cpu_norm)
#define cpu_norm_row KERNEL(cpu_norm_row)
#define cpu_move KERNEL(cpu_move)
#define cpu_combine KERNEL(cpu_combine)
#define cpu_normalize KERNEL(cpu_normalize)
#define cpu_pick KERNEL(cpu_pick)
#define cpu_page_bytes KERNEL(cpu_page_bytes)
#define cpu_store KERNEL(cpu_store)
#define cpu_attend KERNEL(cpu_attend)

void cpu_load_rows(struct backend *backend, float *to, const struct view *from, int64_t rows, int64_t width);
void cpu_embed(struct backend *backend, const struct embed_args *args);
int64_t cpu_matrix_bytes(const struct matrix_shape *shape);
void cpu_measure_columns(struct backend *backend, int64_t *sums, const struct matrix_shape *shape,
                         const struct view *weights, enum dtype dtype);
void cpu_pack(struct backend *backend, struct matrix *matrix, const struct view *weights,
              const struct view *biases);
void cpu_linear(struct backend *backend, const struct linear_args *args);
void cpu_norm(struct backend *backend, float *out, const float *in, int64_t rows, const struct norm *norm,
              bool narrow_out);
void cpu_norm_row(float *out, const float *in, const struct norm *norm);
void cpu_move(struct backend *backend, const struct move_args *args);
// Here the shares may be NULL, for 1.
void cpu_combine(struct backend *backend, const struct routing *routing, float *out, const float *slots,
                 int64_t rows, int64_t width);
struct normalizer cpu_normalize(const float *logits, int64_t width);
void cpu_pick(struct backend *backend, const struct pick_args *args);
int64_t cpu_page_bytes(const struct head_shape *shape);
void cpu_store(struct backend *backend, const struct attention_layout *layout, const struct store_args *args);
void cpu_attend(struct backend *backend, const struct attention_layout *layout, float *out,
                const float *queries);
