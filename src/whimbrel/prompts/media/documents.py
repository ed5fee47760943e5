"""Turn the file of a `file` or `document` part into ordinary parts: text, pages, or the media that it holds."""

import asyncio
import html
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import Modality
from whimbrel.prompts.document_parts import DocumentPart
from whimbrel.prompts.media.pdf import page_texts
from whimbrel.prompts.media.signatures import HEAD_BYTES, describe, is_pdf, modalities_of
from whimbrel.prompts.media.sources import is_encoded, is_web_url, read_encoded, read_source
from whimbrel.prompts.settings import MAX_DECODE_SECONDS, PromptSettings
from whimbrel.prompts.template import read_text

_MAX_DOCUMENTS = 256  # in a prompt


class DocumentLoader:
    """It keeps nothing between requests. Pages and other media are cached where they are processed."""

    def __init__(self, modalities: Sequence[Modality], settings: PromptSettings, trusted: bool) -> None:
        self._modalities = modalities
        self._settings = settings
        self._trusted = trusted
        self._max_seconds = settings.max_decode_seconds or (math.inf if trusted else MAX_DECODE_SECONDS)
        self._threads = ThreadPoolExecutor(4, "whimbrel-document")

    async def load(self, documents: Sequence[DocumentPart]) -> dict[str, list[Any]]:
        """The parts that take each document's place, by its `param`. A prompt takes one thread at a time."""
        if len(documents) > _MAX_DOCUMENTS:
            raise RequestError(
                f"The prompt has {len(documents)} files, and the most is {_MAX_DOCUMENTS}.",
                documents[_MAX_DOCUMENTS].param,
            )
        budget = _Budget(self._settings, self._max_seconds)
        loaded = {}
        try:
            for document in documents:
                try:
                    loaded[document.param] = await self._load(document, budget)
                except RequestError as error:
                    subject = f"{document.param} ({document.name:.80})" if document.name else document.param
                    raise RequestError(f"{subject}: {error}", document.param, error.status) from None
        finally:
            budget.has_left.set()
        return loaded

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _load(self, document: DocumentPart, budget: "_Budget") -> list[Any]:
        if document.parts is not None:
            return _enclosed(document, document.parts)
        source = document.source
        if is_web_url(source):
            from whimbrel.prompts.media.web import fetch

            source = await fetch(source, self._settings)
        parts = await asyncio.get_running_loop().run_in_executor(self._threads, self._read, document, source, budget)
        return _enclosed(document, parts)

    def _read(self, document: DocumentPart, source: Any, budget: "_Budget") -> list[Any]:
        content = read_source(source, "image", self._settings, self._trusted)  # as an image, it is read whole
        if not is_encoded(content):
            raise RequestError(f"A file must be a URL, a path or bytes, not a {type(content).__name__}.")
        data = read_encoded(content)
        budget.spend_bytes(len(data))
        head = data[:HEAD_BYTES]
        if is_pdf(head):
            mode = document.pdf_mode or self._settings.pdf_mode
            if mode == "pages" or (mode == "auto" and "image" in self._modalities):
                return [{"type": "image", "image": data, "detail": document.detail}]
            return [_pdf_text(data, budget)]
        if possible := modalities_of(head):
            modality = next((each for each in possible if each in self._modalities), possible[0])
            return [{"type": modality, modality: data, "detail": document.detail}]
        budget.spend_characters(len(data) // 4)  # no character has more bytes
        try:
            return [read_text(lambda: data, "It")]
        except StartupError:
            raise RequestError(
                f"The file is no PDF, no media, and no text in UTF-8 or UTF-16: {describe(head)}."
            ) from None


class _Budget:
    """What the documents of one prompt have come to so far."""

    def __init__(self, settings: PromptSettings, max_seconds: float) -> None:
        self.has_left = threading.Event()
        self._settings = settings
        self._max_seconds = max_seconds
        self._deadline = time.monotonic() + max_seconds
        self._num_bytes = 0
        self._num_characters = 0

    def spend_bytes(self, count: int) -> None:
        self._num_bytes += count
        if self._num_bytes > (most := self._settings.max_request_media_bytes):
            raise RequestError(f"The prompt's files come to more than {most} bytes (--max-request-media-bytes).")

    def spend_characters(self, count: int) -> None:
        self._num_characters += count
        if self._num_characters > (most := self._settings.max_prompt_characters):
            raise RequestError(f"The prompt's files come to more than {most} characters (--max-prompt-characters).")

    def check(self) -> None:
        if self.has_left.is_set():
            raise CancelledError
        if time.monotonic() > self._deadline:
            raise RequestError(
                f"The prompt's files take more than {self._max_seconds:g} seconds to read (--max-decode-seconds)."
            )


def _pdf_text(data: bytes, budget: _Budget) -> str:
    pages = []
    for text in page_texts(data, budget.check):
        budget.spend_characters(len(text))
        pages.append(text)
    if not any(pages):
        raise RequestError("The PDF holds no text; it may be a scan. Send it as pages, to a model that takes images.")
    return "\n\n".join(f"[Page {at + 1}]\n{text or '(This page holds no text.)'}" for at, text in enumerate(pages))


def _enclosed(document: DocumentPart, parts: list[Any]) -> list[Any]:
    """Tags tell the model where a file ends, and what it is called."""
    attributes = {"name": document.name, "context": document.context}
    shown = "".join(f' {key}="{html.escape(value)}"' for key, value in attributes.items() if value)
    opening, closing = f"<document{shown}>\n", "\n</document>\n"
    if len(parts) == 1 and isinstance(parts[0], str):  # one part, since some templates trim each
        return [opening + parts[0] + closing]
    return [opening, *parts, closing]
