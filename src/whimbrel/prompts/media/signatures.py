"""Say what a file is, from its first bytes."""

import re

from whimbrel.core.request import Modality

HEAD_BYTES = 4096
_PDF = rb"(\xef\xbb\xbf)?\s*%PDF-"

# The first that matches. Each completes "it is ...".
_KINDS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself",
    rb"(\xef\xbb\xbf)?\s*(?i:<!doctype html|<html)": "a web page; give the address of the file itself",
    rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg": "an SVG drawing; export it as PNG",
    _PDF: "a PDF",
    rb"PK\x03\x04": "a ZIP archive or an office document",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL, which is not supported",
    rb"#EXTM3U": "a playlist, which only names other files",
    rb"(b')?(data:|iVBOR|/9j/|R0lGOD|UklGR|SUQz|T2dnUw|GkXfo|AAAA.{4}eXB)": (
        "base64 text: it was encoded twice, or its data URL lacks ;base64"
    ),
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0\0\0\0|RIFF....WEBP": "an image",
    rb"II[*+]\0|MM\0[*+]|....ftyp(avif|heic|heix|mif1)": "an image",
    rb"\0...ftypM4[AB] ": "a recording",
    rb"\0...ftyp": "MP4 or MOV",
    rb"\x1a\x45\xdf\xa3": "WebM or Matroska",
    rb"\x1f\x43\xb6\x75|\x43\xb6\x75": "a later chunk of a WebM recording; join all chunks, from the first",
    rb"RIFF....WAVE|ID3[\x02-\x04]|\xff[\xfb\xf3\xf2\xf1\xf9]|OggS\0|fLaC[\0\x80]": "a recording",
}
_MODALITIES: dict[str | None, tuple[Modality, ...]] = {
    "an image": ("image",),
    "MP4 or MOV": ("video", "audio"),
    "WebM or Matroska": ("video", "audio"),
    "a recording": ("audio",),
}


def is_pdf(head: bytes) -> bool:
    return re.match(_PDF, head) is not None


def modalities_of(head: bytes) -> tuple[Modality, ...]:
    """What a file may be taken as, the likeliest first."""
    return _MODALITIES.get(_kind(head), ())


def describe(head: bytes, sent_as: Modality | None = None) -> str:
    """A clause such as "it is empty", for a file that could not be opened."""
    if (kind := _kind(head)) is None:
        return f"it starts with {head[:16]!r}"
    if sent_as in modalities_of(head):
        return f"it is {kind}, but cut off, damaged, or encoded in a way that is not supported"
    return f"it is {kind}"


def _kind(head: bytes) -> str | None:
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, head, re.DOTALL)), None)
