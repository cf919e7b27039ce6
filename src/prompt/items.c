#include "prompt/items.h"

#include <stdlib.h>
#include <string.h>

#include "text/tokenizer.h"

static json_t *describe_size(struct extent size) {
    return json_pack("{sisi}", "width", size.width, "height", size.height);
}

const char *prompt_coordinates(const struct model_config *config) {
    return config->processor.boxes == BOXES_PER_MILLE ? "per_mille" : "resized_pixels";
}

// A coordinate that the model writes, times its scale, is a pixel of the original.
static json_t *describe_boxes(const struct model_config *config, const struct item_plan *plan) {
    bool per_mille = config->processor.boxes == BOXES_PER_MILLE;
    struct extent range = per_mille ? (struct extent){1000, 1000} : plan->resized;
    return json_pack("{sssfsf}", "coordinates", prompt_coordinates(config), "scale_x",
                     (double)plan->original.width / range.width, "scale_y",
                     (double)plan->original.height / range.height);
}

static json_t *describe_plan(const struct model_config *config, const struct item_plan *plan,
                             int64_t tokens) {
    return json_pack("{sssssssososIso}", "type", media_kind_name(plan->kind), "field", plan->field, "source",
                     plan->source, "original_size", describe_size(plan->original), "resized_size",
                     describe_size(plan->resized), "tokens", (json_int_t)tokens, "boxes",
                     describe_boxes(config, plan));
}

static bool check_room(const struct items *items, const struct item_plan *plan, int64_t tokens,
                       struct error *err) {
    if (items->tokens + tokens <= items->context->max_tokens)
        return true;
    return fail(err, ERROR_INVALID,
                "at %d x %d it is %lld tokens, which takes the prompt past the limit of %lld; %s",
                plan->resized.width, plan->resized.height, (long long)tokens,
                (long long)items->context->max_tokens, plan->advice);
}

static bool add_to_tally(const struct items *items, const struct item_plan *plan, int64_t tokens,
                         struct error *err) {
    struct media_tally *tally = items->tally;
    int64_t max_tokens = MAX(PROMPT_MAX_MEDIA_TOKENS, items->context->config->decoder.max_positions);
    tally->items++;
    tally->tokens += tokens;
    tally->pixels += (int64_t)plan->frames * plan->original.height * plan->original.width;
    if (tally->items > PROMPT_MAX_MEDIA)
        return fail(err, ERROR_INVALID,
                    "it takes the request past the limit of %d pictures, pages and videos", PROMPT_MAX_MEDIA);
    if (tally->tokens > max_tokens)
        return fail(err, ERROR_INVALID, "it takes the request's media past the limit of %lld tokens; %s",
                    (long long)max_tokens, plan->advice);
    if (tally->pixels > (int64_t)PROMPT_MAX_MEGAPIXELS * 1000000)
        return fail(err, ERROR_INVALID,
                    "it takes the request past the limit of %d megapixels to decode; send fewer or smaller "
                    "pictures and frames",
                    PROMPT_MAX_MEGAPIXELS);
    return true;
}

bool items_charge(struct items *items, const struct item_plan *plan, struct error *err) {
    struct pixels pixels = {plan->frames, plan->resized.height, plan->resized.width, NULL};
    int64_t tokens = token_grid_count(token_grid_of(&items->context->config->tower, &pixels));
    if (!check_room(items, plan, tokens, err) || !add_to_tally(items, plan, tokens, err))
        return false;
    items->tokens += tokens;
    return true;
}

struct item *items_add(struct items *items, const struct item_plan *plan, struct error *err) {
    const struct model_config *config = items->context->config;
    struct pixels pixels = {plan->frames, plan->resized.height, plan->resized.width, NULL};
    struct token_grid grid = token_grid_of(&config->tower, &pixels);
    int64_t tokens = token_grid_count(grid);
    if (!items_charge(items, plan, err))
        return NULL;

    struct item *item = buffer_extend(&items->lists[plan->kind], sizeof *item);
    bool is_video = plan->kind == MEDIA_VIDEO;
    if (item) {
        int spans = is_video && items_have_timestamps(items) ? grid.time : 1;
        pixels.rgb = malloc((size_t)pixels.frames * (size_t)pixels.height * (size_t)pixels.width * 3);
        *item = (struct item){.media.pixels = pixels,
                              .grid = grid,
                              .description = describe_plan(config, plan, tokens),
                              .spans = spans,
                              .span_tokens = tokens / spans,
                              .times = is_video ? calloc((size_t)pixels.frames, sizeof(double)) : NULL};
    }
    if (!item || !pixels.rgb || !item->description || (is_video && !item->times)) {
        (void)fail_memory(err);
        return NULL;
    }
    return item;
}

void item_free(struct item *item) {
    if (!item->media.is_borrowed)
        free(item->media.pixels.rgb);
    free(item->times);
    json_decref(item->description);
}

void items_free(struct items *items) {
    for (enum media_kind kind = 0; kind < MEDIA_KINDS; kind++) {
        for (int i = 0; i < items_count(items, kind); i++)
            item_free(items_at(items, kind, i));
        buffer_free(&items->lists[kind]);
    }
}

static size_t frame_bytes(const struct pixels *pixels) {
    return (size_t)pixels->height * (size_t)pixels->width * 3;
}

bool item_set_frame(struct item *item, int frame, const struct image *image, struct error *err) {
    const struct pixels *pixels = &item->media.pixels;
    return resize_bicubic(pixels->rgb + (size_t)frame * frame_bytes(pixels),
                          (struct extent){pixels->height, pixels->width}, image, err);
}

bool item_describe(struct item *item, const char *key, json_t *value, struct error *err) {
    return json_object_set_new(item->description, key, value) == 0 || fail_memory(err);
}

bool item_finish(struct item *item, struct error *err) {
    const struct pixels *pixels = &item->media.pixels;
    const int32_t shape[] = {pixels->frames, pixels->height, pixels->width};
    return digest_compute(&item->media.digest, shape, sizeof shape, pixels->rgb,
                          (size_t)pixels->frames * frame_bytes(pixels), err);
}

int32_t items_pad(const struct items *items, enum media_kind kind) {
    const struct model_config *config = items->context->config;
    if (!config->has_tower)
        return -1;
    return kind == MEDIA_IMAGE ? config->processor.image_token : config->processor.video_token;
}

enum media_kind items_kind_of_pad(const struct items *items, int32_t id) {
    enum media_kind kind = 0;
    while (kind < MEDIA_KINDS && id != items_pad(items, kind))
        kind++;
    return kind;
}

bool items_have_timestamps(const struct items *items) {
    return items->context->config->processor.video_time == VIDEO_TIME_TEXT;
}

void write_token(const struct tokenizer *tokenizer, int32_t id, struct buffer *text) {
    size_t size = 0;
    const char *bytes = tokenizer_bytes(tokenizer, id, &size);
    if (size)
        buffer_append(text, bytes, size);
}

// "<1.2 seconds>". printf rounds as Python does, but its decimal mark is the host program's locale's.
static void write_timestamp(double seconds, struct buffer *text) {
    struct buffer number = {};
    buffer_printf(&number, "%.1f", seconds);
    text->failed |= number.failed;
    if (!number.failed)
        buffer_printf(text, "<%.*s.%c seconds>", (int)strspn(number.data, "0123456789"), number.data,
                      number.data[number.size - 1]);
    buffer_free(&number);
}

void items_write_timestamps(const struct items *items, const struct item *video, struct buffer *text) {
    const struct prompt_context *context = items->context;
    const struct processor_config *processor = &context->config->processor;
    int patch = context->config->tower.temporal_patch;
    int frames = video->media.pixels.frames;
    for (int first = 0; first < frames; first += patch) {
        write_timestamp((video->times[first] + video->times[MIN(first + patch, frames) - 1]) / 2, text);
        write_token(context->tokenizer, processor->vision_start_token, text);
        write_token(context->tokenizer, processor->video_token, text);
        write_token(context->tokenizer, processor->vision_end_token, text);
    }
}
