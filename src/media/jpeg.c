#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "media/decoders.h"

enum {
    MAX_SCANS = 256,     // encoders write about ten, and each one costs a pass over the picture
    MAX_STRAY_BYTES = 8, // cameras leave a few before a marker
};

struct reader {
    struct jpeg_decompress_struct jpeg; // first, so that callbacks can find the rest
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    struct error *err;
};

static void on_error(j_common_ptr jpeg) {
    struct reader *reader = (struct reader *)jpeg;
    char cause[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, cause);
    switch (jpeg->err->msg_code) {
    case JERR_OUT_OF_MEMORY:
        (void)fail_memory(reader->err);
        break;
    case JERR_BAD_PRECISION:
    case JERR_SOF_UNSUPPORTED:
        error_set(reader->err, ERROR_UNSUPPORTED, "this kind of JPEG is not supported (%s)", cause);
        break;
    default:
        (void)fail_damaged(reader->err, "JPEG", cause);
    }
    longjmp(reader->escape, 1);
}

// Bytes left over after a scan are padding when they are few or zero; otherwise the decoder lost
// its place in the scan.
static bool skipped_only_padding(const struct jpeg_decompress_struct *jpeg) {
    int count = jpeg->err->msg_parm.i[0];
    if (jpeg->input_scan_number == 0 || count <= MAX_STRAY_BYTES)
        return true;
    const uint8_t *skipped = jpeg->src->next_input_byte - count; // the source stands at the marker
    for (int i = 0; i < count; i++)
        if (skipped[i] != 0)
            return false;
    return true;
}

// libjpeg only warns of missing or damaged data, and paints it grey.
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    bool harmless = level >= 0 || code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM ||
                    code == JWRN_NOT_SEQUENTIAL ||
                    (code == JWRN_EXTRANEOUS_DATA && skipped_only_padding((j_decompress_ptr)jpeg));
    if (!harmless)
        on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg) {
    struct reader *reader = (struct reader *)jpeg;
    if (reader->jpeg.input_scan_number > MAX_SCANS) {
        error_set(reader->err, ERROR_INVALID, "the JPEG has more than the limit of %d scans", MAX_SCANS);
        longjmp(reader->escape, 1);
    }
}

static bool read_orientation(int *orientation, j_decompress_ptr jpeg, struct error *err) {
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker; marker = marker->next)
        if (marker->data_length >= 4 && memcmp(marker->data, "Exif", 4) == 0)
            return exif_read_orientation(orientation, marker->data, marker->data_length, err);
    return true;
}

static bool read_picture(struct picture *picture, j_decompress_ptr jpeg, struct error *err) {
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(jpeg, TRUE);
    int channels = jpeg->num_components == 4 ? 4 : 3;
    jpeg->out_color_space = channels == 4 ? JCS_CMYK : JCS_RGB;
    struct image *image = &picture->image;
    if (!read_orientation(&picture->orientation, jpeg, err) ||
        !image_create(image, jpeg->image_height, jpeg->image_width, channels, err))
        return false;

    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        uint8_t *row = image->rgb + (size_t)jpeg->output_scanline * image->width * channels;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
    jpeg_finish_decompress(jpeg);
    if (channels == 4)
        image_flatten_cmyk(image, true); // Adobe's convention, which every writer follows
    return true;
}

// Apart from its caller, whose variables must keep their values across longjmp.
static bool read_or_escape(struct picture *picture, struct reader *reader, const uint8_t *data, size_t size) {
    if (setjmp(reader->escape))
        return false;
    jpeg_create_decompress(&reader->jpeg);
    reader->jpeg.progress = &reader->progress;
    jpeg_mem_src(&reader->jpeg, data, size);
    return read_picture(picture, &reader->jpeg, reader->err);
}

bool decode_jpeg(struct picture *picture, const uint8_t *data, size_t size, struct error *err) {
    struct reader reader = {.progress.progress_monitor = on_progress, .err = err};
    reader.jpeg.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = on_error;
    reader.errors.emit_message = on_message;
    bool ok = read_or_escape(picture, &reader, data, size);
    jpeg_destroy_decompress(&reader.jpeg);
    return ok;
}
