"""The entry point of this package: messages, text or token ids in, a prompt and its tensors out."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any, TypeAlias

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.prompts import splice
from whimbrel.prompts.allowance import Allowance, Lanes
from whimbrel.prompts.document_parts import DocumentPart
from whimbrel.prompts.guard import Guard, unguarded
from whimbrel.prompts.media.documents import DocumentLoader
from whimbrel.prompts.media.loader import MediaLoader
from whimbrel.prompts.media.options import read_multi_modal_data, with_options
from whimbrel.prompts.messages import MediaPart, plain_data, read_messages
from whimbrel.prompts.pooled_texts import PooledTexts
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Processor
from whimbrel.prompts.rerank_template import rerank_template
from whimbrel.prompts.settings import PromptSettings
from whimbrel.prompts.template import ChatTemplate
from whimbrel.prompts.tokenizer import CheckpointTokenizer, has_tokenizer, templates_of
from whimbrel.prompts.tokens import TextEncoder, check_text

__all__ = ["PreparedPrompt", "PromptBuilder"]

_IDS_AT_ONCE = 2**14  # that are checked while the event loop, or another thread, waits for the GIL

_LoadedParts: TypeAlias = list[list[splice.LoadedItem]]
_Separators: TypeAlias = Mapping[Modality, str]


@dataclass(frozen=True)
class _AwaitingMedia:
    parts: list[MediaPart]
    size: int  # of the rest of the prompt, in characters or token ids
    assemble: Callable[[_LoadedParts, _Separators], PreparedPrompt]


class PromptBuilder:
    """Every method raises RequestError for bad input, and does its heavy work off the event loop."""

    def __init__(self, checkpoint: Checkpoint, settings: PromptSettings, *, trusted: bool = False) -> None:
        """`trusted` is for the offline API, whose caller may name any local file."""
        self._settings = settings
        self._context_tokens = checkpoint.text_config.max_position_embeddings
        self.modalities: tuple[Modality, ...] = checkpoint.family.modalities
        self._tokenizer = CheckpointTokenizer(checkpoint) if has_tokenizer(checkpoint) else None
        # A `tokenizers.Tokenizer`; None if the folder has none, and then prompts of token ids still work.
        self.backend = self._tokenizer.backend if self._tokenizer else None
        self._text = TextEncoder(self._tokenizer.backend) if self._tokenizer else None
        self._processor: Processor | None = None
        self._loader: MediaLoader | None = None
        placeholders: Mapping[Modality, str] = {}
        self.special_tokens = self._tokenizer.special_tokens if self._tokenizer else {}  # by role, such as eos_token
        if self._text and (processor_class := checkpoint.family.processor_class()):
            self._processor = processor = processor_class(checkpoint, self._text)
            placeholders = {kind: mark for kind, mark in processor.placeholders.items() if kind in self.modalities}
            self.modalities = tuple(kind for kind in self.modalities if kind in placeholders)
            self._text.reserve([*placeholders.values(), *processor.reserved])
            self._loader = MediaLoader(processor, settings, trusted, self._context_tokens)
        self._placeholders = placeholders
        self._use_templates(templates_of(checkpoint, settings.chat_template), self.special_tokens)
        self._documents = DocumentLoader(self.modalities, settings, trusted)
        self._lanes = Lanes(settings.max_prompt_characters, settings.max_template_seconds)
        self.pooled_texts: PooledTexts | None = None
        if checkpoint.pooling:
            question = rerank_template(checkpoint, self.chat_template, self.special_tokens)
            self.pooled_texts = PooledTexts(self.backend, checkpoint.pooling, question, self._lanes)

    def with_templates(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> "PromptBuilder":
        """A builder for other chat templates. It shares this one's tokenizer, media and threads, and needs no close."""
        other = copy(self)
        other._text = copy(self._text)  # its turn markers may differ
        other._use_templates(sources, special_tokens)
        return other

    def _use_templates(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        variables = {**special_tokens, **(self._processor.template_kwargs if self._processor else {})}
        self.template_sources = sources
        self._templates = {
            name: ChatTemplate(sources[name], variables, self._placeholders)
            for name in ("default", "tool_use")
            if name in sources
        }
        self.chat_template: str | None = sources.get("default")
        self.tool_template = self._templates.get("tool_use") or self._templates.get("default")
        if self._text:
            # Some tokenizers, such as DeepSeek-R1's, do not call their turn markers special. Tags of thinking are
            # no such markers: clients send them back in an answer's content, and templates look for them there.
            tags = self._text.tags_in("".join(template.sample() for template in self._templates.values()))
            self._text.reserve(tag for tag in tags if "think" not in tag.lower())
        literals = {text for template in self._templates.values() for text in template.literals}
        self._guard = Guard(self._text.markers if self._text else (), literals)

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None. The first use imports torch, so prefer `backend`."""
        return self._tokenizer.in_transformers if self._tokenizer else None

    @property
    def bos_ids(self) -> list[int]:
        """What the tokenizer puts before a text."""
        return self._text.wrapping[0] if self._text else []

    async def from_messages(
        self,
        messages: Any,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        mm_processor_kwargs: Any = None,
        cache_salt: str | None = None,
    ) -> PreparedPrompt:
        """`continue_final_message` leaves the last message open, and then no generation prompt is added."""

        documents: dict[str, list[Any]] = {}

        def render(allowance: Allowance) -> PreparedPrompt | _AwaitingMedia | list[DocumentPart]:
            conversation = read_messages(messages, allowance, documents)
            if conversation.unread:
                return conversation.unread
            parts = self._checked(conversation.media, mm_processor_kwargs)
            self._encoder("messages")
            schemas, variables = _read_tools(tools, allowance), _read_variables(chat_template_kwargs, allowance)
            text = self._template(bool(schemas)).render(
                [self._guard.copy_message(message, allowance) for message in conversation.messages],
                self._guard.copy(schemas, allowance),
                {name: self._guard.copy(value, allowance) for name, value in variables.items()},
                add_generation_prompt,
                continue_final_message,
                allowance,
            )
            if self._processor:
                starts_answer = add_generation_prompt and not continue_final_message
                text = self._processor.finish_chat(text, conversation.messages, starts_answer)
            return self._begin(text, parts, is_chat=True, add_special_tokens=False)

        begun = await self._lanes.run(render)
        if isinstance(begun, list):  # what a file holds decides which parts the template sees
            documents |= await self._documents.load(begun)
            begun = await self._lanes.run(render)
            assert not isinstance(begun, list)
        return await self._finish(begun, cache_salt)

    async def from_text(
        self,
        text: str,
        *,
        multi_modal_data: Any = None,
        mm_processor_kwargs: Any = None,
        cache_salt: str | None = None,
        add_special_tokens: bool = True,
    ) -> PreparedPrompt:
        """A raw prompt is the caller's own template, so special tokens and placeholders in it count as such."""
        if not isinstance(text, str):
            raise RequestError(f"prompt must be a string, not {type(text).__name__}.", "prompt")

        def read(allowance: Allowance) -> PreparedPrompt | _AwaitingMedia:
            allowance.spend(len(text), "prompt")
            parts = self._checked(read_multi_modal_data(multi_modal_data), mm_processor_kwargs)
            return self._begin(check_text(text, "prompt"), parts, is_chat=False, add_special_tokens=add_special_tokens)

        return await self._finish(await self._lanes.run(read), cache_salt)

    async def from_token_ids(
        self,
        token_ids: Any,
        *,
        multi_modal_data: Any = None,
        mm_processor_kwargs: Any = None,
        cache_salt: str | None = None,
    ) -> PreparedPrompt:
        def read(allowance: Allowance) -> list[int]:
            allowance.spend(len(token_ids), "prompt")
            return _read_token_ids(token_ids)

        is_long = isinstance(token_ids, list | tuple) and len(token_ids) > _IDS_AT_ONCE
        ids = await self._lanes.run(read) if is_long else _read_token_ids(token_ids)
        if not (parts := self._checked(read_multi_modal_data(multi_modal_data), mm_processor_kwargs)):
            return splice.join(self._processor, [ids], [], None)
        assert self._processor
        processor = self._processor

        def assemble(loaded: _LoadedParts, separators: _Separators) -> PreparedPrompt:
            if not separators and (found := splice.split_ids(processor, ids, [part[0] for part in loaded])):
                return splice.join(processor, *found, None)
            # A placeholder that is no token of its own has other ids in each context, so it is sought as text.
            given = [part.modality for part in parts]
            texts, order = splice.split_text(processor.text.decode(ids), processor.placeholders, given)
            texts, items = splice.spread(texts, [loaded[at] for at in order], separators)
            return splice.join(processor, splice.encode_around(processor.text.encode, texts, items), items, None)

        return await self._finish(_AwaitingMedia(parts, len(ids), assemble), cache_salt)

    def close(self) -> None:
        self._lanes.close()
        self._documents.close()
        if self._loader:
            self._loader.close()

    def _begin(
        self, text: str, parts: list[MediaPart], is_chat: bool, add_special_tokens: bool
    ) -> PreparedPrompt | _AwaitingMedia:
        """All that can be done, or refused, before any media is fetched."""
        encoder, processor = self._encoder("prompt"), self._processor
        encoder.check_length(text, self._context_tokens)
        texts, order = [text], list[int]()
        if processor and parts:
            texts, order = splice.split_text(text, processor.placeholders, [part.modality for part in parts])

        def assemble(loaded: _LoadedParts, separators: _Separators) -> PreparedPrompt:
            between, items = splice.spread(texts, loaded, separators)
            around = splice.encode_around(encoder.encode_guarded if is_chat else encoder.encode, between, items)
            return splice.join(processor, self._wrapped(around, add_special_tokens), items, unguarded(text))

        return _AwaitingMedia([parts[at] for at in order], len(text), assemble) if parts else assemble([], {})

    async def _finish(self, begun: PreparedPrompt | _AwaitingMedia, cache_salt: str | None) -> PreparedPrompt:
        if isinstance(begun, PreparedPrompt):
            return begun
        assert self._processor and self._loader
        processor, loaded = self._processor, await self._loader.load(begun.parts, cache_salt)

        def assemble(allowance: Allowance) -> PreparedPrompt:
            allowance.spend(begun.size, "prompt")
            in_pieces = {part[0].modality for part in loaded if len(part) > 1}
            separators = {modality: self._separator(modality, allowance) for modality in in_pieces}
            return begun.assemble(splice.placed(processor, loaded), separators)

        return await self._lanes.run(assemble)

    def _separator(self, modality: Modality, allowance: Allowance) -> str:
        """What the chat template writes between two items in a row, and so between the pages of one file."""
        assert self._processor
        if "default" not in self._templates:
            return ""
        message = {"role": "user", "content": [{"type": modality}, {"type": modality}]}
        text = self._templates["default"].render([message], None, {}, False, False, allowance)
        texts, _ = splice.split_text(text, self._processor.placeholders, [modality, modality])
        return texts[1]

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


def _read_tools(tools: Any, allowance: Allowance) -> list[Any] | None:
    tools = plain_data(tools, "tools", allowance)
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError("tools must be a list of objects.", "tools")
    return tools or None


def _read_variables(variables: Any, allowance: Allowance) -> dict[str, Any]:
    if variables is not None and not isinstance(variables, Mapping):
        raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
    return plain_data(variables or {}, "chat_template_kwargs", allowance)


def _read_token_ids(token_ids: Any) -> list[int]:
    ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    malformed = RequestError("A prompt of token ids must be a list of whole numbers.", "prompt")
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes):
        raise malformed
    checked: list[int] = []
    remaining = iter(ids)
    while some := list(islice(remaining, _IDS_AT_ONCE)):
        kinds = set(map(type, some))
        if bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
            raise malformed
        if not 0 <= min(some) <= max(some) < 2**31:
            stray = min(some) if min(some) < 0 else max(some)
            raise RequestError(f"prompt has token id {stray}, which is outside the vocabulary.", "prompt")
        checked += map(int, some)
    return checked
