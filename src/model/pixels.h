// What the vision tower reads: one picture or one clip, already resized.
#pragma once

#include <stdint.h>

#include "checkpoint/config.h"

struct pixels {
    int frames;        // the tower repeats the last frame to fill its last temporal patch
    int height, width; // multiples of patch * merge
    uint8_t *rgb;      // [frames][height][width][3]
};

// The tower's output rows, in the order time, row, column.
struct token_grid {
    int time, height, width;
};

static inline struct token_grid token_grid_of(const struct tower_config *tower, const struct pixels *pixels) {
    int side = tower->patch * tower->merge;
    return (struct token_grid){(int)ceil_div(pixels->frames, tower->temporal_patch), pixels->height / side,
                               pixels->width / side};
}

static inline int64_t token_grid_count(struct token_grid grid) {
    return (int64_t)grid.time * grid.height * grid.width;
}
