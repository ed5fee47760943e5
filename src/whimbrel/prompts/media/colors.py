"""Bring any depth, transparency and colour space to what models are trained on: 8-bit sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageFilter

# Codes of ITU-T H.273, by which clips, AVIF, HEIC and PNG name their colours.
_PQ, _HLG = 16, 18
_BT709, _BT2020, _DISPLAY_P3 = 1, 9, 12
_CHROMATICITIES = {  # x and y of red, green and blue
    _BT709: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)
_WHITE_NITS = 203  # of paper in an HDR picture (ITU-R BT.2408)
_KNEE = 0.7  # of white; what is brighter is squeezed into the rest of the range
_TABLE_SIDE = 52  # a node at every fifth level
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_NEAR_SRGB_LEVELS = 2  # by which the many sRGB profiles differ from each other


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparency is blended onto white. Colours are left in the image's own space."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        grey = to_bytes(values, is_16_bit=image.mode != "F")
        if isinstance(hidden := image.info.get("transparency"), int):
            grey[values == hidden] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        straight = image.convert({"La": "LA", "RGBa": "RGBA"}[image.mode]) if image.mode[-1] == "a" else image
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, straight.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def to_bytes(values: np.ndarray, is_16_bit: bool) -> np.ndarray:
    """Without a stated depth, white is the first of 1, 255 and 65535 that no value exceeds.

    Sharpening leaves some floats a little above 1, so those below 2 count as 1.
    """
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    highest = float(values.max())
    if highest < 2 and not is_16_bit:
        white = 1.0
    elif highest <= 255 and not is_16_bit:
        white = 255
    else:
        white = max(65535, highest)
    return np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)


def apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """`to_rgb`, through an ICC profile. As in viewers, one that is damaged or of other channels is passed over."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _PROFILE_MODES[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, KeyError, ImageCms.PyCMSError):
        return to_rgb(image)
    if "CMYK" in (mode, image.mode):
        return transform.apply(image) if mode == image.mode else to_rgb(image)
    if mode == "L" and Image.getmodebase(image.mode) != "L":
        return to_rgb(image)
    probe = Image.fromarray(np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    if np.abs(change).max() <= _NEAR_SRGB_LEVELS:
        return to_rgb(image)
    return transform.apply(to_rgb(image).convert(mode))


def is_hdr(transfer: int) -> bool:
    return transfer in (_PQ, _HLG)


def apply_codes(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """From RGB in the space that these H.273 codes name. Spaces that are close to sRGB are left as they are."""
    if primaries not in _CHROMATICITIES:
        primaries = _BT2020 if is_hdr(transfer) else _BT709
    if primaries == _BT709 and not is_hdr(transfer):
        return image
    return image.filter(_table(primaries, transfer if is_hdr(transfer) else 0))


@lru_cache(maxsize=2)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    axis = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(axis, axis, axis, indexing="ij")
    light = _to_light(np.stack([red, green, blue], axis=-1), transfer)
    to_srgb = np.linalg.solve(_to_xyz(_BT709), _to_xyz(primaries))
    light = np.einsum("oi,...i->...o", to_srgb, light).clip(min=0)
    if is_hdr(transfer):
        light = _compress_highlights(light)
    signal = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, signal.clip(0, 1).astype(np.float32))


def _to_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Linear, with white at 1. The curves of HDR are those of ITU-R BT.2100."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return nits / _WHITE_NITS
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        luminance = (scene * _to_xyz(_BT2020)[1]).sum(axis=-1, keepdims=True)
        nits = 1000 * luminance**0.2 * scene  # on the reference display
        return nits / _WHITE_NITS
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: int) -> np.ndarray:
    corners = np.array([(x, y, 1 - x - y) for x, y in _CHROMATICITIES[primaries]]).T
    x, y = _D65
    return corners * np.linalg.solve(corners, np.array([x, y, 1 - x - y]) / y)


def _compress_highlights(light: np.ndarray) -> np.ndarray:
    """The channels of a pixel are scaled alike, which keeps its hue."""
    peak = light.max(axis=-1, keepdims=True).clip(min=_KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    return light * (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
