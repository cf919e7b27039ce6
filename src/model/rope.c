#include "model/rope.h"

#include <math.h>

void rope_fill_row(struct backend *backend, float *row, const struct rope *rope, const int32_t position[3]) {
    float values[OPS_MAX_HEAD_DIM];
    for (int j = 0; j < rope->pairs; j++) {
        // The angle is rounded to float32, as it was when the models were trained.
        float angle = (float)position[rope->axis[j]] * rope->frequency[j];
        values[j] = cosf(angle);
        values[rope->pairs + j] = sinf(angle);
    }
    backend->ops->copy(backend, row, values, (int64_t)sizeof(float) * 2 * rope->pairs);
}
