// A PEFT adapter's folder. It is read into memory, not mapped, because trainers overwrite such folders.
#pragma once

#include "base/buffer.h"
#include "checkpoint/adapter_config.h"
#include "checkpoint/safetensors.h"

#define ADAPTER_MAX_BYTES ((size_t)64 << 30)
#define ADAPTER_BASE_LAYER ".base_layer" // under which PEFT keeps a module that it wraps

struct adapter_files {
    struct adapter_config config;
    // Named as a checkpoint's are: "layers.0.mlp.up_proj.lora_A.weight", "layers.0.mlp.up_proj.bias".
    // Only a LoRA that another one wraps keeps ADAPTER_BASE_LAYER in its name. Every value is finite.
    struct tensor_set *tensors;
    struct digest digest; // of the config and the weights
    struct buffer bytes;
};

struct adapter_files *adapter_files_read(const char *folder, struct error *err);
void adapter_files_destroy(struct adapter_files *files);

// The path, as the adapter spells it, of the module that a LoRA's tensor is on. It is not terminated.
const char *adapter_tensor_module(const struct tensor *tensor, int *length);
// Whether the tensor is one of the two copies inside a saved module's wrapper, which some options make
// PEFT store besides the plain one.
bool adapter_tensor_is_spare(const struct adapter_files *files, const struct tensor *tensor);
