"""PDF and TIFF pages."""

import struct
import subprocess

import numpy as np
import pytest
from media_support import encode, noise, over_white, pillow_pixels
from numpy.testing import assert_array_equal

RED, BLUE = b"1 0 0 rg 0 0 36 72 re f", b"0 0 1 rg 0 0 36 72 re f"


def pdf(*drawings, page=b"/MediaBox[0 0 144 72]", title=b"A title"):
    kids = b" ".join(b"%d 0 R" % (4 + 2 * i) for i in range(len(drawings)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(drawings)),
        b"<</Title(%s)>>" % title,
    ]
    for drawing in drawings:
        objects.append(b"<</Type/Page/Parent 2 0 R%s/Contents %d 0 R>>" % (page, len(objects) + 2))
        objects.append(b"<</Length %d>>stream\n%s\nendstream" % (len(drawing), drawing))
    body, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, content in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    trailer = b"trailer\n<</Size %d/Root 1 0 R/Info 3 0 R>>\n" % (len(objects) + 1)
    return body + table + trailer + b"startxref\n%d\n%%%%EOF\n" % len(body)


@pytest.mark.parametrize(("dpi", "shape"), [(0, (150, 300, 3)), (72, (72, 144, 3))])
def test_every_pdf_page_is_drawn_on_white(media, dpi, shape):
    result = media.decode(pdf(RED, BLUE, b"", title=b"Decoy\\nPages: 1"), dpi)
    assert result.error is None
    assert [page.shape for page in result.images] == [shape] * 3
    assert [page[30, 10].tolist() for page in result.images] == [[255, 0, 0], [0, 0, 255], [255] * 3]
    assert all(np.all(page[:, 100:] == 255) for page in result.images)


def test_a_pdf_page_is_cropped_and_turned_as_a_viewer_shows_it(media):
    page = media.decode(pdf(RED, page=b"/MediaBox[0 0 500 500]/CropBox[0 0 144 72]/Rotate 90"), 72).image
    assert page.shape == (144, 72, 3)
    assert (page[10, 30].tolist(), page[100, 30].tolist()) == ([255, 0, 0], [255] * 3)


def test_a_pdf_with_wrong_offsets_still_reads(media):
    clean = pdf(RED)
    shifted = clean.replace(b"%PDF-1.4\n", b"%PDF-1.4\n% a comment that moves every object\n")
    assert_array_equal(media.decode(shifted).image, media.decode(clean).image)


def test_a_damaged_pdf_is_an_error(media):
    whole = pdf(RED, BLUE)
    for result in media.decode_all([whole[: len(whole) // 2], whole[:-10]]):
        assert "the PDF is truncated" in result.error
    assert "page 2: the PDF is corrupt" in media.decode(pdf(RED, b"\xf3\x91 ) garbage")).error


def test_a_sloppy_pdf_that_viewers_show_in_full_is_read(media):
    box = b"/MediaBox[0 0 144 72]"
    sloppy = [
        pdf(RED, title=b"a :) b"),
        pdf(RED, title=b"Scan\\000"),
        pdf(RED).replace(b"/Catalog", b"/Catalog/MarkInfo<</Marked 1>>/AcroForm<<>>/OCProperties<<>>"),
        pdf(RED, page=box + b"/Trans 3/Annots[<</Subtype/Link/A<</S/GoToR/F 3>>>>]"),
        pdf(RED).replace(b"/Length %d" % len(RED), b"/Length 05"),
        pdf(b"/Absent gs BT /Unused 9 Tf ET " + b"h n " * 500 + RED),
    ]
    clean, *results = media.decode_all([pdf(RED), *sloppy])
    for result in results:
        assert_array_equal(result.image, clean.image)


@pytest.mark.parametrize("lost", [b"/Absent Do", b"BT /Absent 9 Tf (text) Tj ET", b"Q " + BLUE])
def test_harmless_complaints_hide_no_loss(media, lost):
    for result in media.decode_all([pdf(lost, title=b"a :) b"), pdf(b"0.0-1 w h " * 300 + lost)]):
        assert "cannot be drawn in full" in result.error


def test_a_hole_where_a_page_was_is_no_blank_page(media):
    whole = pdf(RED)
    start, end = whole.index(b"5 0 obj"), whole.index(b"xref")
    for result in media.decode_all(whole[:start] + hole + whole[end:] for hole in (bytes(end - start), b"")):
        assert "cannot be drawn in full" in result.error


def test_a_page_that_the_pdf_counts_and_lacks_is_an_error(media):
    error = media.decode(pdf(RED).replace(b"/Count 1", b"/Count 2")).error
    assert "page 2: the PDF is truncated or corrupt (the page is missing)" in error


def test_a_locked_pdf_says_so(media):
    lock = b"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)
    assert "needs a password" in media.decode(pdf(RED).replace(b"/Info", lock + b"/Info")).error


def test_a_huge_pdf_page_is_refused_before_it_is_drawn(media):
    assert "at 150 dpi: 30000 x 30000" in media.decode(pdf(RED, page=b"/MediaBox[0 0 14400 14400]")).error
    assert "the dpi must be" in media.decode(pdf(RED), 100000).error


def test_a_missing_program_is_named(media):
    paths = [media.save(pdf(RED)), media.save(encode(noise(), "PPM"))]
    document, image = media.run("pages", 0, *paths, env={"PATH": str(media.folder)})
    assert "needs pdfinfo, which is not on the PATH; install Poppler" in document.error
    assert "needs ffmpeg" in image.error


def test_tiff_pages_of_different_kinds(media):
    pages = [noise("RGB", (20, 30)), noise("1", (41, 7)), noise("CMYK", (5, 9))]
    content = encode(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    result = media.decode(content)
    assert (result.error, len(result.images)) == (None, 3)
    for page, pixels in enumerate(result.images):
        assert_array_equal(pixels, pillow_pixels(content, page))


def test_a_tiff_thumbnail_is_no_page(media):
    thumbnail = noise(size=(4, 3))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    content = encode(noise(), "TIFF", save_all=True, append_images=[thumbnail])
    assert_array_equal(media.decode(content).image, noise())


@pytest.mark.parametrize("layout", ["rgb48le", "rgba64le"])
def test_16_bit_colour_tiff(media, layout):
    command = ["ffmpeg", "-v", "error", "-f", "rawvideo", "-pix_fmt", layout, "-s", "12x9", "-i", "-"]
    samples = np.random.default_rng(0).bytes(12 * 9 * (6 if layout == "rgb48le" else 8))
    path = media.folder / "deep.tiff"
    subprocess.run([*command, path], input=samples, check=True)
    assert_array_equal(media.decode(path).image, pillow_pixels(path.read_bytes()))


def tiled_tiff(samples, photometric, extra_sample, planar):
    """Pillow writes neither tiles nor separate planes. The tiles are 16 x 16, and overhang the edges."""
    height, width, channels = samples.shape
    padded = np.pad(samples, ((0, -height % 16), (0, -width % 16), (0, 0)))
    planes = np.dsplit(padded, channels) if planar else [padded]
    corners = [(y, x) for y in range(0, height, 16) for x in range(0, width, 16)]
    tiles = [plane[y : y + 16, x : x + 16].tobytes() for plane in planes for y, x in corners]
    count, size = len(tiles), len(tiles[0])
    tables = 8 + count * size
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 262: photometric, 277: channels}
    tags |= {284: 1 + planar, 322: 16, 323: 16, 324: tables, 325: tables + 4 * count}
    tags |= {} if extra_sample is None else {338: extra_sample}
    entries = [struct.pack("<HHII", tag, 4, count if tag in (324, 325) else 1, tags[tag]) for tag in tags]
    header = b"II*\0" + struct.pack("<I", tables + 8 * count)
    directory = struct.pack(f"<{2 * count}IH", *range(8, tables, size), *[size] * count, len(tags))
    return b"".join([header, *tiles, directory, *entries, bytes(4)])


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("mode", "photometric", "extra_sample"),
    [("L", 1, None), ("LA", 1, 2), ("RGB", 2, None), ("RGBA", 2, 2), ("RGBa", 2, 1), ("CMYK", 5, None)],
)
def test_tiled_tiff(media, mode, photometric, extra_sample, planar):
    image = noise("RGBA").convert(mode) if mode == "RGBa" else noise(mode)
    samples = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)
    depths = [samples] if mode == "CMYK" else [samples, samples.astype("<u2") * 256 + 77]
    for result in media.decode_all(tiled_tiff(s, photometric, extra_sample, planar) for s in depths):
        assert_array_equal(result.image, over_white(image))


def test_a_float_tiff_is_refused_by_name(media):
    assert "this kind of TIFF is not supported" in media.decode(encode(noise("F"), "TIFF")).error
