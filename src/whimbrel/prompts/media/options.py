"""Check what a request asks of its media, before any of it is fetched."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, get_args

from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.core.settings import number, one_of, whole_number
from whimbrel.prompts.messages import MediaPart
from whimbrel.prompts.processors.base import Processor
from whimbrel.prompts.settings import PromptSettings

_MAX_FRAMES = 256  # that a request may ask for, unless the operator or the model allows more
_COMMON: dict[Modality, dict[str, Callable[[Any], Any]]] = {
    "image": {"detail": one_of("auto", "low", "high", "original"), "max_image_tokens": whole_number(1)},
    "audio": {},
    "video": {"fps": number(0.001, 1000), "max_frames": whole_number(1)},
}
# These are about one file, so a request cannot give them for all.
_OF_A_PART: dict[Modality, dict[str, Callable[[Any], Any]]] = {
    "image": {"max_frames": whole_number(1, _MAX_FRAMES)},
    "audio": {},
    "video": {"start_time": number(0, 1e9), "end_time": number(0, 1e9), "size": whole_number(1, 4096)},
}


def read_multi_modal_data(data: Any) -> list[MediaPart]:
    """vLLM's form: for each modality, one item or a list of them."""
    if data is None:
        return []
    if not isinstance(data, Mapping) or not set(data) <= set(get_args(Modality)):
        raise RequestError("multi_modal_data must map image, audio or video to items.", "multi_modal_data")
    parts = []
    for modality, items in data.items():
        if items is not None:
            sources = items if _is_several(modality, items) else [items]
            parts += [
                MediaPart(modality, item, f"multi_modal_data.{modality}[{at}]") for at, item in enumerate(sources)
            ]
    return parts


def _is_several(modality: Modality, items: Any) -> bool:
    if not isinstance(items, list | tuple):
        return modality != "audio" and getattr(items, "ndim", 0) == {"image": 4, "video": 5}[modality]
    if modality == "image" or not items:
        return True
    if isinstance(items[-1], Real | Mapping):  # samples, (samples, rate) or (frames, metadata)
        return False
    is_frame = hasattr(items[0], "getpixel") or getattr(items[0], "ndim", 0) == 3
    return not (modality == "video" and is_frame)


def with_options(
    parts: list[MediaPart], kwargs: Any, processor: Processor | None, settings: PromptSettings
) -> list[MediaPart]:
    """Give each part its `Options`: the part's own over the request's over the server's, within the server's caps."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise RequestError("mm_processor_kwargs must be an object.", "mm_processor_kwargs")
    if not parts:
        return parts
    assert processor
    for modality, count in Counter(part.modality for part in parts).items():
        if count > (limit := settings.max_items(modality)):
            raise RequestError(
                f"The prompt has {count} {modality} items, and --limit-mm-per-prompt allows {limit}.",
                [part for part in parts if part.modality == modality][limit].param,
            )
    parsers = {kind: {**_COMMON[kind], **processor.accepted_kwargs.get(kind, {})} for kind in processor.placeholders}
    known = sorted({name for table in parsers.values() for name in table})
    asked = {name: value for name, value in (kwargs or {}).items() if value is not None}
    if unknown := [name for name in asked if name not in known]:
        raise RequestError(
            f"mm_processor_kwargs has {unknown[0]!r:.60}; this model takes {', '.join(known)}.", "mm_processor_kwargs"
        )
    result = []
    for part in parts:
        table = parsers[part.modality]
        options = _parsed(asked, table, "mm_processor_kwargs")
        options |= _parsed(part.options, table | _OF_A_PART[part.modality], part.param)
        result.append(replace(part, options=_capped(options, part.modality, processor, settings)))
    return result


def _parsed(values: Mapping[str, Any], parsers: Mapping[str, Callable[[Any], Any]], param: str) -> dict[str, Any]:
    parsed = {}
    for name in values.keys() & parsers.keys():
        try:
            parsed[name] = parsers[name](values[name])
        except (ValueError, OverflowError) as error:
            raise RequestError(f"{name} in {param} {error}, not {values[name]!r:.60}.", param) from None
    return parsed


def _capped(
    options: dict[str, Any], modality: Modality, processor: Processor, settings: PromptSettings
) -> dict[str, Any]:
    if options.get("detail") != "low":  # the others all mean the model's own way, so they share a digest
        options.pop("detail", None)
    if modality == "image" and (most := settings.max_image_tokens):
        options["max_image_tokens"] = min(options.get("max_image_tokens", most), most)
    if modality == "video":
        if settings.video_fps:
            options.setdefault("fps", settings.video_fps)
        if settings.video_max_frames or "max_frames" in options:
            most = settings.video_max_frames or max(_MAX_FRAMES, processor.default_max_frames)
            options["max_frames"] = min(options.get("max_frames", most), most)
    return options
