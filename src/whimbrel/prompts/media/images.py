"""Decode an image into what a person would see: upright, 8-bit RGB, on white."""

from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.sources import as_array, open_encoded

# Pillow knows many more, some by running other programs; a stranger's bytes meet only these.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_ORIENTATION = 0x0112
# Resizing takes memory by the length of a side, however thin the picture. So past this, it counts as that thick.
_MAX_THIN_SIDE, _MIN_THICKNESS = 2**16, 256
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
    """Of an animation, the first frame. A caller's own image is never changed."""
    stream = open_encoded(content)
    try:
        if stream is not None:
            image = _open(stream)
        else:
            image = content if isinstance(content, Image.Image) else _from_array(as_array(content))
        check_pixels(image.width, image.height, max_pixels)
        image.load()
        turn = _TURNS.get(_orientation(image))
        image = _to_rgb(image)
        return image if turn is None else image.transpose(turn)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError("The image has more pixels than can be decoded (--max-image-pixels); shrink it.") from None
    except Exception as error:  # each decoder reports damage in a way of its own
        raise _damaged(error) from None
    finally:
        if stream is not None:
            stream.close()


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if not 0 < width * height <= max_pixels:
        raise RequestError(
            f"{width}x{height} pixels cannot be taken; the range is 1 to {max_pixels} (--max-image-pixels)."
        )
    if max(width, height) > (longest := max(_MAX_THIN_SIDE, max_pixels // _MIN_THICKNESS)):
        raise RequestError(f"{width}x{height} pixels cannot be taken; a side may have {longest} (--max-image-pixels).")


def describe_image(image: Image.Image) -> tuple[str, bytes]:
    """All that `decode_image` reads of an image object."""
    try:
        pixels = image.tobytes()
    except Exception as error:  # an opened file is decoded only now
        raise _damaged(error) from None
    palette = image.getpalette("RGBA") if image.mode in ("P", "PA") else None
    return repr((image.mode, image.size, palette, image.info.get("transparency"), _orientation(image))), pixels


def _damaged(error: Exception) -> RequestError:
    return RequestError(f"The image is damaged and cannot be decoded ({error!s:.200}).")


def _open(stream: BinaryIO) -> Image.Image:
    head = stream.read(64)
    stream.seek(0)
    if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head:
        from pillow_heif import HeifImageFile

        return HeifImageFile(stream)
    try:
        return Image.open(stream, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        found = f"starts with {head[:16]!r}" if head else "is empty"
        raise RequestError(
            f"The image cannot be read: it {found}. Send JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC."
        ) from None


def _orientation(image: Image.Image) -> Any:
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except Exception:  # damaged EXIF is common, and says nothing of the pixels
        return None
    return orientation if isinstance(orientation, int) else None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        grey = _to_bytes(values, is_16_bit=image.mode != "F")
        if isinstance(hidden := image.info.get("transparency"), int):
            grey[values == hidden] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        straight = image.convert({"La": "LA", "RGBa": "RGBA"}[image.mode]) if image.mode[-1] == "a" else image
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, straight.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_bytes(values: np.ndarray, is_16_bit: bool) -> np.ndarray:
    """Without a stated depth, white is the first of 1, 255 and 65535 that no value exceeds."""
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    highest = float(values.max())
    white = next((top for top in ((65535,) if is_16_bit else (1, 255, 65535)) if highest <= top), highest)
    return np.rint(values.clip(0) * (255 / white)).astype(np.uint8)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise RequestError(f"An image array must be [height, width, channels] or its transpose, not {array.shape}.")
    return Image.fromarray(np.ascontiguousarray(_to_bytes(array, is_16_bit=array.dtype == np.uint16)))
