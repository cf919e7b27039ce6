#include <gif_lib.h>
#include <stdlib.h>
#include <string.h>

#include "media/decoders.h"

struct reader {
    GifFileType *gif;
    const uint8_t *next, *end;
    int transparent_index; // of the coming frame
    struct error *err;
};

static int on_read(GifFileType *gif, GifByteType *out, int size) {
    struct reader *reader = gif->UserData;
    size = (int)MIN(size, reader->end - reader->next);
    memcpy(out, reader->next, (size_t)size);
    reader->next += size;
    return size;
}

static bool fail_with_code(const struct reader *reader, int code) {
    const char *cause = reader->next == reader->end ? ENDS_EARLY : GifErrorString(code);
    return fail_damaged(reader->err, "GIF", cause ? cause : "its blocks are malformed");
}

static bool check(const struct reader *reader, int status) {
    return status == GIF_OK || fail_with_code(reader, reader->gif->Error);
}

static bool read_extension(struct reader *reader) {
    int code;
    GifByteType *block;
    GraphicsControlBlock control;
    bool ok = check(reader, DGifGetExtension(reader->gif, &code, &block));
    if (ok && block && code == GRAPHICS_EXT_FUNC_CODE && DGifExtensionToGCB(block[0], block + 1, &control))
        reader->transparent_index = control.TransparentColor;
    while (ok && block)
        ok = check(reader, DGifGetExtensionNext(reader->gif, &block));
    return ok;
}

static bool draw_row(struct reader *reader, uint8_t *rgb, GifPixelType *indices) {
    GifFileType *gif = reader->gif;
    const ColorMapObject *palette = gif->Image.ColorMap ? gif->Image.ColorMap : gif->SColorMap;
    if (!check(reader, DGifGetLine(gif, indices, gif->Image.Width)))
        return false;
    for (int x = 0; x < gif->Image.Width; x++) {
        if (indices[x] == reader->transparent_index)
            continue;
        if (!palette || indices[x] >= palette->ColorCount)
            return fail_damaged(reader->err, "GIF", "a colour is not in the palette");
        memcpy(rgb + x * 3, &palette->Colors[indices[x]], 3);
    }
    return true;
}

// What the frame leaves uncovered is transparent, so the canvas starts white.
static bool draw_frame(struct reader *reader, struct image *canvas) {
    static const struct {
        int first_row, step;
    } PASSES[] = {{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}}; // plain, then the four of interlacing
    const GifFileType *gif = reader->gif;
    const GifImageDesc *frame = &gif->Image;
    if (!image_check_size(frame->Height, frame->Width, reader->err) ||
        !image_create(canvas, MAX(gif->SHeight, frame->Top + frame->Height),
                      MAX(gif->SWidth, frame->Left + frame->Width), 3, reader->err))
        return false;
    memset(canvas->rgb, 255, image_bytes(canvas));

    GifPixelType *indices = malloc((size_t)frame->Width);
    bool ok = indices || fail_memory(reader->err);
    for (int pass = frame->Interlace ? 1 : 0; pass < (frame->Interlace ? 5 : 1); pass++)
        for (int y = PASSES[pass].first_row; ok && y < frame->Height; y += PASSES[pass].step) {
            size_t first_pixel = (size_t)(frame->Top + y) * canvas->width + frame->Left;
            ok = draw_row(reader, canvas->rgb + first_pixel * 3, indices);
        }
    free(indices);
    return ok;
}

static bool skip_frame(struct reader *reader) {
    int code_size;
    GifByteType *block;
    bool ok = check(reader, DGifGetCode(reader->gif, &code_size, &block));
    while (ok && block)
        ok = check(reader, DGifGetCodeNext(reader->gif, &block));
    return ok;
}

static bool read_frame(struct reader *reader, struct picture *picture) {
    if (!check(reader, DGifGetImageDesc(reader->gif)))
        return false;
    GifFreeSavedImages(reader->gif); // giflib keeps a record of every frame
    reader->gif->ImageCount = 0;
    return picture->frames++ == 0 ? draw_frame(reader, &picture->image) : skip_frame(reader);
}

bool decode_gif(struct picture *picture, const uint8_t *data, size_t size, struct error *err) {
    struct reader reader = {NULL, data, data + size, NO_TRANSPARENT_COLOR, err};
    int code = 0;
    if (!(reader.gif = DGifOpen(&reader, on_read, &code)))
        return fail_with_code(&reader, code);
    picture->frames = 0;
    GifRecordType type;
    bool ok = true;
    while (ok && (ok = check(&reader, DGifGetRecordType(reader.gif, &type))) && type != TERMINATE_RECORD_TYPE)
        ok = type == IMAGE_DESC_RECORD_TYPE ? read_frame(&reader, picture) : read_extension(&reader);
    DGifCloseFile(reader.gif, NULL);
    return ok && (picture->frames > 0 || fail_damaged(err, "GIF", "it has no frame"));
}
