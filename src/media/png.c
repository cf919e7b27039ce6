#include <png.h>
#include <string.h>

#include "media/bytes.h"
#include "media/decoders.h"

struct input {
    const uint8_t *next, *end;
};

static void on_read(png_structp png, png_bytep out, size_t size) {
    struct input *input = png_get_io_ptr(png);
    if (size > (size_t)(input->end - input->next))
        png_error(png, ENDS_EARLY);
    memcpy(out, input->next, size);
    input->next += size;
}

static void on_error(png_structp png, const char *cause) {
    (void)fail_damaged(png_get_error_ptr(png), "PNG", cause);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *text) {
    (void)png;
    (void)text;
}

// Skips all metadata but EXIF and the animation header, which arrive raw: not every libpng knows them.
static void choose_chunks(png_structp png) {
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, (png_const_bytep) "fcTL\0fdAT", 2);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_ALWAYS, (png_const_bytep) "acTL\0eXIf", 2);
}

static bool read_metadata(struct picture *picture, png_structp png, png_infop info, struct error *err) {
    png_unknown_chunkp chunks;
    int count = png_get_unknown_chunks(png, info, &chunks);
    for (int i = 0; i < count; i++) {
        if (memcmp(chunks[i].name, "acTL", 4) == 0 && chunks[i].size >= 4)
            picture->frames = MAX(1, (int32_t)load_big_endian(chunks[i].data, 4));
        if (memcmp(chunks[i].name, "eXIf", 4) == 0 &&
            !exif_read_orientation(&picture->orientation, chunks[i].data, chunks[i].size, err))
            return false;
    }
    return true;
}

static bool read_picture(struct picture *picture, png_structp png, png_infop info, struct error *err) {
    choose_chunks(png);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); // ours are tighter, and say more
    png_set_crc_action(png, PNG_CRC_ERROR_QUIT, PNG_CRC_ERROR_QUIT);
    png_read_info(png, info);
    bool has_alpha =
        (png_get_color_type(png, info) & PNG_COLOR_MASK_ALPHA) || png_get_valid(png, info, PNG_INFO_tRNS);
    int channels = has_alpha ? 4 : 3;
    struct image *image = &picture->image;
    if (!image_create(image, png_get_image_height(png, info), png_get_image_width(png, info), channels, err))
        return false;

    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; pass++)
        for (int y = 0; y < image->height; y++)
            png_read_row(png, image->rgb + (size_t)y * image->width * channels, NULL);
    png_read_end(png, info);
    if (has_alpha)
        image_flatten_rgba(image);
    return read_metadata(picture, png, info, err);
}

static bool read_or_escape(struct picture *picture, png_structp png, png_infop info, struct error *err) {
    if (setjmp(png_jmpbuf(png)))
        return false;
    return read_picture(picture, png, info, err);
}

bool decode_png(struct picture *picture, const uint8_t *data, size_t size, struct error *err) {
    struct input input = {data, data + size};
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &input, on_read);
    bool ok = info ? read_or_escape(picture, png, info, err) : fail_memory(err);
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}
