"""The way into this room: messages, text or token ids in, a prompt and its tensors out."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from whimbrel.core.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.prompts import splice
from whimbrel.prompts.media.loader import MediaLoader
from whimbrel.prompts.media.options import read_multi_modal_data, with_options
from whimbrel.prompts.messages import MediaPart, plain_data, read_messages
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Processor
from whimbrel.prompts.settings import PromptSettings
from whimbrel.prompts.template import ChatTemplate, find_templates
from whimbrel.prompts.tokenizer import CheckpointTokenizer, has_tokenizer
from whimbrel.prompts.tokens import TextEncoder, check_text, unguarded

__all__ = ["PreparedPrompt", "PromptBuilder"]

T = TypeVar("T")


class PromptBuilder:
    """Every method raises RequestError for bad input, and does its heavy work off the event loop."""

    def __init__(self, checkpoint: Checkpoint, settings: PromptSettings, *, trusted: bool = False) -> None:
        """`trusted` is for the offline door, whose caller may name any local file."""
        self._settings = settings
        text_config = checkpoint.config.get("text_config") or checkpoint.config
        self._context_tokens: int = text_config.get("max_position_embeddings") or 2**17
        self.modalities: tuple[Modality, ...] = checkpoint.family.modalities
        self._tokenizer = CheckpointTokenizer(checkpoint) if has_tokenizer(checkpoint) else None
        # A `tokenizers.Tokenizer`; None if the folder has none, and then prompts of token ids still work.
        self.backend = self._tokenizer.backend if self._tokenizer else None
        self._text = TextEncoder(self._tokenizer.backend) if self._tokenizer else None
        self._processor: Processor | None = None
        self._loader: MediaLoader | None = None
        placeholders: Mapping[Modality, str] = {}
        variables: dict[str, Any] = dict(self._tokenizer.special_tokens) if self._tokenizer else {}
        if self._text and (processor_class := checkpoint.family.processor_class()):
            self._processor = processor = processor_class(checkpoint, self._text)
            placeholders = {kind: mark for kind, mark in processor.placeholders.items() if kind in self.modalities}
            self.modalities = tuple(kind for kind in self.modalities if kind in placeholders)
            self._text.reserve([*placeholders.values(), *processor.reserved])
            self._loader = MediaLoader(processor, settings, trusted, self._context_tokens)
            variables |= processor.template_kwargs
        sources = find_templates(Path(checkpoint.folder), settings.chat_template)
        self._templates = {
            name: ChatTemplate(sources[name], variables, placeholders)
            for name in ("default", "tool_use")
            if name in sources
        }
        self.chat_template: str | None = sources.get("default")
        # Apart from the media threads, so that no clip can hold up a text request.
        self._threads = ThreadPoolExecutor(4, "whimbrel-text")

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None. The first use imports torch, so prefer `backend`."""
        return self._tokenizer.in_transformers if self._tokenizer else None

    async def from_messages(
        self,
        messages: Any,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        mm_processor_kwargs: Any = None,
    ) -> PreparedPrompt:
        """`continue_final_message` leaves the last message open, and then no generation prompt is added."""

        def render() -> PreparedPrompt | tuple[str, list[MediaPart]]:
            conversation = read_messages(messages)
            parts = self._checked(conversation.media, mm_processor_kwargs)
            encoder = self._encoder("messages")
            schemas, variables = _read_tools(tools), _read_variables(chat_template_kwargs)
            text = self._template(bool(schemas)).render(
                [encoder.guard_message(message) for message in conversation.messages],
                encoder.guard(schemas),
                {name: encoder.guard(value) for name, value in variables.items()},
                add_generation_prompt,
                continue_final_message,
            )
            if self._processor:
                starts_answer = add_generation_prompt and not continue_final_message
                text = self._processor.finish_chat(text, conversation.messages, starts_answer)
            return (text, parts) if parts else self._from_plain_text(text, add_special_tokens=False)

        rendered = await self._run(render)
        if isinstance(rendered, PreparedPrompt):
            return rendered
        return await self._from_text_with_media(*rendered, add_special_tokens=False)

    async def from_text(
        self,
        text: str,
        *,
        multi_modal_data: Any = None,
        mm_processor_kwargs: Any = None,
        add_special_tokens: bool = True,
    ) -> PreparedPrompt:
        """A raw prompt is the caller's own template, so special tokens and placeholders in it count as such."""
        if not isinstance(text, str):
            raise RequestError(f"prompt must be a string, not {type(text).__name__}.", "prompt")
        if parts := self._checked(read_multi_modal_data(multi_modal_data), mm_processor_kwargs):
            return await self._from_text_with_media(check_text(text, "prompt"), parts, add_special_tokens)
        return await self._run(lambda: self._from_plain_text(check_text(text, "prompt"), add_special_tokens))

    async def from_token_ids(
        self, token_ids: Any, *, multi_modal_data: Any = None, mm_processor_kwargs: Any = None
    ) -> PreparedPrompt:
        ids = _read_token_ids(token_ids)
        if not (parts := self._checked(read_multi_modal_data(multi_modal_data), mm_processor_kwargs)):
            return splice.join(self._processor, [ids], [], None)
        assert self._processor and self._loader
        processor, loaded = self._processor, await self._loader.load(parts)

        def assemble() -> PreparedPrompt:
            items = splice.placed(processor, loaded)
            if found := splice.split_ids(processor, ids, items):
                return splice.join(processor, *found, None)
            # A placeholder that is no token of its own has other ids in each context, so it is sought as text.
            given = [part.modality for part in parts]
            texts, order = splice.split_text(processor.text.decode(ids), processor.placeholders, given)
            items = [items[at] for at in order]
            return splice.join(processor, splice.encode_around(processor, texts, items), items, None)

        return await self._run(assemble)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._loader:
            self._loader.close()

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _from_plain_text(self, text: str, add_special_tokens: bool) -> PreparedPrompt:
        self._encoder("prompt").check_length(text, self._context_tokens)
        around = [self._encoder("prompt").encode(text, is_start=True)]
        return splice.join(self._processor, self._wrapped(around, add_special_tokens), [], unguarded(text))

    async def _from_text_with_media(
        self, text: str, parts: list[MediaPart], add_special_tokens: bool
    ) -> PreparedPrompt:
        assert self._processor and self._loader
        processor = self._processor
        texts, order = splice.split_text(text, processor.placeholders, [part.modality for part in parts])
        loaded = await self._loader.load([parts[at] for at in order])

        def assemble() -> PreparedPrompt:
            processor.text.check_length(text, self._context_tokens)
            items = splice.placed(processor, loaded)
            around = self._wrapped(splice.encode_around(processor, texts, items), add_special_tokens)
            return splice.join(processor, around, items, unguarded(text))

        return await self._run(assemble)

    def _wrapped(self, around: list[list[int]], add_special_tokens: bool) -> list[list[int]]:
        if add_special_tokens:
            before, after = self._encoder("prompt").wrapping
            if around[0][: len(before)] != before:  # a prompt that was rendered by a template has its BOS
                around[0][:0] = before
            around[-1] += after
        return around

    def _checked(self, parts: list[MediaPart], mm_processor_kwargs: Any) -> list[MediaPart]:
        for part in parts:
            if part.modality not in self.modalities:
                takes = " and ".join(("text", *self.modalities))
                raise RequestError(f"This model takes no {part.modality}, only {takes}.", part.param)
        if parts:
            self._encoder("prompt")
        return with_options(parts, mm_processor_kwargs, self._processor, self._settings)

    def _encoder(self, param: str) -> TextEncoder:
        if self._text is None:
            raise RequestError("The model's folder has no tokenizer, so a prompt must be token ids alone.", param)
        return self._text

    def _template(self, has_tools: bool) -> ChatTemplate:
        template = self._templates.get("tool_use" if has_tools else "default") or self._templates.get("default")
        if template is None:
            raise RequestError(
                "This model has no chat template; send a plain prompt, or give one with --chat-template.", "messages"
            )
        return template


def _read_tools(tools: Any) -> list[Any] | None:
    tools = plain_data(tools, "tools")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError("tools must be a list of objects.", "tools")
    return tools or None


def _read_variables(variables: Any) -> dict[str, Any]:
    if variables is not None and not isinstance(variables, Mapping):
        raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
    return plain_data(variables or {}, "chat_template_kwargs")


def _read_token_ids(token_ids: Any) -> list[int]:
    ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if isinstance(ids, Sequence) and not isinstance(ids, str | bytes):
        kinds = set(map(type, ids))
        if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
            if ids and not 0 <= min(ids) <= max(ids) < 2**31:
                stray = min(ids) if min(ids) < 0 else max(ids)
                raise RequestError(f"prompt has token id {stray}, which is outside the vocabulary.", "prompt")
            return list(map(int, ids))
    raise RequestError("A prompt of token ids must be a list of whole numbers.", "prompt")
