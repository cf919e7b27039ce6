// Matches a manifest's weights to a checkpoint's tensors.
#pragma once

#include "model/manifest.h"

enum {
    SOURCES_NAME_BYTES = 192 // hold any tensor name that a manifest leads to
};

struct shape {
    int rank;
    int64_t sizes[TENSOR_MAX_RANK];
};

// Tensors that are being matched, each of which must end up taken.
struct tensor_claims {
    const struct tensor_set *tensors;
    bool *is_taken;        // for each
    const char *authority; // what calls for their shapes, for messages
};

const struct tensor *claims_find(const struct tensor_claims *claims, const char *name, const char *suffix);
// Checks the type and shape. The source's rows are the first dimension.
bool claims_take(struct tensor_claims *claims, struct view *source, const struct tensor *tensor,
                 struct shape shape, struct error *err);

// Where one weight's values are.
struct weight_sources {
    struct view values[MATRIX_MAX_PARTS], biases[MATRIX_MAX_PARTS];
    const struct tensor *tensors[MATRIX_MAX_PARTS]; // that hold `values`
};

// Fills model->sources. Fails, naming the tensor, unless the checkpoint holds exactly the tensors
// that the manifest lists, in the right shapes.
bool sources_match(struct model *model, const char *folder, struct error *err);
// Points `sources` at those of the weight's tensors that are among `claims`, and leaves the rest.
bool sources_replace(const struct model *model, struct tensor_claims *claims, struct weight_sources *sources,
                     const struct weight *weight, struct error *err);
struct shape sources_convolution_shape(const struct model *model, int64_t rows);
