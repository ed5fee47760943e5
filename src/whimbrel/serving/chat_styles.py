"""How a chat is written for the model and read back. An adapter that was trained with its own template keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from whimbrel.checkpoints.checkpoint import Checkpoint, listed
from whimbrel.checkpoints.stop_tokens import turn_end_ids
from whimbrel.checkpoints.tokenizer.folder import TokenizerSource, has_tokenizer, read_tokenizer
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import AdapterInfo, AdapterUse
from whimbrel.replies.chat_format import ChatFormat
from whimbrel.replies.vocabulary import Vocabulary

if TYPE_CHECKING:
    from whimbrel.prompts.builder import PromptBuilder


@dataclass(frozen=True, eq=False)
class ChatStyle:
    prompts: "PromptBuilder"
    chat_format: ChatFormat
    turn_end_ids: tuple[int, ...] = ()  # that are not the model's own


class ChatStyles:
    def __init__(
        self,
        checkpoint: Checkpoint,
        base: ChatStyle,
        vocabulary: Vocabulary,
        eos_token_ids: tuple[int, ...],
        is_fixed: bool,
    ) -> None:
        """`is_fixed` says that --chat-template holds for adapters too."""
        self._checkpoint = checkpoint
        self._base = base
        self._vocabulary = vocabulary
        self._eos_token_ids = eos_token_ids
        self._is_fixed = is_fixed or base.prompts.backend is None
        self._by_digest: dict[str, ChatStyle] = {}
        self._names: dict[str, str] = {}

    def add(self, adapter: AdapterInfo) -> None:
        """Raises StartupError."""
        from whimbrel.prompts.template import find_templates

        if self._is_fixed or adapter.digest in self._by_digest:
            return
        try:
            sources = find_templates(Path(adapter.path), None)
            is_own = sources and sources != self._base.prompts.template_sources
            self._by_digest[adapter.digest] = self._learn(Path(adapter.path), sources) if is_own else self._base
        except StartupError as error:
            raise StartupError(f"The chat template of the adapter in {adapter.path} cannot be used. {error}") from None
        self._names[adapter.digest] = adapter.name

    def of(self, uses: Sequence[AdapterUse]) -> ChatStyle:
        """For a chat with these adapters. Raises RequestError if they were trained with different templates."""
        own = self._own_styles(uses)
        if len({style.prompts.chat_template for style in own.values()}) > 1:
            raise RequestError(
                f"The adapters {listed(self._names[digest] for digest in own)} have different chat templates; "
                "use one at a time, or choose a template with --chat-template.",
                "lora",
            )
        return next(iter(own.values()), self._base)

    def turn_end_ids(self, uses: Sequence[AdapterUse]) -> tuple[int, ...]:
        return tuple(token_id for style in self._own_styles(uses).values() for token_id in style.turn_end_ids)

    def _own_styles(self, uses: Sequence[AdapterUse]) -> dict[str, ChatStyle]:
        styles = {use.digest: self._by_digest.get(use.digest, self._base) for use in uses}
        return {digest: style for digest, style in styles.items() if style is not self._base}

    def _learn(self, folder: Path, sources: dict[str, str]) -> ChatStyle:
        text = "".join(sources.values())
        if has_tokenizer(folder):  # it may name another token as the end of a turn
            tokenizer = read_tokenizer(folder, self._checkpoint.config)
            self._check_tokens(tokenizer, text)
        else:
            tokenizer = self._checkpoint.read_tokenizer()
        end_ids = tuple(each for each in turn_end_ids(tokenizer, text) if each not in self._eos_token_ids)
        prompts = self._base.prompts.with_templates(sources, tokenizer.special_tokens)
        chat_format = ChatFormat.learn(prompts.tool_template, self._vocabulary, (*self._eos_token_ids, *end_ids))
        return ChatStyle(prompts, chat_format, end_ids)

    def _check_tokens(self, own: TokenizerSource, template: str) -> None:
        """Prompts are encoded by the model's tokenizer, so that must have every token that the template writes."""
        backend = self._base.prompts.backend
        assert backend
        written = [
            token for token in own.added_ids if token in template or token == own.special_tokens.get("eos_token")
        ]
        if lacking := [token for token in written if backend.token_to_id(token) != own.added_ids[token]]:
            raise StartupError(
                f"It needs tokens that the model's tokenizer lacks ({listed(lacking)}); name the adapter's folder in "
                "--tokenizer, or merge the adapter into its model (PEFT's merge_and_unload)."
            )
