"""Which tokens a request's grammar allows next. That follows from the grammar and the output so far alone."""

from array import array
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from whimbrel.core.request import EngineInfo
from whimbrel.engine.speculation.lookup import Drafter

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from whimbrel.engine.sequence import Sequence

_MAX_FORCED_BYTES = 8192
_MAX_KEPT_GRAMMARS = 32
_IDLE_WAIT_SECONDS = 0.01  # an engine with nothing to run looks at its socket this often while it compiles


class Allowed(NamedTuple):
    mask: np.ndarray | None  # as `SamplingRow.mask`
    must_end: bool  # only EOS is left


class GrammarState(Drafter):
    """One sequence's place in its grammar. It also guesses: what the grammar forces is a sure guess."""

    def __init__(self, start: "LLMatcher | str", num_prompt_tokens: int, info: EngineInfo) -> None:
        """`start` is never advanced. A string in its place says why the grammar cannot be used."""
        super().__init__()
        self._nothing = Allowed(np.zeros(-(-info.vocab_size // 32), np.int32), False)
        self._eos_token_ids = info.eos_token_ids
        self._num_read = num_prompt_tokens
        self._allowed: list[Allowed] = []
        self.failure = start if isinstance(start, str) else None
        if not isinstance(start, str):
            self._matcher = start.deep_copy()

    def propose(self, token_ids: "array[int]", limit: int) -> list[int]:
        if self.failure or limit <= 0:
            return []
        self._catch_up(token_ids)
        if self.failure:
            return []
        if forced := self._matcher.compute_ff_tokens():
            return forced[:limit]
        draft = super().propose(token_ids, limit)
        return draft and draft[: self._matcher.validate_tokens(draft)]

    def allowed(self, token_ids: "array[int]", draft: list[int], num_guesses: int) -> Allowed:
        """What may follow the tokens and the first guesses. A step asks for 0 guesses first."""
        if num_guesses == 0 and not self.failure:
            self._allowed = self._look_ahead(token_ids, draft)
        if self.failure:
            return self._nothing
        # Past an EOS, or a guess that the grammar refuses, the draw is thrown away.
        return self._allowed[num_guesses] if num_guesses < len(self._allowed) else Allowed(None, False)

    def _look_ahead(self, token_ids: "array[int]", draft: list[int]) -> list[Allowed]:
        self._catch_up(token_ids)
        if self.failure:
            return []
        allowed = [self._next(self._matcher)]
        if self._matcher.is_error():
            self.failure = _sentence(self._matcher.get_error())
        # Guesses go to a copy: after a rollback, llguidance 1.9 can give the mask that it cached for another path.
        ahead = self._matcher.deep_copy() if draft else self._matcher
        for guess in draft:
            if guess in self._eos_token_ids or not ahead.try_consume_tokens([guess]):
                break
            allowed.append(self._next(ahead))
        return allowed

    def _catch_up(self, token_ids: "array[int]") -> None:
        if self._num_read < len(token_ids):
            self._matcher.consume_tokens(token_ids[self._num_read :].tolist())
            self._num_read = len(token_ids)
        # Every mask tokenizes all the text that is forced, on the thread that everyone's steps run on.
        if len(self._matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            self.failure = (
                f"The grammar dictates more than {_MAX_FORCED_BYTES} bytes in a row; put fixed text in the prompt."
            )

    def _next(self, matcher: "LLMatcher") -> Allowed:
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        return self._nothing if matcher.is_error() else Allowed(mask, matcher.is_stopped())


class Grammars:
    """Sequences wait here while a thread compiles their grammars, so that no step does."""

    def __init__(self, folder: str, info: EngineInfo) -> None:
        self._folder, self._info = folder, info
        self._compiled = lru_cache(_MAX_KEPT_GRAMMARS)(self._compile)
        self._thread = ThreadPoolExecutor(1, "whimbrel-grammar")  # it starts on first use
        self.pending: OrderedDict[str, tuple[Sequence, Future[GrammarState]]] = OrderedDict()  # in the thread's order

    def add(self, sequence: "Sequence") -> None:
        self.pending[sequence.request.request_id] = sequence, self._thread.submit(self._guide, sequence)

    def remove(self, request_id: str) -> None:
        if entry := self.pending.pop(request_id, None):
            entry[1].cancel()

    def take_ready(self, is_idle: bool) -> list["Sequence"]:
        if is_idle:
            wait([next(iter(self.pending.values()))[1]], _IDLE_WAIT_SECONDS)
        ready = list(takewhile(lambda entry: entry[1].done(), self.pending.values()))
        for sequence, grammar_state in ready:
            sequence.drafter = sequence.grammar_state = grammar_state.result()
            del self.pending[sequence.request.request_id]
        return [sequence for sequence, _ in ready]

    def _guide(self, sequence: "Sequence") -> GrammarState:
        shape = sequence.request.sampling.structured_outputs
        assert shape and shape.grammar, "the front end turns every shape into Lark"
        return GrammarState(self._compiled(shape.grammar), sequence.num_prompt_tokens, self._info)

    def _compile(self, lark: str) -> "LLMatcher | str":
        from llguidance import LLMatcher, LLParserLimits

        if isinstance(self._tokenizer, str):
            return self._tokenizer
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        return _sentence(matcher.get_error()) if matcher.is_error() else matcher

    @cached_property
    def _tokenizer(self) -> "LLTokenizer | str":
        from llguidance import LLTokenizer

        if not self._info.eos_token_ids:
            return "Structured output needs an EOS token, and the model's config names none."
        try:
            text = Path(self._folder, "tokenizer.json").read_text("utf-8")
            return LLTokenizer(text, self._info.vocab_size, list(self._info.eos_token_ids))
        except (OSError, ValueError) as error:
            return f"Structured output needs the model's tokenizer.json, which cannot be used: {error}"


def _sentence(error: str) -> str:
    return f"The grammar cannot be followed; simplify it. {error.strip():.300}"
