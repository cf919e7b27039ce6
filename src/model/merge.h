// Writes a checkpoint that has an adapter's edits in its weights.
#pragma once

#include "checkpoint/staging.h"
#include "model/edits.h"

// `model` was opened from `folder`. `backend` computes in float32, and each value is rounded once, to
// the type that the checkpoint has for it. The caller commits `staging`.
bool merge_write(const struct model *model, const char *folder, const struct edits *edits,
                 struct backend *backend, const struct staging *staging, const struct reporter *reporter,
                 struct error *err);
