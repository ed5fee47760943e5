"""Decode an image into what a person would see: upright, 8-bit sRGB, on white, and every page."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from numbers import Real
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.cache import Check
from whimbrel.prompts.media.colors import apply_codes, apply_profile, is_hdr, to_bytes, to_rgb
from whimbrel.prompts.media.image_files import check_pixels, load_image
from whimbrel.prompts.media.sources import as_array, open_encoded

_PAGED_FORMATS = ("TIFF", "HEIF")  # in the others, further pictures are an animation's frames
_PREVIEW_OR_MASK = 0b101  # in TIFF's NewSubfileType
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(content: Any, max_pixels: int) -> Image.Image:
    """Of a file with several pictures, the first. A caller's own image is never changed."""
    with opened(content, max_pixels) as image:
        return as_seen(image, max_pixels)


def decode_pages(content: Any, max_pixels: int, max_frames: int, check: Check) -> Iterator[Image.Image]:
    """All pages of a file, or up to `max_frames` spread over an animation. Each is valid until the next is taken."""
    with opened(content, max_pixels) as image:
        if image is not content and image.format in _PAGED_FORMATS:
            yield from _pages(image, max_pixels, check)
            return
        wanted = [0]
        if image is not content and max_frames > 1:
            with _naming_damage():
                last = getattr(image, "n_frames", 1) - 1
            wanted = np.linspace(0, last, min(max_frames, last + 1)).round().astype(int).tolist()
        if wanted == [0]:
            yield as_seen(image, max_pixels)
            return
        for number in turn_through(image, max_pixels, check):
            if number in wanted:
                yield as_seen(image, max_pixels)


@contextmanager
def opened(content: Any, max_pixels: int) -> Iterator[Image.Image]:
    stream = open_encoded(content)
    if stream is None:
        yield content if isinstance(content, Image.Image) else _from_array(as_array(content))
        return
    with stream:
        with _naming_damage():
            image = load_image(stream, max_pixels)
        yield image


def turn_through(image: Image.Image, max_pixels: int, check: Check) -> Iterator[int]:
    """Decode each picture of an open file in turn, and give its number."""
    for number in count():
        with _naming_damage(f"Page or frame {number + 1} of the image"):
            try:
                image.seek(number)
            except EOFError:
                return
            check_pixels(image.width, image.height, max_pixels)
            image.load()
        yield number
        check()


def as_seen(image: Image.Image, max_pixels: int) -> Image.Image:
    check_pixels(image.width, image.height, max_pixels)
    with _naming_damage():
        image.load()
        turn = _TURNS.get(_orientation(image))
        image = _to_srgb(image)
        return image if turn is None else image.transpose(turn)


def with_square_pixels(image: Image.Image, stretch: float, max_pixels: int) -> Image.Image:
    """`stretch` is a stored pixel's width over its height. One that no device has is taken for a mistake."""
    width = max(1, round(image.width * stretch)) if 0.25 <= stretch <= 4 else image.width
    if width == image.width:
        return image
    check_pixels(width, image.height, max_pixels)
    return image.resize((width, image.height))


def describe_image(image: Image.Image) -> tuple[str, bytes]:
    """All that `decode_image` reads of an image object."""
    with _naming_damage():  # an opened file is decoded only now
        pixels = image.tobytes()
    palette = image.getpalette("RGBA") if image.mode in ("P", "PA") else None
    info = [image.info.get(key) for key in ("transparency", "icc_profile", "color_codes")]
    return repr((image.mode, image.size, palette, info, _orientation(image))), pixels


@contextmanager
def _naming_damage(subject: str = "The image") -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RequestError("The image has more pixels than can be decoded (--max-image-pixels); shrink it.") from None
    except Exception as error:  # each decoder reports damage in a way of its own
        raise RequestError(f"{subject} is damaged, cut off or of a rare kind ({error!s:.200}).") from None


def _pages(image: Image.Image, max_pixels: int, check: Check) -> Iterator[Image.Image]:
    for number in turn_through(image, max_pixels, check):
        tags = getattr(image, "tag_v2", {})
        kind = tags.get(ExifTags.Base.NewSubfileType)
        if number > 0 and isinstance(kind, int) and kind & _PREVIEW_OR_MASK:
            continue
        page = as_seen(image, max_pixels)
        across, down = tags.get(ExifTags.Base.XResolution), tags.get(ExifTags.Base.YResolution)
        if isinstance(across, Real) and isinstance(down, Real) and float(across) > 0:  # a fax has 204 by 98 to the inch
            page = with_square_pixels(page, float(down) / float(across), max_pixels)
        yield page


def _to_srgb(image: Image.Image) -> Image.Image:
    primaries, transfer = image.info.get("color_codes", (0, 0))
    if (profile := image.info.get("icc_profile")) and isinstance(profile, bytes) and not is_hdr(transfer):
        return apply_profile(image, profile)
    return apply_codes(to_rgb(image), primaries, transfer)


def _orientation(image: Image.Image) -> Any:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged EXIF is common, and says nothing of the pixels
        return None
    return orientation if isinstance(orientation, int) else None


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise RequestError(f"An image array must be [height, width, channels] or its transpose, not {array.shape}.")
    return Image.fromarray(np.ascontiguousarray(to_bytes(array, is_16_bit=array.dtype == np.uint16)))
