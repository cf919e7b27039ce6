// One step of the engine: schedule chunks, run them as one batch, then score and sample.
#pragma once

#include "engine/sampler.h"
#include "engine/scheduler.h"
#include "model/decoder.h"

struct stepper {
    struct scheduler scheduler;
    struct sampler sampler;
    struct decoder_state *decoder;

    struct arena arena; // owns the arrays below
    struct chunk *chunks;
    struct batch_row *rows;
    struct span *spans;
    int64_t *output_counts;
    float *logits; // one row, on the host
};

// Call stepper_free even when it fails. `plan` must outlast the stepper.
bool stepper_init(struct stepper *stepper, const struct model *model, const struct engine_plan *plan,
                  const struct engine_options *options, struct error *err);
void stepper_free(struct stepper *stepper);

// Calls the listeners, except for `ended`. A request that has ended must leave the scheduler before
// the next step.
void stepper_run(struct stepper *stepper);
