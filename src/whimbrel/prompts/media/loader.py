"""The one path for all media: fetch, name by content, and decode and process what was not seen before."""

import asyncio
import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.cache import ItemCache
from whimbrel.prompts.media.images import decode_image
from whimbrel.prompts.media.sources import fingerprint, is_web_url, read_source
from whimbrel.prompts.messages import MediaPart
from whimbrel.prompts.processors.base import ProcessedItem, Processor
from whimbrel.prompts.settings import PromptSettings
from whimbrel.prompts.splice import LoadedItem
from whimbrel.prompts.tokens import CONTEXT_MARGIN

_ITEMS_AT_ONCE = 4  # of one request, so that it cannot fill the memory or the queue ahead of the others


class MediaLoader:
    def __init__(self, processor: Processor, settings: PromptSettings, trusted: bool, context_tokens: int) -> None:
        self._processor = processor
        self._settings = settings
        self._trusted = trusted
        # Naming has threads of its own, so that a cached item never waits for another's decoding.
        self._naming = ThreadPoolExecutor(4, "whimbrel-source")
        self._decoding = ThreadPoolExecutor(min(8, max(2, os.cpu_count() or 1)), "whimbrel-media")
        self._cache = ItemCache(settings.processor_cache_memory, self._decoding)
        self._context_tokens = context_tokens

    async def load(self, parts: Sequence[MediaPart]) -> list[LoadedItem]:
        loaded: dict[int, LoadedItem] = {}
        queue = iter(enumerate(parts))
        num_rows = 0

        async def work() -> None:
            nonlocal num_rows
            for at, part in queue:
                if num_rows > CONTEXT_MARGIN * self._context_tokens:
                    raise RequestError(
                        f"The first {len(loaded)} of the prompt's {len(parts)} media items have {num_rows} tokens, "
                        f"but the model's context is {self._context_tokens} tokens. Send fewer.",
                        part.param,
                    )
                loaded[at] = await self._load(part)
                num_rows += loaded[at].item.num_rows

        tasks = [asyncio.ensure_future(work()) for _ in parts[:_ITEMS_AT_ONCE]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [loaded[at] for at in range(len(parts))]

    def close(self) -> None:
        self._naming.shutdown(wait=False, cancel_futures=True)
        self._decoding.shutdown(wait=False, cancel_futures=True)

    async def _load(self, part: MediaPart) -> LoadedItem:
        try:
            source = part.source
            if is_web_url(source):
                from whimbrel.prompts.media.web import fetch

                source = await fetch(source, self._settings)
            content, digest = await asyncio.get_running_loop().run_in_executor(self._naming, self._name, part, source)
            item = await self._cache.get(digest, lambda: self._process(part, content))
        except RequestError as error:
            raise RequestError(f"{part.param}: {error}", part.param, error.status) from None
        return LoadedItem(part.modality, digest, item)

    def _name(self, part: MediaPart, source: Any) -> tuple[Any, str]:
        content = read_source(source, part.modality, self._settings, self._trusted)
        options = json.dumps([part.modality, part.options], sort_keys=True)
        return content, hashlib.sha256(options.encode() + fingerprint(content)).hexdigest()

    def _process(self, part: MediaPart, content: Any) -> ProcessedItem:
        processor, settings = self._processor, self._settings
        if part.modality == "image":
            return processor.image(decode_image(content, settings.max_image_pixels), part.options)
        # These two import PyAV, which a server of text and images never needs.
        if part.modality == "audio":
            from whimbrel.prompts.media.audio import decode_audio

            samples = decode_audio(content, processor.sample_rate, settings.max_media_seconds)
            return processor.audio(samples, part.options)
        from whimbrel.prompts.media.video import open_clip

        fps = part.options.get("fps", processor.default_fps)
        clip = open_clip(content, settings.max_image_pixels, settings.max_media_seconds, fps)
        return processor.video(clip, part.options)
