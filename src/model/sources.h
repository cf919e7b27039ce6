// Matches a manifest's weights to a checkpoint's tensors.
#pragma once

#include "model/manifest.h"

// Where one weight's values are.
struct weight_sources {
    struct source values[MATRIX_MAX_PARTS], biases[MATRIX_MAX_PARTS];
    const struct tensor *tensors[MATRIX_MAX_PARTS]; // that hold `values`
};

// Fills model->sources. Fails, naming the tensor, unless the checkpoint holds exactly the tensors
// that the manifest lists, in the right shapes.
bool sources_match(struct model *model, const char *folder, struct error *err);
