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

bool sources_has_shape(const struct tensor *tensor, struct shape shape);
// Refuses another shape, or a type that qvl does not read. `authority` is what calls for the shape.
bool sources_check_tensor(const struct tensor *tensor, struct shape shape, const char *authority,
                          struct error *err);
// Whether it may be stored beside the weights, although it is none.
bool sources_is_ignorable(const struct model *model, const struct tensor *tensor);

const struct tensor *claims_find(const struct tensor_claims *claims, const char *name, const char *suffix);
// Checks the type and shape. The source's rows are the first dimension.
bool claims_take(struct tensor_claims *claims, struct view *source, const struct tensor *tensor,
                 struct shape shape, struct error *err);

struct extent {
    int64_t rows, width;
};

// Of the values of one part of a weight, as their source holds them.
static inline struct extent weight_extent(const struct weight *weight, int part) {
    if (weight->kind == WEIGHT_MATRIX)
        return (struct extent){weight->matrix->shape.part_rows[part], weight->matrix->shape.inputs};
    return (struct extent){MAX(weight->rows, 1), weight->width};
}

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
// Of the tensor that holds the values of one part.
struct shape sources_shape(const struct model *model, const struct weight *weight, int part);

// What follows an expert's module in the name of the fused tensor that may hold it.
static inline const char *sources_fused_suffix(const struct weight *weight) {
    return weight->matrix->shape.gated ? ".gate_up_proj" : ".down_proj";
}

// The bytes from the first value of a part, or of its bias, to the last.
int64_t sources_span(const struct view *view, const struct weight *weight, int part, bool is_bias);
// Points those views that lie in the model's checkpoint at a copy in `fetched`, over whatever that held.
// Unlike a read of the mapping, it fails cleanly if the checkpoint has been overwritten.
bool sources_fetch(const struct model *model, const struct weight *weight, struct weight_sources *sources,
                   struct buffer *fetched, struct error *err);
bool sources_fetch_view(const struct model *model, struct view *view, struct extent extent,
                        struct buffer *fetched, struct error *err);
