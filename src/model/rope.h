// Rotary positions, for the decoder and the tower alike.
#pragma once

#include "model/model.h"

// Pair j of a head turns by position[axis[j]] * frequency[j].
struct rope {
    int pairs;
    const float *frequency;
    const uint8_t *axis;
};

// Writes one row of the device table that `store` reads: `pairs` cosines, then their sines.
void rope_fill_row(struct backend *backend, float *row, const struct rope *rope, const int32_t position[3]);
