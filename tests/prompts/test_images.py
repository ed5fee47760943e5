import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from tests.prompts.factories import distance, encoded, picture
from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.images import decode_image
from whimbrel.prompts.media.sources import fingerprint

WHITE = (255, 255, 255)


def decode(content, max_pixels=2**26):
    image = decode_image(content, max_pixels)
    assert image.mode == "RGB"
    return image


def save(image, format, **options):
    if format != "HEIC":
        return encoded(image, format, **options)
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def png_claiming(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(100))) + chunk(b"IEND", b"")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"])
def test_every_format_gives_the_picture(format):
    assert distance(decode(save(picture(64, 48), format)), picture(64, 48)) < 4


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_an_image_is_turned_upright_once(format, orientation):
    stored = picture(24, 16)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(stored, exif=exif(orientation)))))
    options = {} if format == "TIFF" else {"quality": 95}
    assert distance(decode(save(stored, format, exif=exif(orientation), **options)), upright) < 4


@pytest.mark.parametrize("junk", [b"Exif\0\0junk", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff", exif(0), exif(99)])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_is_ignored(format, junk):
    assert distance(decode(encoded(picture(), format, exif=junk)), decode(encoded(picture(), format))) == 0


def palette_image(colours):
    image = Image.new("P", (8, 8))
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(palette_image([200, 0, 0]), transparency=0), WHITE),
        (encoded(palette_image([0, 0, 0]), transparency=b"\x80"), (127, 127, 127)),
        (encoded(palette_image([200, 0, 0]), "GIF", transparency=0), WHITE),
        (encoded(Image.new("RGB", (8, 8), (9, 8, 7)), transparency=(9, 8, 7)), WHITE),
        (encoded(Image.new("L", (8, 8), 9), transparency=9), WHITE),
        (encoded(Image.new("1", (8, 8), 0), transparency=0), WHITE),
        (encoded(Image.new("I;16", (8, 8), 900), transparency=900), WHITE),
        (encoded(Image.new("LA", (8, 8), (0, 128))), (127, 127, 127)),
        (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("RGBA", (8, 8), (200, 0, 0, 0)), "WEBP", lossless=True, exact=True), WHITE),
        (Image.new("RGBa", (8, 8), (128, 0, 0, 128)), (255, 127, 127)),
        (np.zeros((8, 8, 4), np.uint8), WHITE),
    ],
    ids=lambda value: "",
)
def test_every_kind_of_transparency_is_blended_onto_white(content, colour):
    assert decode(content).getcolors() == [(64, colour)]


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_16_bit_grey_is_scaled_not_clipped(format, dtype):
    ramp = (np.arange(256).reshape(1, 256) * 257).astype(dtype)
    assert np.asarray(decode(encoded(Image.fromarray(ramp), format)))[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("L", "JPEG"), ("P", "PNG")])
def test_other_colour_spaces_become_rgb(mode, format):
    image = picture().convert(mode)
    assert distance(decode(encoded(image, format)), image.convert("RGB")) < 4


def test_an_animation_gives_its_first_frame():
    animation = encoded(picture(seed=1), "GIF", save_all=True, append_images=[picture(seed=2)])
    assert distance(decode(animation), picture(seed=1)) < 4


@pytest.mark.parametrize(
    "convert", [lambda a: a, lambda a: a.transpose(2, 0, 1), lambda a: a / 255, lambda a: a.astype(np.uint16) * 257]
)
def test_arrays_are_read_in_either_layout_and_any_depth(convert):
    assert distance(decode(convert(np.asarray(picture()))), picture()) == 0


@pytest.mark.parametrize("size", [(9000, 9000), (40_000, 40_000), (1, 2**26), (2**18 + 1, 1)])
def test_a_huge_raster_is_refused_from_its_header(size):
    with pytest.raises(RequestError, match="--max-image-pixels"):
        decode(png_claiming(*size))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "an SVG drawing"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "Send JPEG"),
        (encoded(picture(256, 256), "JPEG")[:1000], "damaged"),
        (save(picture(64, 48), "HEIC")[:100], "damaged"),
        (np.zeros((8, 8, 8)), "array must be"),
        (np.full((8, 8, 3), np.nan), "NaN"),
        (object(), "not media"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_image_is_refused_with_the_cause(content, cause):
    with pytest.raises(RequestError, match=cause):
        decode(content)


def test_the_name_of_an_image_object_covers_all_that_shapes_it():
    pixels = bytes(range(150)) * 30
    hidden, turned = palette_image([1, 2, 3]), palette_image([1, 2, 3])
    hidden.info["transparency"] = 0
    turned.info["exif"] = exif(6)
    images = [
        Image.frombytes("L", (30, 150), pixels),
        Image.frombytes("L", (150, 30), pixels),
        Image.frombytes("P", (150, 30), pixels),
        np.frombuffer(pixels, np.uint8).reshape(30, 150),
        np.frombuffer(pixels, np.uint8).reshape(150, 30),
        np.frombuffer(pixels, np.int8).reshape(150, 30),
        pixels,
        palette_image([1, 2, 3]),
        palette_image([3, 2, 1]),
        hidden,
        turned,
    ]
    assert len({fingerprint(image) for image in images}) == len(images)
    assert fingerprint(picture()) == fingerprint(picture())
