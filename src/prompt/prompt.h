// Turns a request into a prompt table: chat template, tokens, media and positions. Nothing here
// keeps state, so any number of threads may build prompts from one context.
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/reporter.h"
#include "prompt/table.h"

struct repeats;
struct tokenizer;
struct template;
struct source_policy;

// Limits of one request.
enum {
    PROMPT_MAX_MESSAGES = 16384,
    PROMPT_MAX_MEDIA = 4096, // pictures, pages and videos
    PROMPT_MAX_MEDIA_TOKENS =
        1 << 19,                   // or the model's context, if that is longer; their pixels stay in memory
    PROMPT_MAX_MEGAPIXELS = 16384, // as decoded, before resizing: about 2,000 frames of 4K
};

// What has counted against those.
struct media_tally {
    int64_t items, tokens, pixels;
};

// What a request gets where it is silent. Zero or NULL leaves a field to the checkpoint.
struct media_defaults {
    int64_t min_pixels, max_pixels; // of a picture; max_pixels also caps a video's frames
    const char *pages;              // of a PDF or TIFF, such as "1-3,7"; NULL for all
    int dpi;
    double fps;
};

// Changes messages once their media are loaded, and before the template reads them. They are then as
// messages_read returns them. `images` describes the pictures, in order, as the reply's `media` does.
struct prompt_editor {
    bool (*edit)(void *user, json_t *messages, const json_t *images, struct error *err);
    void *user;
};

// Everything is borrowed for the call.
struct prompt_context {
    const struct model_config *config;
    const struct tokenizer *tokenizer;
    const struct template *chat_template; // NULL when the checkpoint has none
    const struct source_policy *sources;  // the base folder, and what may be read
    struct media_defaults defaults;
    int64_t max_tokens;                 // decoding stops as soon as a prompt is known to be longer
    const struct reporter *reporter;    // gets notices, on the calling thread; may be NULL
    bool notice_shrinking;              // add a notice for each picture that max_pixels shrinks
    struct media_tally *tally;          // for prompts that share the limits of one request; otherwise NULL
    const struct prompt_editor *editor; // may be NULL
    struct repeats *repeats;            // likewise
};

// Reads `messages`, `tools`, `add_generation_prompt`, `continue_final_message`,
// `chat_template_kwargs` and `append_token_ids`, or in their place the ids in `prompt_token_ids` or `prompt`;
// and with either, `images`, `image`, `videos`, `video` and `mm_processor_kwargs`. With `after_token_ids` it
// builds only what the messages add to those ids (see sequel.h). Other members are left to the caller.
//
// On success the caller owns `prompt` and `*media`, the reply's `media` array, which has an entry
// for each of prompt->media (see docs/prompts.md). `media` may be NULL. On failure nothing is owned.
bool prompt_build(const struct prompt_context *context, const json_t *request, struct prompt *prompt,
                  json_t **media, struct error *err);

// The same for a whole conversation. The caller also owns `*is_target`, which says for each row whether it is
// text of an assistant's turn (see turns.h).
bool prompt_build_labelled(const struct prompt_context *context, const json_t *request, struct prompt *prompt,
                           json_t **media, bool **is_target, struct error *err);

// Whether prompt_build reads this member of a chat request.
bool prompt_reads_field(const char *name);
// Whether it is one of those that give or size media.
bool prompt_is_media_field(const char *name);

// What the model's boxes and points are measured in: "per_mille" or "resized_pixels".
const char *prompt_coordinates(const struct model_config *config);

// Appends the text that the model sees, with each run of pads shortened to "<|image_pad|>×961".
bool prompt_describe(const struct prompt_context *context, const struct prompt *prompt, struct buffer *text,
                     struct error *err);

// Splits a file into the content parts that each deserve a reply of their own, decoding no pixels:
// one {"type": "video", "video": SOURCE}, one {"type": "image", "image": SOURCE}, or for a PDF or a
// TIFF an {"type": "image", "image": SOURCE, "pages": N} for each page N (from 1)
// that context->defaults selects. The caller owns the array.
json_t *prompt_parts_of_file(const struct prompt_context *context, const char *reference, struct error *err);
