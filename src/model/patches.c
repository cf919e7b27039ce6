#include "model/patches.h"

#include <stdlib.h>

bool patch_order_init(struct patch_order *order, const struct tower_config *config, struct token_grid grid) {
    int side = config->window_tokens ? config->window_tokens : MAX(grid.height, grid.width);
    *order = (struct patch_order){.grid = grid};
    order->tokens = calloc((size_t)grid.height * grid.width, sizeof *order->tokens);
    order->window_tokens = calloc(ceil_div(grid.height, side) * ceil_div(grid.width, side), sizeof(int32_t));
    if (!order->tokens || !order->window_tokens)
        return false;
    int32_t *next = order->tokens;
    for (int top = 0; top < grid.height; top += side) {
        for (int left = 0; left < grid.width; left += side) {
            int bottom = MIN(top + side, grid.height), right = MIN(left + side, grid.width);
            for (int y = top; y < bottom; y++)
                for (int x = left; x < right; x++)
                    *next++ = y * grid.width + x;
            order->window_tokens[order->windows++] = (bottom - top) * (right - left);
        }
    }
    return true;
}

void patch_order_free(struct patch_order *order) {
    free(order->tokens);
    free(order->window_tokens);
}

void patch_locate(int32_t place[3], const struct patch_order *order, const struct tower_config *config,
                  int64_t row) {
    int merge = config->merge, within = (int)(row % ((int64_t)merge * merge));
    int64_t token = row / merge / merge, slice_tokens = (int64_t)order->grid.height * order->grid.width;
    int32_t in_picture = order->tokens[token % slice_tokens];
    place[0] = (int32_t)(token / slice_tokens);
    place[1] = in_picture / order->grid.width * merge + within / merge;
    place[2] = in_picture % order->grid.width * merge + within % merge;
}

void patch_read(float *out, const struct pixels *pixels, const struct tower_config *config,
                const int32_t place[3]) {
    int64_t side = config->patch;
    for (int channel = 0; channel < 3; channel++) {
        float scale = 1 / (255 * config->std[channel]), offset = config->mean[channel] / config->std[channel];
        for (int time = 0; time < config->temporal_patch; time++) {
            int64_t frame = MIN(place[0] * config->temporal_patch + time, pixels->frames - 1);
            for (int64_t y = 0; y < side; y++) {
                int64_t first =
                    (frame * pixels->height + place[1] * side + y) * pixels->width + place[2] * side;
                const uint8_t *rgb = pixels->rgb + 3 * first + channel;
                for (int64_t x = 0; x < side; x++)
                    *out++ = (float)rgb[3 * x] * scale - offset;
            }
        }
    }
}

void patch_position_corner(int32_t *row, float *share, const struct tower_config *config,
                           struct token_grid grid, const int32_t place[3], int corner) {
    int side = config->position_side, patches[2] = {grid.height * config->merge, grid.width * config->merge};
    *row = 0;
    *share = 1;
    for (int axis = 0; axis < 2; axis++) {
        float exact = (float)place[1 + axis] * (float)(side - 1) / (float)MAX(patches[axis] - 1, 1);
        int below = (int)exact, is_above = corner >> axis & 1;
        float fraction = exact - (float)below;
        *row = *row * side + MIN(below + is_above, side - 1);
        *share *= is_above ? fraction : 1 - fraction;
    }
}
