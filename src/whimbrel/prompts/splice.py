"""Put processed items in the place of their placeholders."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from whimbrel.core.errors import RequestError
from whimbrel.core.request import MediaItem, Modality, Prompt
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import ProcessedItem, Processor


@dataclass(frozen=True)
class LoadedItem:
    modality: Modality
    digest: str
    item: ProcessedItem


def split_text(
    text: str, placeholders: Mapping[Modality, str], given: Sequence[Modality]
) -> tuple[list[str], list[int]]:
    """The texts around the placeholders, and for each placeholder the index in `given` of its item."""
    marks = {placeholders[modality] for modality in given}
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(marks, key=len, reverse=True)))})", text)
    found, wanted = Counter(pieces[1::2]), Counter(placeholders[modality] for modality in given)
    for mark in marks:
        if found[mark] != wanted[mark]:
            raise RequestError(
                f"The prompt has {found[mark]} of the placeholder {mark} for {wanted[mark]} media items; "
                "each item needs exactly one.",
                "prompt",
            )
    # Modalities may share a placeholder; their items then come in the order given.
    queues = {mark: iter([at for at, kind in enumerate(given) if placeholders[kind] == mark]) for mark in marks}
    return pieces[::2], [next(queues[mark]) for mark in pieces[1::2]]


def placed(processor: Processor, parts: Sequence[Sequence[LoadedItem]]) -> list[list[LoadedItem]]:
    seen: Counter[Modality] = Counter()

    def place(entry: LoadedItem) -> LoadedItem:
        item = processor.place(entry.item, entry.modality, seen[entry.modality])
        seen[entry.modality] += 1
        return LoadedItem(entry.modality, entry.digest, item)

    return [[place(entry) for entry in part] for part in parts]


def spread(
    texts: Sequence[str], parts: Sequence[Sequence[LoadedItem]], separators: Mapping[Modality, str]
) -> tuple[list[str], list[LoadedItem]]:
    """From texts around parts to texts around items. A separator stands between the pages or pieces of one part."""
    around = [texts[0]]
    for part, following in zip(parts, texts[1:], strict=True):
        around += [separators[entry.modality] for entry in part[1:]]
        around.append(following)
    return around, [entry for part in parts for entry in part]


def encode_around(
    encode: Callable[..., list[int]], texts: Sequence[str], loaded: Sequence[LoadedItem]
) -> list[list[int]]:
    """The ids before, between and after the items. `encode` is one of `TextEncoder`'s two ways."""
    heads = ["", *(entry.item.text_after for entry in loaded)]
    tails = [*(entry.item.text_before for entry in loaded), ""]
    return [
        encode(head + text + tail, is_start=at == 0)
        for at, (head, text, tail) in enumerate(zip(heads, texts, tails, strict=True))
    ]


def split_ids(
    processor: Processor, token_ids: list[int], loaded: Sequence[LoadedItem]
) -> tuple[list[list[int]], list[LoadedItem]] | None:
    """The ids around the items, and the items in order; None unless each has exactly one place.

    An item's place is its placeholder or, if the caller ran transformers' processor, the item's own tokens.
    """
    encode = processor.text.encode
    marks = {entry.modality: encode(processor.placeholders[entry.modality]) for entry in loaded}
    waiting = {modality: [entry for entry in loaded if entry.modality == modality] for modality in marks}
    around: list[list[int]] = [[]]
    ordered = []
    at = 0

    def stands_here(ids: list[int]) -> bool:
        return token_ids[at] == ids[0] and token_ids[at : at + len(ids)] == ids

    while at < len(token_ids):
        expanded = [queue[0] for queue in waiting.values() if queue and stands_here(queue[0].item.token_ids)]
        marked = [modality for modality, mark in marks.items() if stands_here(mark)]
        # The longest wins, as an image's tokens can look like a clip's first frame.
        entry = max(expanded, key=lambda entry: len(entry.item.token_ids), default=None)
        if entry and entry.item.token_ids != marks[entry.modality]:
            at += len(entry.item.token_ids)
            around.append([])
        elif marked:
            entry = next((waiting[modality][0] for modality in marked if waiting[modality]), None)
            if entry is None:
                return None
            at += len(marks[entry.modality])
            around[-1] += encode(entry.item.text_before)
            around.append(encode(entry.item.text_after))
        else:
            around[-1].append(token_ids[at])
            at += 1
            continue
        ordered.append(waiting[entry.modality].pop(0))
    return (around, ordered) if len(ordered) == len(loaded) else None


def join(
    processor: Processor | None, around: Sequence[list[int]], loaded: Sequence[LoadedItem], text: str | None
) -> PreparedPrompt:
    token_ids = list(around[0])
    media = []
    for entry, following in zip(loaded, around[1:], strict=True):
        start, item = len(token_ids), entry.item
        token_ids += item.token_ids
        media.append(MediaItem(entry.modality, entry.digest, start, len(token_ids), item.placeholder_id, item.num_rows))
        token_ids += following
    tensors = {entry.digest: entry.item.tensors for entry in loaded}
    prepared = PreparedPrompt(Prompt(token_ids, tuple(media)), tensors, text)
    return processor.finish(prepared, [entry.item for entry in loaded]) if processor else prepared
