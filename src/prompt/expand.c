// An outline to the table's rows, with their M-RoPE positions.
//
// Text counts up on all three axes. A span of pads starts where the text stopped, and adds each
// row's time, height and width in its grid. Text resumes after the largest position of any axis.
#include <stdlib.h>

#include "prompt/outline.h"

enum {
    MAX_POSITION = 1 << 30 // leaves room for any reply in 32 bits
};

struct writer {
    struct items *items;
    struct prompt *prompt;
    json_t *descriptions;
    struct {
        int item, span; // the next to place
        int media;      // where the item stands in prompt->media
    } kinds[MEDIA_KINDS];
};

// Also makes sure that the pads and the items agree, so the rows fit what is counted.
static bool count_rows(const int32_t *ids, int64_t count, const struct items *items, int64_t *rows,
                       struct error *err) {
    *rows = count + items->tokens;
    for (enum media_kind kind = 0; kind < MEDIA_KINDS; kind++) {
        int64_t pads = 0, spans = 0;
        for (int64_t i = 0; i < count; i++)
            pads += ids[i] == items_pad(items, kind);
        for (int i = 0; i < items_count(items, kind); i++)
            spans += items_at(items, kind, i)->spans;
        if (pads != spans)
            return fail(err, ERROR_INVALID,
                        "messages: the chat template wrote %lld %s pads where %lld belong", (long long)pads,
                        media_kind_name(kind), (long long)spans);
        *rows -= pads;
    }
    if (*rows == 0)
        return fail(err, ERROR_INVALID, "messages: the prompt is empty");
    if (*rows > items->context->max_tokens)
        return fail(
            err, ERROR_INVALID,
            "the prompt is %lld tokens, past the limit of %lld; shorten it%s, or raise --max-model-len",
            (long long)*rows, (long long)items->context->max_tokens,
            items->tokens ? ", lower max_pixels" : "");
    return true;
}

// Positions between temporal patches. The reference multiplies in float32 and truncates.
static float time_step(const struct processor_config *processor, const struct item *item) {
    if (processor->video_time != VIDEO_TIME_SECONDS)
        return 1;
    return (float)processor->tokens_per_second * (float)item->seconds_per_patch;
}

static bool write_span(struct writer *writer, enum media_kind kind, int32_t pad, struct error *err) {
    struct prompt *prompt = writer->prompt;
    int *span = &writer->kinds[kind].span;
    struct item *item = items_at(writer->items, kind, writer->kinds[kind].item);
    if (*span == 0) {
        if (json_array_append(writer->descriptions, item->description) != 0)
            return fail_memory(err);
        writer->kinds[kind].media = prompt->media_count;
        prompt->media[prompt->media_count++] = item->media;
        item->media.pixels.rgb = NULL;
    }

    struct token_grid grid = {item->grid.time / item->spans, item->grid.height, item->grid.width};
    float step = time_step(&writer->items->context->config->processor, item);
    int32_t start = prompt->next_position, media_row = (int32_t)(*span * item->span_tokens);
    if (!((float)start + (float)grid.time * step < (float)MAX_POSITION))
        return fail(err, ERROR_INVALID, "video %d lasts too long to be given positions",
                    writer->kinds[kind].item);
    int32_t time = 0;
    for (int patch = 0; patch < grid.time; patch++) {
        time = (int32_t)((float)patch * step);
        for (int y = 0; y < grid.height; y++)
            for (int x = 0; x < grid.width; x++)
                prompt->rows[prompt->row_count++] = (struct prompt_row){
                    pad, {start + time, start + y, start + x}, writer->kinds[kind].media, media_row++};
    }
    prompt->next_position = start + MAX(time + 1, MAX(grid.height, grid.width));

    if (++*span == item->spans) {
        writer->kinds[kind].item++;
        *span = 0;
    }
    return true;
}

bool outline_expand(const struct buffer *outline, struct items *items, struct prompt *prompt, json_t *media,
                    struct error *err) {
    const int32_t *ids = (const int32_t *)outline->data;
    int64_t count = (int64_t)(outline->size / sizeof *ids), rows = 0;
    if (!count_rows(ids, count, items, &rows, err))
        return false;
    size_t item_count = (size_t)items_count(items, MEDIA_IMAGE) + (size_t)items_count(items, MEDIA_VIDEO);
    prompt->rows = calloc((size_t)rows, sizeof *prompt->rows);
    prompt->media = calloc(MAX(item_count, 1), sizeof *prompt->media);
    if (!prompt->rows || !prompt->media)
        return fail_memory(err);

    struct writer writer = {.items = items, .prompt = prompt, .descriptions = media};
    for (int64_t i = 0; i < count; i++) {
        enum media_kind kind = items_kind_of_pad(items, ids[i]);
        if (kind == MEDIA_KINDS) {
            int32_t position = prompt->next_position++;
            prompt->rows[prompt->row_count++] =
                (struct prompt_row){ids[i], {position, position, position}, -1, 0};
        } else if (!write_span(&writer, kind, ids[i], err)) {
            return false;
        }
    }
    return true;
}
