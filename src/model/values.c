#include "model/values.h"

#include <math.h>
#include <string.h>

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float widen_half(uint16_t bits) {
    uint32_t magnitude = bits & 0x7FFF;
    float value = magnitude < 0x400    ? (float)magnitude * 0x1p-24f
                  : magnitude < 0x7C00 ? from_bits((magnitude << 13) + ((127 - 15) << 23))
                                       : from_bits(magnitude << 13 | 0x7F800000);
    return bits & 0x8000 ? -value : value;
}

float view_value(const struct view *view, int64_t row, int64_t column) {
    const void *at = view_from(*view, row, column).data;
    if (view->dtype == DTYPE_F32) {
        float value;
        memcpy(&value, at, sizeof value);
        return value;
    }
    uint16_t bits;
    memcpy(&bits, at, sizeof bits);
    return view->dtype == DTYPE_BF16 ? from_bits((uint32_t)bits << 16) : widen_half(bits);
}

static bool has_same_bytes(const struct view *a, const struct view *b, int64_t row, int64_t width) {
    return a->dtype == b->dtype && a->column_stride == 1 && b->column_stride == 1 &&
           memcmp(view_from(*a, row, 0).data, view_from(*b, row, 0).data, width * dtype_bytes(a->dtype)) == 0;
}

bool view_equal(const struct view *a, const struct view *b, int64_t rows, int64_t width) {
    if (a->data == b->data && a->row_stride == b->row_stride && a->column_stride == b->column_stride)
        return true;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = has_same_bytes(a, b, row, width) ? width : 0; column < width; column++)
            if (view_value(a, row, column) != view_value(b, row, column))
                return false;
    return true;
}

static uint32_t drop_bits(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

bool value_store(void *to, enum dtype dtype, float value) {
    if (dtype == DTYPE_F32 || !isfinite(value)) {
        memcpy(to, &value, dtype_bytes(dtype));
        return isfinite(value);
    }
    uint32_t bits, rounded;
    memcpy(&bits, &value, sizeof bits);
    uint32_t magnitude = bits & 0x7FFFFFFF;
    if (dtype == DTYPE_BF16)
        rounded = drop_bits(magnitude, 16);
    else if (fabsf(value) < 0x1p-14f)
        rounded = (uint32_t)rintf(fabsf(value) * 0x1p24f);
    else
        rounded = drop_bits(magnitude - ((127 - 15) << 23), 13);
    uint16_t narrow = (uint16_t)((bits >> 16 & 0x8000) | rounded);
    memcpy(to, &narrow, sizeof narrow);
    return rounded < (dtype == DTYPE_BF16 ? 0x7F80u : 0x7C00u);
}
