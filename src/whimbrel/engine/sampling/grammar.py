"""Which tokens a request's grammar allows next. That follows from the grammar and the output so far alone."""

import threading
from array import array
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from whimbrel.checkpoints.tokenizer.folder import within_vocabulary
from whimbrel.core.request import EngineInfo
from whimbrel.engine.sampling.forced_text import MAX_FORCED_BYTES, ByteVocabulary, ForcedText
from whimbrel.engine.speculation.lookup import Drafter

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from whimbrel.engine.sequence import Sequence

_NUM_COMPILERS = 4
_IDLE_WAIT_SECONDS = 0.01  # an engine with nothing to run looks at its socket this often while it compiles
_TOO_MUCH_FORCED = f"The grammar dictates more than {MAX_FORCED_BYTES} bytes in a row; put fixed text in the prompt."


class Allowed(NamedTuple):
    mask: np.ndarray | None  # as `SamplingRow.mask`
    must_end: bool  # only EOS is left


class CompiledGrammar(NamedTuple):
    matcher: "LLMatcher"
    forced_text: ForcedText


class GrammarState(Drafter):
    """One sequence's place in its grammar. It also guesses: what the grammar forces is a sure guess."""

    def __init__(self, start: "CompiledGrammar | str", num_prompt_tokens: int, info: EngineInfo) -> None:
        """`start` becomes this sequence's own. A string in its place says why the grammar cannot be used."""
        super().__init__()
        self._nothing = Allowed(np.zeros(-(-info.vocab_size // 32), np.int32), False)
        self._eos_token_ids = info.eos_token_ids
        self._num_read = num_prompt_tokens
        self._allowed: list[Allowed] = []
        self.failure = start if isinstance(start, str) else None
        if not isinstance(start, str):
            self._matcher, self._forced_text = start

    def propose(self, token_ids: "array[int]", limit: int) -> list[int]:
        if self.failure or limit <= 0:
            return []
        self._catch_up(token_ids)
        if self.failure:
            return []
        if forced := self._matcher.compute_ff_tokens():
            return forced[:limit]
        return self.usable(super().propose(token_ids, limit))

    def usable(self, draft: list[int]) -> list[int]:
        """The first guesses, as far as the grammar takes them and can be asked what follows."""
        if not draft or self.failure:
            return []
        draft = draft[: self._matcher.validate_tokens(draft)]
        ahead = self._forced_text.copy()
        for place, guess in enumerate(draft):
            ahead.consume(guess)
            if ahead.is_too_long():
                return draft[:place]
        return draft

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
        if new_ids := token_ids[self._num_read :].tolist():
            self._matcher.consume_tokens(new_ids)
            self._num_read = len(token_ids)
        for token_id in new_ids:
            self._forced_text.consume(token_id)
        if self._forced_text.is_too_long():
            self.failure = _TOO_MUCH_FORCED

    def _next(self, matcher: "LLMatcher") -> Allowed:
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        return self._nothing if matcher.is_error() else Allowed(mask, matcher.is_stopped())


class GrammarCompiler:
    """Compiles for each sequence anew.

    Copies of a matcher share a lexer, which grows with every answer and has a limit. So with a cache of matchers,
    earlier answers could use up a grammar.
    """

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self._tokenizer = tokenizer
        self._bytes = ByteVocabulary(tokenizer)

    def compile(self, lark: str) -> CompiledGrammar | str:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        if matcher.is_error():
            return _sentence(matcher.get_error())
        forced_text = ForcedText(lark, self._bytes, limits)
        return _TOO_MUCH_FORCED if forced_text.is_too_long() else CompiledGrammar(matcher, forced_text)


class Grammars:
    """Sequences wait here while threads compile their grammars, so that no step does.

    Grammars take turns, a sequence each, so the many answers of one request keep no other request waiting.
    """

    def __init__(self, tokenizer_json: bytes | None, info: EngineInfo) -> None:
        self._info = info
        self._threads = ThreadPoolExecutor(_NUM_COMPILERS, "whimbrel-grammar")  # they start on first use
        self.pending: dict[str, Sequence] = {}
        self._ready: SimpleQueue[tuple[Sequence, GrammarState]] = SimpleQueue()
        self._queues: dict[str, deque[Sequence]] = {}  # by grammar; each has one task in `_threads`
        self._queues_lock = threading.Lock()
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()
        self._tokenizer_json = tokenizer_json  # parsed on first need

    def add(self, sequence: "Sequence") -> None:
        shape = sequence.request.sampling.structured_outputs
        assert shape and shape.grammar, "the front end turns every shape into Lark"
        self.pending[sequence.request.request_id] = sequence
        with self._queues_lock:
            if shape.grammar not in self._queues:
                self._queues[shape.grammar] = deque()
                self._threads.submit(self._take_turn, shape.grammar)
            self._queues[shape.grammar].append(sequence)

    def remove(self, request_id: str) -> None:
        self.pending.pop(request_id, None)

    def take_ready(self, is_idle: bool) -> list["Sequence"]:
        ready: list[Sequence] = []
        with suppress(Empty):
            while True:
                sequence, grammar_state = self._ready.get(is_idle and not ready, _IDLE_WAIT_SECONDS)
                if self._is_pending(sequence):
                    sequence.drafter = sequence.grammar_state = grammar_state
                    del self.pending[sequence.request.request_id]
                    ready.append(sequence)
        return ready

    def _is_pending(self, sequence: "Sequence") -> bool:
        return self.pending.get(sequence.request.request_id) is sequence

    def _take_turn(self, lark: str) -> None:
        with self._queues_lock:
            sequence = self._queues[lark].popleft()
        if self._is_pending(sequence):
            self._ready.put((sequence, GrammarState(self._compile(lark), sequence.num_prompt_tokens, self._info)))
        with self._queues_lock:
            if self._queues[lark]:
                self._threads.submit(self._take_turn, lark)
            else:
                del self._queues[lark]

    def _compile(self, lark: str) -> CompiledGrammar | str:
        if not self._info.eos_token_ids:
            return "Structured output needs an EOS token, and the model's config names none."
        try:
            with self._compiler_lock:
                self._compiler = self._compiler or GrammarCompiler(self._read_tokenizer())
        except Exception as error:  # not remembered: the next request tries again
            return f"Structured output needs the model's tokenizer.json, which cannot be used: {error}"
        try:
            return self._compiler.compile(lark)
        except Exception as error:  # else its queue would wait for ever
            return _sentence(repr(error))

    def _read_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if self._tokenizer_json is None:
            raise FileNotFoundError("the model's folder had none when the server started.")
        text = within_vocabulary(self._tokenizer_json, self._info.vocab_size).decode()
        return LLTokenizer(text, self._info.vocab_size, list(self._info.eos_token_ids))


def _sentence(error: str) -> str:
    return f"The grammar cannot be followed; simplify it. {error.strip():.300}"
