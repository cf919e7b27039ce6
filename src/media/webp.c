#include <string.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include "media/decoders.h"

// An animation's first frame may cover only part of the canvas, which starts transparent.
static bool draw_first_frame(struct image *canvas, const WebPDemuxer *demuxer, struct error *err) {
    WebPIterator frame;
    if (!WebPDemuxGetFrame(demuxer, 1, &frame))
        return fail_damaged(err, "WebP", "it has no frame");
    size_t stride = (size_t)canvas->width * 4, size = stride * canvas->height;
    size_t offset = frame.y_offset * stride + (size_t)frame.x_offset * 4;
    memset(canvas->rgb, 0, size);
    bool ok = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, canvas->rgb + offset,
                                 size - offset, (int)stride);
    WebPDemuxReleaseIterator(&frame);
    if (!ok)
        return fail_damaged(err, "WebP", "its pixels do not decode");
    image_flatten_rgba(canvas);
    return true;
}

static bool read_orientation(int *orientation, const WebPDemuxer *demuxer, struct error *err) {
    WebPChunkIterator exif;
    if (!WebPDemuxGetChunk(demuxer, "EXIF", 1, &exif))
        return true;
    bool ok = exif_read_orientation(orientation, exif.chunk.bytes, exif.chunk.size, err);
    WebPDemuxReleaseChunkIterator(&exif);
    return ok;
}

bool decode_webp(struct picture *picture, const uint8_t *data, size_t size, struct error *err) {
    WebPDemuxer *demuxer = WebPDemux(&(WebPData){data, size});
    if (!demuxer)
        return fail_damaged(err, "WebP", "its chunks are incomplete");
    picture->frames = (int)WebPDemuxGetI(demuxer, WEBP_FF_FRAME_COUNT);
    bool ok = image_create(&picture->image, WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT),
                           WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH), 4, err) &&
              draw_first_frame(&picture->image, demuxer, err) &&
              read_orientation(&picture->orientation, demuxer, err);
    WebPDemuxDelete(demuxer);
    return ok;
}
