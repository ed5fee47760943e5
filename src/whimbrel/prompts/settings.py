"""The settings of prompts and media."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from whimbrel.core.request import Modality
from whimbrel.core.settings import Settings, byte_size, number, one_of, option, switch, whole_number

MAX_ITEMS = 2048  # of each kind in a prompt, unless --limit-mm-per-prompt names that kind
PDF_MODES = ("auto", "text", "pages")
MAX_DECODE_SECONDS = 600.0  # behind a server, unless --max-decode-seconds is given


def _file(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.path.isfile(os.path.expanduser(value)):
        raise ValueError("must be a file that exists")
    return os.path.abspath(os.path.expanduser(value))


def _folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.path.isdir(os.path.expanduser(value)):
        raise ValueError("must be a folder that exists")
    return str(Path(value).expanduser().resolve())


def _folders(value: Any) -> tuple[str, ...]:
    return tuple(map(_folder, value if isinstance(value, list | tuple) else [value]))


def _counts(value: Any) -> dict[str, int]:
    try:
        if isinstance(value, str):
            value = json.loads(value) if "{" in value else dict(pair.split("=") for pair in value.split(","))
        if not isinstance(value, Mapping):
            raise ValueError
        counts = {str(name).strip(): whole_number(0)(count) for name, count in value.items()}
        if not set(counts) <= set(get_args(Modality)):
            raise ValueError
    except ValueError:
        raise ValueError('must give counts for image, audio or video, as image=4,video=1 or {"image": 4}') from None
    return counts


@dataclass(frozen=True)
class PromptSettings(Settings):
    chat_template: str | None = option(None, "file of a Jinja chat template, in place of the model's", _file)
    max_prompt_characters: int = option(
        2**23, "longest prompt or conversation, tools included and media not", whole_number(1)
    )
    # Gemma 4's template takes time by the square of the messages: 5 seconds for 1,000 on a slow core.
    max_template_seconds: float = option(
        60.0, "processor time that the chat template may take over one request", number(0.001, 86400)
    )
    allowed_local_media_path: tuple[str, ...] = option(
        (), "folders whose files a request may name; a relative path starts at the first", _folders
    )
    allow_private_media: bool = option(False, "fetch media from private and loopback addresses too", switch)
    limit_mm_per_prompt: dict[str, int] | None = option(  # noqa: RUF009
        None, f"most items in a prompt, such as image=4,video=1 (default: {MAX_ITEMS} of each kind)", _counts
    )
    max_image_tokens: int | None = option(
        None, "most tokens that one image is encoded into (default: the model's)", whole_number(1)
    )
    video_fps: float | None = option(
        None, "frames taken from a second of video (default: the model's)", number(0.001, 1000)
    )
    video_max_frames: int | None = option(
        None, "most frames taken from a video (default: the model's)", whole_number(1, 4096)
    )
    pdf_mode: str = option(
        "auto", "give a PDF to the model as text or as pages; auto is pages if it takes images", one_of(*PDF_MODES)
    )
    max_media_bytes: int = option(128 * 2**20, "largest encoded image, recording or clip", byte_size)
    max_request_media_bytes: int = option(
        2 * 2**30, "largest sum of a prompt's media, both encoded and once processed", byte_size
    )
    max_image_pixels: int = option(
        2**26,
        "largest image, page or video frame, in pixels; a larger JPEG is decoded smaller",
        whole_number(1, 178_956_970),  # Pillow takes no more
    )
    max_media_seconds: float = option(3600.0, "longest recording or clip", number(0.001, 1e6))
    max_decode_seconds: float | None = option(
        None,
        f"processor time that a prompt's media may take (default: {MAX_DECODE_SECONDS:g}; offline, any)",
        number(0.001, 1e6),
    )
    media_timeout_seconds: float = option(30.0, "time that fetching one URL may take", number(0.001, 86400))
    # Enough for the images of one full SmolVLM context, so that no turn of a conversation processes one again.
    processor_cache_memory: int = option(128 * 2**20, "size of the cache of decoded and processed media", byte_size)

    def max_items(self, modality: Modality) -> int:
        return (self.limit_mm_per_prompt or {}).get(modality, MAX_ITEMS)
