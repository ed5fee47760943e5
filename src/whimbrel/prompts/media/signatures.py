"""Say what a file is that could not be opened, from its first bytes."""

import re

HEAD_BYTES = 4096

# The first that matches. Each completes "it is ...".
_KINDS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself",
    rb"(\xef\xbb\xbf)?\s*(?i:<!doctype html|<html)": "a web page; give the address of the file itself",
    rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg": "an SVG drawing; export it as PNG",
    rb"%PDF": "a PDF",
    rb"PK\x03\x04": "a ZIP archive or an office document",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL, which is not supported",
    rb"#EXTM3U": "a playlist, which only names other files",
    rb"(b')?(data:|iVBOR|/9j/|R0lGOD|UklGR|SUQz|T2dnUw|GkXfo|AAAA.{4}eXB)": (
        "base64 text: it was encoded twice, or its data URL lacks ;base64"
    ),
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II[*+]\0|MM\0[*+]|....ftyp(avif|heic|heix|mif1)": "an image",
    rb"....ftyp": "MP4 or MOV",
    rb"\x1a\x45\xdf\xa3": "WebM or Matroska",
    rb"\x1f\x43\xb6\x75|\x43\xb6\x75": "a later chunk of a WebM recording; join all chunks, from the first",
    rb"RIFF....WAVE|ID3|OggS|fLaC": "a recording",
}
_OWN_KINDS = {
    "image": ("an image",),
    "audio": ("MP4 or MOV", "WebM or Matroska", "a recording"),
    "video": ("MP4 or MOV", "WebM or Matroska"),
}


def describe(head: bytes, modality: str) -> str:
    """A clause such as "it is empty", for a file that was sent as that modality."""
    kind = next((kind for pattern, kind in _KINDS.items() if re.match(pattern, head, re.DOTALL)), None)
    if kind is None:
        return f"it starts with {head[:16]!r}"
    if kind in _OWN_KINDS[modality]:
        return f"it is {kind}, but cut off, damaged, or encoded in a way that is not supported"
    return f"it is {kind}"
