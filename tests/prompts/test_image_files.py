"""Images as phones, scanners, editors and interrupted downloads leave them."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin, TiffImagePlugin
from skimage import data

from tests.prompts.factories import clip, distance, encoded, numbered_frames, picture, to_hdr
from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.images import decode_pages

PAGES = [picture(40, 30, 0), picture(30, 50, 1).convert("L"), picture(20, 20, 2)]
COFFEE = Image.fromarray(data.coffee()).reduce(4)


def pages(content, max_pixels=2**26, max_frames=1):
    return [page.copy() for page in decode_pages(content, max_pixels, max_frames, lambda: None)]


def only(content, **options):
    (page,) = pages(content, **options)
    return page


def tiff(*images_and_tags):
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, tags in images_and_tags:
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    return file.getvalue()


def with_chunk(png, kind, body, is_intact=True):
    checksum = zlib.crc32(kind + body) ^ (not is_intact)
    return png[:33] + struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum) + png[33:]


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_every_page_of_a_tiff_is_read(compression):
    found = pages(encoded(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:], compression=compression))
    assert [distance(got, page.convert("RGB")) for got, page in zip(found, PAGES, strict=True)] == [0, 0, 0]


def test_each_page_has_its_own_turn_and_previews_are_no_pages():
    first, second = pages(tiff((PAGES[0], {}), (PAGES[2], {254: 1}), (PAGES[0], {274: 6})))
    assert distance(first, PAGES[0]) == distance(second, PAGES[0].rotate(-90, expand=True)) == 0


def test_every_picture_of_a_heic_is_read():
    collection, file = pillow_heif.from_pillow(picture(64, 48)), io.BytesIO()
    collection.add_from_pillow(picture(48, 64, 1))
    collection.save(file, primary_index=1)
    assert [page.size for page in pages(file.getvalue())] == [(64, 48), (48, 64)]


def test_a_tiff_that_is_cut_off_loses_no_page_in_silence():
    whole = tiff(*[(page, {}) for page in PAGES])
    for length in range(8, len(whole) - 16, 97):
        with pytest.raises(RequestError, match="cut off"):
            pages(whole[:length])


def test_each_page_is_held_to_the_limit_on_pixels():
    with pytest.raises(RequestError, match=r"30x50 .*--max-image-pixels"):
        pages(tiff(*[(page, {}) for page in PAGES]), max_pixels=1200)


def test_a_fax_gets_square_pixels():
    width, height = only(encoded(Image.new("1", (204, 98)), "TIFF", compression="group4", dpi=(204, 98))).size
    assert width == height


def test_the_other_pictures_of_a_phones_jpeg_are_no_pages():
    assert distance(only(encoded(PAGES[0], "MPO", save_all=True, append_images=PAGES[1:])), PAGES[0]) < 4


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_max_frames_spreads_pictures_over_an_animation(format):
    first, *others = numbered_frames(41)[::10]
    animation = encoded(first, format, save_all=True, append_images=others)
    for count, levels in [(1, [0]), (3, [0, 100, 200]), (9, [0, 50, 100, 150, 200])]:
        assert [np.mean(frame) for frame in pages(animation, max_frames=count)] == pytest.approx(levels, abs=3)


@pytest.mark.parametrize("format", ["JPEG2000", "PPM"])
def test_scanners_formats_are_read(format):
    assert distance(only(encoded(COFFEE, format)), COFFEE) == 0


@pytest.mark.parametrize("kind", ["png", "bmp"])
def test_an_icon_gives_its_largest_picture(kind):
    assert distance(only(encoded(picture(64, 64), "ICO", bitmap_format=kind)), picture(64, 64)) == 0


@pytest.mark.parametrize(("max_pixels", "size"), [(120_000, (400, 300)), (119_999, (200, 150)), (2000, (50, 38))])
def test_a_large_jpeg_is_decoded_smaller(max_pixels, size):
    assert distance(only(encoded(picture(400, 300), "JPEG"), max_pixels=max_pixels), picture(*size)) < 4


def test_a_jpeg_of_200_million_pixels_is_taken_and_one_that_would_fill_the_memory_is_not():
    def claiming(width, height, **options):
        file = encoded(Image.new("L", (8, 8), 128), "JPEG", **options)
        return file.replace(b"\x08\0\x08\0\x08\x01", b"\x08" + struct.pack(">HH", height, width) + b"\x01")

    assert only(claiming(16320, 12240), max_pixels=2**22).size == (2040, 1530)
    for file in (claiming(16320, 12240, progressive=True), claiming(60000, 60000)):
        with pytest.raises(RequestError, match="--max-image-pixels"):
            only(file)


@pytest.mark.parametrize(
    ("format", "options", "tail"),
    [("JPEG", {}, 2), ("JPEG", {"progressive": True}, 2), ("PNG", {}, 20), ("GIF", {}, 1)],
)
def test_a_file_may_lack_its_end_marker_but_no_pixel(format, options, tail):
    whole = encoded(COFFEE, format, **options)
    for missing in range(1, tail + 1):
        assert distance(only(whole[:-missing]), only(whole)) == 0
    assert distance(only(whole + b"a phone's motion clip"), only(whole)) == 0
    for length in (20, len(whole) // 2, len(whole) - 200):
        with pytest.raises(RequestError, match="cut off"):
            only(whole[:length])


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "BMP", "JPEG2000"])
def test_half_a_file_is_named_as_cut_off(format):
    whole = encoded(COFFEE, format)
    with pytest.raises(RequestError, match="cut off"):
        only(whole[: len(whole) // 2])


def test_a_png_is_not_refused_over_its_metadata():
    history = b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))
    for chunk in [(b"zTXt", history), (b"tEXt", b"a\0b", False), (b"iCCP", b"a\0\0b", False)]:
        assert distance(only(with_chunk(encoded(COFFEE), *chunk)), COFFEE) == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"iVBORw0KGgoAAAANSUhEUg", "encoded twice"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\xff\x0a\xfa\x7f", "JPEG XL"),
        (clip(numbered_frames(1)), "MP4 or MOV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_came_in_place_of_an_image_is_named(content, cause):
    with pytest.raises(RequestError, match=cause):
        only(content)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_colour_profile_is_applied(format):
    stored = Image.merge("RGB", picture(64, 48).split()[::-1])
    assert distance(only(encoded(stored, format, icc_profile=RED_FOR_BLUE)), picture(64, 48)) < 4


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "CMYK"])
@pytest.mark.parametrize("profile", [SRGB, b"junk", SRGB[:200]], ids=["sRGB", "junk", "cut"])
def test_an_srgb_or_unusable_profile_changes_no_pixel(mode, profile):
    image = COFFEE.convert(mode)
    assert distance(only(encoded(image, "TIFF", icc_profile=profile)), image.convert("RGB")) == 0


def test_an_hdr_still_is_near_its_sdr_picture():
    stored = Image.fromarray(np.rint(255 * to_hdr(COFFEE, "pq")).astype(np.uint8))
    heic = io.BytesIO()
    pillow_heif.from_pillow(stored).save(heic, quality=95, color_primaries=9, transfer_characteristics=16)
    assert distance(stored, COFFEE) > 20
    for file in (with_chunk(encoded(stored), b"cICP", bytes([9, 16, 0, 1])), heic.getvalue()):
        assert distance(only(file), COFFEE) < 8


def test_floats_a_little_above_one_are_white():
    ramp = np.array([[0, 0.2, 1, 1.05]], np.float32)
    assert np.asarray(only(encoded(Image.fromarray(ramp), "TIFF")))[0, :, 0].tolist() == [0, 51, 255, 255]
