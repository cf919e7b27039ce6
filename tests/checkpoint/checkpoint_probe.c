// Prints what src/checkpoint makes of a model, as JSON.
//
//   checkpoint_probe config|tensors|fingerprint FOLDER
//   checkpoint_probe metadata|everything MODEL [REVISION [CANCEL_AFTER_BYTES]]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "checkpoint/config.h"
#include "checkpoint/hub.h"
#include "checkpoint/safetensors.h"

#define PUT(out, record, field, make) json_object_set_new(out, #field, make((record)->field))
#define PUT_LIST(out, record, field, count, make)                                                            \
    do {                                                                                                     \
        json_t *list = json_array();                                                                         \
        for (int item = 0; item < (count); item++)                                                           \
            json_array_append_new(list, make((record)->field[item]));                                        \
        json_object_set_new(out, #field, list);                                                              \
    } while (0)

static json_t *describe_decoder(const struct decoder_config *decoder) {
    json_t *out = json_object();
    PUT(out, decoder, vocab_size, json_integer);
    PUT(out, decoder, hidden, json_integer);
    PUT(out, decoder, mlp_hidden, json_integer);
    PUT(out, decoder, layers, json_integer);
    PUT(out, decoder, heads, json_integer);
    PUT(out, decoder, kv_heads, json_integer);
    PUT(out, decoder, head_dim, json_integer);
    PUT(out, decoder, max_positions, json_integer);
    PUT(out, decoder, experts, json_integer);
    PUT(out, decoder, experts_per_token, json_integer);
    PUT(out, decoder, expert_hidden, json_integer);
    PUT(out, decoder, rope_gain, json_real);
    PUT_LIST(out, decoder, rope_axis, decoder->head_dim / 2, json_integer);
    PUT(out, decoder, norm_eps, json_real);
    PUT_LIST(out, decoder, rope_frequency, decoder->head_dim / 2, json_real);
    PUT(out, decoder, qkv_bias, json_boolean);
    PUT(out, decoder, output_bias, json_boolean);
    PUT(out, decoder, mlp_bias, json_boolean);
    PUT(out, decoder, qk_norm, json_boolean);
    PUT(out, decoder, tied_head, json_boolean);
    PUT_LIST(out, decoder, is_sparse, decoder->layers, json_boolean);
    return out;
}

static json_t *describe_tower(const struct tower_config *tower) {
    json_t *out = json_object();
    PUT(out, tower, hidden, json_integer);
    PUT(out, tower, mlp_hidden, json_integer);
    PUT(out, tower, layers, json_integer);
    PUT(out, tower, heads, json_integer);
    PUT(out, tower, patch, json_integer);
    PUT(out, tower, temporal_patch, json_integer);
    PUT(out, tower, merge, json_integer);
    PUT(out, tower, activation, json_integer);
    PUT(out, tower, position_side, json_integer);
    PUT(out, tower, window_tokens, json_integer);
    PUT_LIST(out, tower, tap_layer, tower->taps, json_integer);
    PUT(out, tower, rope_theta, json_real);
    PUT_LIST(out, tower, mean, 3, json_real);
    PUT_LIST(out, tower, std, 3, json_real);
    PUT(out, tower, patch_bias, json_boolean);
    PUT(out, tower, rms_norm, json_boolean);
    PUT_LIST(out, tower, is_windowed, tower->layers, json_boolean);
    return out;
}

static json_t *describe_processor(const struct processor_config *processor) {
    json_t *out = json_object();
    PUT(out, processor, image_token, json_integer);
    PUT(out, processor, video_token, json_integer);
    PUT(out, processor, vision_start_token, json_integer);
    PUT(out, processor, vision_end_token, json_integer);
    PUT(out, processor, image_min_pixels, json_integer);
    PUT(out, processor, image_max_pixels, json_integer);
    PUT(out, processor, video_min_pixels, json_integer);
    PUT(out, processor, video_max_pixels, json_integer);
    PUT(out, processor, video_min_frames, json_integer);
    PUT(out, processor, video_max_frames, json_integer);
    PUT(out, processor, video_time, json_integer);
    PUT(out, processor, boxes, json_integer);
    PUT(out, processor, video_fps, json_real);
    PUT(out, processor, tokens_per_second, json_real);
    PUT(out, processor, video_limit_spans_frames, json_boolean);
    return out;
}

static json_t *describe_generation(const struct generation_config *generation) {
    json_t *out = json_object();
    PUT(out, generation, temperature, json_real);
    PUT(out, generation, top_p, json_real);
    PUT(out, generation, min_p, json_real);
    PUT(out, generation, repetition_penalty, json_real);
    PUT(out, generation, top_k, json_integer);
    PUT_LIST(out, generation, eos, generation->eos_count, json_integer);
    return out;
}

static json_t *probe_config(const char *folder, struct error *err) {
    struct model_config config;
    if (!config_load(folder, &config, err))
        return NULL;
    return json_pack("{ss sb so so so so}", "family", config.family, "has_tower", config.has_tower, "decoder",
                     describe_decoder(&config.decoder), "tower", describe_tower(&config.tower), "processor",
                     describe_processor(&config.processor), "generation",
                     describe_generation(&config.generation));
}

static json_t *json_digest(const struct digest *digest) {
    char hex[65];
    digest_to_hex(digest, hex);
    return json_string(hex);
}

// Hashes only the end of a huge tensor, and does so after its pages were released.
static json_t *describe_tensor(const struct tensor *tensor, struct error *err) {
    int64_t hashed = MIN(tensor->bytes, 4096);
    struct digest digest;
    tensor_release_pages(tensor);
    if (!digest_compute(&digest, "", 0, (const char *)tensor->data + tensor->bytes - hashed, (size_t)hashed,
                        err))
        return NULL;
    json_t *out = json_pack("{so}", "tail_sha256", json_digest(&digest));
    PUT(out, tensor, stored_name, json_string);
    PUT(out, tensor, path, json_string);
    PUT(out, tensor, dtype_name, json_string);
    PUT(out, tensor, dtype, json_integer);
    PUT(out, tensor, bytes, json_integer);
    PUT_LIST(out, tensor, shape, tensor->rank, json_integer);
    return out;
}

static json_t *probe_tensors(const char *folder, struct error *err) {
    struct tensor_set *set = tensor_set_open(folder, err);
    if (!set)
        return NULL;
    json_t *out = json_object();
    for (int64_t i = 0; i < tensor_set_count(set); i++) {
        const char *name = tensor_set_list(set)[i].name;
        json_object_set_new(out, name, describe_tensor(tensor_set_find(set, name), err));
    }
    tensor_set_close(set);
    return out;
}

static json_t *probe_fingerprint(const char *folder, struct error *err) {
    struct digest digest;
    return checkpoint_fingerprint(folder, &digest, err) ? json_digest(&digest) : NULL;
}

struct watcher {
    json_t *out;
    int64_t cancel_after_bytes;
};

static bool on_progress(void *user, const char *task, int64_t done, int64_t total) {
    const struct watcher *watcher = user;
    json_array_append_new(json_object_get(watcher->out, "progress"),
                          json_pack("[sII]", task, (json_int_t)done, (json_int_t)total));
    return done < watcher->cancel_after_bytes;
}

// Notices also go out at once, so that a test can act on one.
static void on_notice(void *user, const char *text) {
    const struct watcher *watcher = user;
    json_array_append_new(json_object_get(watcher->out, "notices"), json_string(text));
    fprintf(stderr, "%s\n", text);
}

static json_t *probe_hub(int argc, char **argv, json_t *out, struct error *err) {
    struct watcher watcher = {out, argc > 4 ? strtoll(argv[4], NULL, 10) : INT64_MAX};
    struct reporter reporter = {on_progress, on_notice, &watcher};
    enum hub_files files = strcmp(argv[1], "metadata") == 0  ? HUB_METADATA
                           : strcmp(argv[1], "adapter") == 0 ? HUB_ADAPTER
                                                             : HUB_EVERYTHING;
    char folder[PATH_MAX];
    return hub_resolve(argv[2], argc > 3 ? argv[3] : NULL, files, &reporter, folder, err)
               ? json_string(folder)
               : NULL;
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    struct error err = {};
    json_t *out = json_pack("{s[] s[]}", "progress", "notices"), *result = NULL;
    if (strcmp(argv[1], "config") == 0)
        result = probe_config(argv[2], &err);
    else if (strcmp(argv[1], "tensors") == 0)
        result = probe_tensors(argv[2], &err);
    else if (strcmp(argv[1], "fingerprint") == 0)
        result = probe_fingerprint(argv[2], &err);
    else
        result = probe_hub(argc, argv, out, &err);
    if (result)
        json_object_set_new(out, "result", result);
    else
        json_object_set_new(out, "error", json_pack("{si ss}", "kind", err.kind, "message", err.message));
    json_dumpf(out, stdout, 0);
    json_decref(out);
    return 0;
}
