"""The one path for all media: fetch, name by content, and decode and process what was not seen before."""

import asyncio
import hashlib
import json
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from whimbrel.core.errors import ContextError, RequestError
from whimbrel.prompts.media.cache import Check, ItemCache
from whimbrel.prompts.media.images import decode_image
from whimbrel.prompts.media.sources import LocalFile, fingerprint, is_web_url, read_source
from whimbrel.prompts.messages import MediaPart
from whimbrel.prompts.processors.base import ProcessedItem, Processor
from whimbrel.prompts.settings import MAX_DECODE_SECONDS, PromptSettings
from whimbrel.prompts.splice import LoadedItem
from whimbrel.prompts.tokens import CONTEXT_MARGIN

_ITEMS_AT_ONCE = 4  # of one request, so that it cannot fill the memory or the queue ahead of the others
_NUM_THREADS = min(8, max(2, os.cpu_count() or 1))


@dataclass
class _Totals:
    """What the items of one prompt have come to so far."""

    num_rows: int = 0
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
        self._clips = ThreadPoolExecutor(_NUM_THREADS, "whimbrel-clip")  # and recordings

    async def load(self, parts: Sequence[MediaPart]) -> list[LoadedItem]:
        loaded: dict[int, LoadedItem] = {}
        queue, totals = iter(enumerate(parts)), _Totals()

        async def work() -> None:
            for at, part in queue:
                if totals.num_rows > CONTEXT_MARGIN * self._context_tokens:
                    raise ContextError(
                        f"The first {len(loaded)} of the prompt's {len(parts)} media items have {totals.num_rows} "
                        f"tokens, but the model's context is {self._context_tokens} tokens. Send fewer.",
                        part.param,
                    )
                try:
                    loaded[at] = await self._load(part, totals)
                except RequestError as error:
                    raise type(error)(f"{part.param}: {error}", part.param, error.status) from None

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

    async def _load(self, part: MediaPart, totals: _Totals) -> LoadedItem:
        source = part.source
        if is_web_url(source):
            from whimbrel.prompts.media.web import fetch

            source = await fetch(source, self._settings)
        content, digest = await asyncio.get_running_loop().run_in_executor(self._naming, self._name, part, source)
        is_streamed = self._trusted and isinstance(content, LocalFile)  # the caller's own clip may be of any size
        if isinstance(content, bytes | LocalFile) and not is_streamed:
            totals.num_encoded_bytes += len(content) if isinstance(content, bytes) else content.size
            self._check_bytes(totals.num_encoded_bytes, "as sent")

        def make(check_wanted: Check) -> ProcessedItem:
            start = time.thread_time()

            def check() -> None:
                check_wanted()
                # The item's own time alone, since other prompts may be waiting for it too.
                self._check_time(time.thread_time() - start)

            item = self._process(part, content, check)
            totals.decode_seconds += time.thread_time() - start
            return item

        if (item := self._cache.find(digest)) is None:
            is_image = part.modality == "image"
            async with nullcontext() if is_image else totals.clip_turns:
                self._check_time(totals.decode_seconds)
                item = await self._cache.get(digest, make, self._images if is_image else self._clips)
        totals.num_rows += item.num_rows
        if digest not in totals.digests:
            totals.digests.add(digest)
            totals.num_processed_bytes += item.num_bytes
            self._check_bytes(totals.num_processed_bytes, "once processed")
        return LoadedItem(part.modality, digest, item)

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

    def _name(self, part: MediaPart, source: Any) -> tuple[Any, str]:
        content = read_source(source, part.modality, self._settings, self._trusted)
        options = json.dumps([part.modality, part.options], sort_keys=True)
        return content, hashlib.sha256(options.encode() + fingerprint(content)).hexdigest()

    def _process(self, part: MediaPart, content: Any, check: Check) -> ProcessedItem:
        processor, settings = self._processor, self._settings
        if part.modality == "image":
            return processor.image(decode_image(content, settings.max_image_pixels), part.options)
        # These two import PyAV, which a server of text and images never needs.
        if part.modality == "audio":
            from whimbrel.prompts.media.audio import decode_audio

            samples = decode_audio(content, processor.sample_rate, settings.max_media_seconds, check)
            return processor.audio(samples, part.options)
        from whimbrel.prompts.media.video import open_clip

        fps = part.options.get("fps", processor.default_fps)
        clip = open_clip(content, settings.max_image_pixels, settings.max_media_seconds, fps, check)
        return processor.video(clip, part.options)
