"""The one path for all media: fetch, name by content, and decode and process what was not seen before."""

import asyncio
import hashlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

from whimbrel.core.errors import ContextError, RequestError
from whimbrel.core.request import Modality
from whimbrel.prompts.media.cache import Check, ItemCache, Items, count_bytes
from whimbrel.prompts.media.clips import Excerpt
from whimbrel.prompts.media.images import decode_pages
from whimbrel.prompts.media.pdf import page_pictures
from whimbrel.prompts.media.signatures import is_pdf
from whimbrel.prompts.media.sources import LocalFile, count_encoded_bytes, fingerprint, head_of, is_web_url, read_source
from whimbrel.prompts.messages import MediaPart
from whimbrel.prompts.processors.base import ProcessedItem, Processor
from whimbrel.prompts.settings import MAX_DECODE_SECONDS, PromptSettings
from whimbrel.prompts.splice import LoadedItem
from whimbrel.prompts.tokens import CONTEXT_MARGIN

_ITEMS_AT_ONCE = 4  # of one request, so that it cannot fill the memory or the queue ahead of the others
_NUM_THREADS = min(8, max(2, os.cpu_count() or 1))
# TIFF and PDF have pages, and JPEG 2000 is slow to decode.
_SLOW_STARTS = (b"II", b"MM", b"%PDF", b"\0\0\0\x0cjP", b"\xff\x4f")


@dataclass
class _Totals:
    """What the items of one prompt have come to so far."""

    num_items: Counter[Modality] = field(default_factory=Counter)
    num_tokens: int = 0
    num_encoded_bytes: int = 0
    num_processed_bytes: int = 0
    digests: set[str] = field(default_factory=set)  # equal items share their tensors
    decode_seconds: float = 0.0
    # Half of the threads are left for other prompts' clips.
    clip_turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_NUM_THREADS // 2))


class MediaLoader:
    def __init__(self, processor: Processor, settings: PromptSettings, trusted: bool, context_tokens: int) -> None:
        self._processor = processor
        self._settings = settings
        self._trusted = trusted
        self._context_tokens = context_tokens
        self._max_decode_seconds = settings.max_decode_seconds or (math.inf if trusted else MAX_DECODE_SECONDS)
        self._cache = ItemCache(settings.processor_cache_memory)
        # Three sets of threads, so that a cached item never waits for a decoding, nor an image for a clip.
        self._naming = ThreadPoolExecutor(4, "whimbrel-source")
        self._images = ThreadPoolExecutor(_NUM_THREADS, "whimbrel-image")
        self._clips = ThreadPoolExecutor(_NUM_THREADS, "whimbrel-clip")  # and recordings, and files of pages

    async def load(self, parts: Sequence[MediaPart], cache_salt: str | None) -> list[list[LoadedItem]]:
        """For each part, its items: one, or one for each page or piece.

        The salt goes into their digests, so it separates the workers' caches as well as the one here.
        """
        self._check_fewest_tokens(parts)
        loaded: dict[int, list[LoadedItem]] = {}
        queue, totals = iter(enumerate(parts)), _Totals()
        salt = b"" if cache_salt is None else hashlib.sha256(ascii(cache_salt).encode()).digest()

        async def work() -> None:
            for at, part in queue:
                try:
                    self._check_tokens(
                        totals.num_tokens, f"first {len(loaded)} of the prompt's {len(parts)} media items"
                    )
                    loaded[at] = await self._load(part, salt, totals)
                except RequestError as error:
                    raise _about(part, error) from None

        tasks = [asyncio.ensure_future(work()) for _ in parts[:_ITEMS_AT_ONCE]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [loaded[at] for at in range(len(parts))]

    def close(self) -> None:
        for threads in (self._naming, self._images, self._clips):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _load(self, part: MediaPart, salt: bytes, totals: _Totals) -> list[LoadedItem]:
        source = part.source
        if is_web_url(source):
            from whimbrel.prompts.media.web import fetch

            source = await fetch(source, self._settings)
        loop = asyncio.get_running_loop()
        content, digest, is_quick = await loop.run_in_executor(self._naming, self._identify, part, source, salt)
        is_file = isinstance(content, LocalFile)
        if not (self._trusted and is_file):  # the caller's own clip is streamed, and may be of any size
            totals.num_encoded_bytes += count_encoded_bytes(content)
            self._check_bytes(totals.num_encoded_bytes, "as sent")

        def make(check_wanted: Check) -> Items:
            start = time.thread_time()

            def check() -> None:
                check_wanted()
                # The item's own time alone, since other prompts may be waiting for it too.
                self._check_time(time.thread_time() - start)

            items = self._process(part, content, check)
            if is_file:
                content.check_unchanged()  # or other content would be kept under this digest
            totals.decode_seconds += time.thread_time() - start
            return items

        if (items := self._cache.find(digest)) is None:
            origin = (content.path, content.state) if is_file else None
            async with nullcontext() if is_quick else totals.clip_turns:
                self._check_time(totals.decode_seconds)
                items = await self._cache.get(digest, origin, make, self._images if is_quick else self._clips)
        totals.num_items[part.modality] += len(items)
        self._check_count(totals.num_items[part.modality], part.modality)
        totals.num_tokens += sum(map(_count_tokens, items))
        if digest not in totals.digests:
            totals.digests.add(digest)
            totals.num_processed_bytes += count_bytes(items)
            self._check_bytes(totals.num_processed_bytes, "once processed")
        return [LoadedItem(part.modality, _digest_of_piece(digest, at), item) for at, item in enumerate(items)]

    def _check_fewest_tokens(self, parts: Sequence[MediaPart]) -> None:
        num_tokens = 0
        for part in parts:
            try:
                if part.modality == "image":
                    num_tokens += self._processor.fewest_image_tokens(part.options)
                self._check_tokens(num_tokens, f"prompt's {len(parts)} media items")
            except RequestError as error:
                raise _about(part, error) from None

    def _check_tokens(self, num_tokens: int, what: str) -> None:
        if num_tokens > self._context_tokens:
            raise ContextError(
                f"The {what} have {num_tokens} tokens or more, but the model's context is {self._context_tokens} "
                "tokens. Send fewer, or lower max_image_tokens."
            )

    def _check_count(self, count: int, modality: Modality) -> None:
        if count > (most := self._settings.max_items(modality)):
            raise RequestError(
                f"With each page or piece as one, the prompt has more than {most} {modality} items "
                "(--limit-mm-per-prompt)."
            )

    def _check_bytes(self, num_bytes: int, state: str) -> None:
        if num_bytes > (most := self._settings.max_request_media_bytes):
            raise RequestError(
                f"The prompt's media come to more than {most} bytes {state} (--max-request-media-bytes); send fewer."
            )

    def _check_time(self, seconds: float) -> None:
        if seconds > self._max_decode_seconds:
            raise RequestError(
                f"The prompt's media take more than {self._max_decode_seconds:g} seconds to decode "
                "(--max-decode-seconds); send fewer, shorter or smaller ones."
            )

    def _identify(self, part: MediaPart, source: Any, salt: bytes) -> tuple[Any, str, bool]:
        """The content, its digest, and whether it is one picture, which is quick to decode."""
        content = read_source(source, part.modality, self._settings, self._trusted)
        options = json.dumps([part.modality, part.options], sort_keys=True)
        digest = hashlib.sha256(options.encode() + fingerprint(content) + salt).hexdigest()
        is_still = part.modality == "image" and "max_frames" not in part.options
        return content, digest, is_still and not head_of(content).startswith(_SLOW_STARTS)

    def _process(self, part: MediaPart, content: Any, check: Check) -> Items:
        """A file may have any number of pages, so the prompt's limits hold for it alone too."""
        items: list[ProcessedItem] = []
        num_tokens = num_bytes = 0
        # An error's traceback would keep the generator, and with it an open file or a process.
        with closing(self._each_item(part, content, check)) as made:
            for item in made:
                self._check_tokens(num_tokens, f"first {len(items)} pages or pieces of this file")
                items.append(item)
                num_tokens += _count_tokens(item)
                num_bytes += item.num_bytes
                self._check_count(len(items), part.modality)
                self._check_bytes(num_bytes, "once processed")
        return tuple(items)

    def _each_item(self, part: MediaPart, content: Any, check: Check) -> Generator[ProcessedItem, None, None]:
        processor, options = self._processor, part.options
        max_pixels, max_seconds = self._settings.max_image_pixels, self._settings.max_media_seconds
        if part.modality == "image":
            if is_pdf(head_of(content)):
                pages = page_pictures(content, max_pixels, check)
            else:
                pages = decode_pages(content, max_pixels, options.get("max_frames", 1), check)
            for page in pages:
                yield processor.image(page, options)
        elif part.modality == "audio":
            # This and `video` import PyAV, which a server of text and images never needs.
            from whimbrel.prompts.media.audio import decode_audio

            for piece in processor.split_audio(decode_audio(content, processor.sample_rate, max_seconds, check)):
                check()
                yield processor.audio(piece, options)
        else:
            from whimbrel.prompts.media.video import open_clip

            clip = open_clip(content, max_pixels, max_seconds, options.get("fps", processor.default_fps), check)
            if options.keys() & {"start_time", "end_time", "size"}:
                start, end = options.get("start_time", 0.0), options.get("end_time", math.inf)
                clip = Excerpt(clip, start, end, options.get("size"), max_pixels)
            yield processor.video(clip, options)


def _about(part: MediaPart, error: RequestError) -> RequestError:
    return type(error)(f"{part.param}: {error}", part.param, error.status)


def _count_tokens(item: ProcessedItem) -> int:
    """Rows that are seen by cross-attention take no place in the context, but they cost memory, so they count a bit."""
    return max(len(item.token_ids), item.num_rows // CONTEXT_MARGIN)


def _digest_of_piece(digest: str, number: int) -> str:
    return hashlib.sha256(f"{digest} {number}".encode()).hexdigest() if number else digest
