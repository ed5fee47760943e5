"""Open an encoded image as leniently as viewers do, so long as no pixel is lost."""

import io
import zlib
from typing import BinaryIO

from PIL import Image
from PIL.IcoImagePlugin import IcoFile
from PIL.JpegImagePlugin import JpegImageFile

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.signatures import HEAD_BYTES, describe

# Pillow knows many more, some by running other programs; a stranger's bytes meet only these.
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"
_ICON_START = b"\0\0\1\0"
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_DISPLAY_CHUNKS = (b"eXIf", b"cICP", b"iCCP")
_MAX_PNG_CHUNKS = 2**17  # that are sorted out, which takes a tenth of a second
_MAX_JPEG_PIXELS = 2**28  # a phone's largest sensor has 200 million
# Resizing takes memory by the length of a side, however thin the picture. So past this, it counts as that thick.
_MAX_THIN_SIDE, _MIN_THICKNESS = 2**16, 256


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if not 0 < width * height <= max_pixels:
        raise RequestError(
            f"{width}x{height} pixels cannot be taken; the range is 1 to {max_pixels} (--max-image-pixels)."
        )
    if max(width, height) > (longest := max(_MAX_THIN_SIDE, max_pixels // _MIN_THICKNESS)):
        raise RequestError(f"{width}x{height} pixels cannot be taken; a side may have {longest} (--max-image-pixels).")


def load_image(stream: BinaryIO, max_pixels: int) -> Image.Image:
    """With its first page or frame decoded. The others are read from `stream` later."""
    head = stream.read(HEAD_BYTES)
    try:
        return _load(stream, head, max_pixels)
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        stream.seek(0)
        if head.startswith(_PNG_START):
            return _load_png_pixels(stream.read(), max_pixels, error)
        if head.startswith(_JPEG_START):
            return _load_unfinished_jpeg(stream.read(), max_pixels, error)
        if isinstance(error, Image.UnidentifiedImageError):
            raise RequestError(
                f"The image cannot be read: {describe(head, 'image')}. "
                "Send JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC."
            ) from None
        raise


def _load(stream: BinaryIO, head: bytes, max_pixels: int) -> Image.Image:
    stream.seek(0)
    image: Image.Image
    if head.startswith(_JPEG_START):
        # Not as MPO, whose other pictures are previews, maps of depth or gain, or the other eye's view.
        image = JpegImageFile(stream)
        _shrink_jpeg(image, stream, max_pixels)
    elif head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head[:64]:
        from pillow_heif import HeifImageFile

        image = HeifImageFile(stream)
    elif head.startswith(_ICON_START) and head[4:8] != b"ftyp":
        image = IcoFile(stream).frame(0)  # the largest; `Image.open` would decode it before its size is checked
    else:
        image = Image.open(stream, formats=_FORMATS)
    check_pixels(image.width, image.height, max_pixels)
    image.load()
    if codes := _color_codes(image, head):
        image.info["color_codes"] = codes
    return image


def _color_codes(image: Image.Image, head: bytes) -> tuple[int, int] | None:
    """H.273's primaries and transfer, which Pillow does not hand on."""
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    if image.format == "PNG" and len(box := head.partition(b"\0\0\0\x04cICP")[2]) >= 2:
        return box[0], box[1]
    has_gain_map = b"tmap" in head[:64]  # and so the codes of several pictures
    if image.format == "AVIF" and not has_gain_map and len(box := head.partition(b"colrnclx")[2]) >= 4:
        return box[1], box[3]
    return None


def _shrink_jpeg(image: JpegImageFile, stream: BinaryIO, max_pixels: int) -> None:
    """Have one that is too large decoded at a half, a quarter or an eighth of its size."""
    width, height = image.size
    if width * height <= max_pixels:
        return
    # The header has been read, through that of the first scan. With several scans, libjpeg holds all of them.
    stream.seek(-(8 + 2 * image.layers), io.SEEK_CUR)
    is_one_scan = stream.read(2) == _JPEG_SCAN and not image.info.get("progressive")
    if width * height > (_MAX_JPEG_PIXELS if is_one_scan else 2 * max_pixels):
        return
    for factor in (2, 4, 8):
        if -(-width // factor) * -(-height // factor) <= max_pixels:
            image.draft(None, (max(1, width // factor), max(1, height // factor)))
            return


def _load_unfinished_jpeg(data: bytes, max_pixels: int, failure: Exception) -> Image.Image:
    """Some cameras leave out the end marker. If no filler before it changes the picture, nothing else is missing."""
    data = data.removesuffix(_JPEG_END[:1])
    image, filled = (_load(io.BytesIO(data + tail + _JPEG_END), data[:16], max_pixels) for tail in (b"", b"U" * 256))
    if image.tobytes() != filled.tobytes():
        raise failure
    return image


def _load_png_pixels(data: bytes, max_pixels: int, failure: Exception) -> Image.Image:
    """Without the chunks that change no pixel: Pillow refuses a file over one that is large, damaged or cut off."""
    kept, start = bytearray(_PNG_START), len(_PNG_START)
    for _ in range(_MAX_PNG_CHUNKS):
        length, kind = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        chunk = data[start : start + length + 12]
        if not chunk or kind == b"IEND":
            break
        is_intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind == b"IDAT" and len(chunk) < length + 12:  # what it lacks may be no more than checksums
            body = chunk[8 : 8 + length]
            kept += len(body).to_bytes(4) + kind + body + bytes(4)
        elif kind in _PNG_PIXEL_CHUNKS or (kind in _PNG_DISPLAY_CHUNKS and is_intact):
            kept += chunk
        start += len(chunk)
    try:
        return _load(io.BytesIO(kept), bytes(kept[:HEAD_BYTES]), max_pixels)
    except Image.UnidentifiedImageError:
        raise OSError("its header is incomplete or wrong") from failure
