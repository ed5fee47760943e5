"""Shorten a prompt whose request has asked for that."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from whimbrel.core.errors import ContextError, RequestError
from whimbrel.core.request import Prompt
from whimbrel.core.sampling import SamplingParams
from whimbrel.prompts.prepared import PreparedPrompt, Truncation

Render: TypeAlias = Callable[[list[Any]], Awaitable[PreparedPrompt]]

_PARAM = "truncate_prompt_tokens"
_MAX_CHARACTERS_PER_TOKEN = 32  # bounds the search in a text of any length


def token_limit(sampling: SamplingParams, context_tokens: int) -> int | None:
    """The most tokens that a prompt keeps, which leaves space for an answer. None if it may not be cut."""
    if sampling.truncate_prompt_tokens is None:
        return None
    num_answer_tokens = max(context_tokens // 8, 1) if sampling.max_tokens is None else sampling.max_tokens
    most = context_tokens - min(num_answer_tokens, context_tokens // 2)
    return most if sampling.truncate_prompt_tokens == -1 else min(sampling.truncate_prompt_tokens, most)


async def truncate_text(
    prompt: Any, encode: Callable[[Any], Awaitable[PreparedPrompt]], limit: int, bos_ids: Sequence[int]
) -> PreparedPrompt:
    """Keep the last tokens of a string or of token ids, behind the BOS if they start with it."""
    is_counted = True
    while True:
        try:
            prepared = await encode(prompt)
            break
        except ContextError:
            if len(prompt) < 2:
                raise
            prompt, is_counted = prompt[len(prompt) // 2 :], False
    token_ids = prepared.prompt.token_ids
    if len(token_ids) <= limit and is_counted:
        return prepared
    if prepared.prompt.media:
        raise RequestError(f"The prompt has {len(token_ids)} tokens, and one with media cannot be cut.", _PARAM)
    head = list(bos_ids) if token_ids[: len(bos_ids)] == list(bos_ids) and len(bos_ids) < limit else []
    kept = head + token_ids[len(head) :][len(head) - limit :]
    truncation = Truncation(messages=0, tokens=len(token_ids) - len(kept) if is_counted else None)
    return PreparedPrompt(Prompt(kept), {}, None, truncation)


async def truncate_chat(messages: Any, render: Render, limit: int, is_stepwise: bool) -> PreparedPrompt:
    """Drop the oldest turns and, if the last is too long by itself, the start of its longest text.

    A cut moves all that follows it, which must then be computed again. If `is_stepwise`, turns go about a quarter of
    the limit at a time, so that the next turns of a growing chat find their start cached.
    """
    whole = await _unless_far_too_long(render, messages)
    if whole and len(whole.prompt.token_ids) <= limit:
        return whole
    turns = _Turns(messages, step_characters=limit if is_stepwise else 0)
    found = await _first_that_fits(len(turns.cuts), lambda place: render(turns.after_cut(place)), limit)
    if found:
        kept = turns.after_cut(found[0])
    else:
        kept = turns.after_cut(-1) if turns.cuts else list(messages)
        found = await _with_text_cut(kept, render, limit)
    if found is None:
        raise RequestError(
            f"The prompt cannot be cut to {limit} tokens: its system message, its tools and the media and files of "
            "its last turn are more than that, so the prompt is too long.",
            _PARAM,
        )
    prepared = found[1]
    num_tokens = len(whole.prompt.token_ids) - len(prepared.prompt.token_ids) if whole else None
    return replace(prepared, truncation=Truncation(messages=len(messages) - len(kept), tokens=num_tokens))


class _Turns:
    """Where a chat may be cut: before a question, or before a later round of calls that answers the last question."""

    def __init__(self, messages: Sequence[Any], step_characters: int) -> None:
        self._messages = messages
        roles = [_role(message) for message in messages]
        self._num_instructions = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
        self._question = max((at for at, role in enumerate(roles) if role == "user"), default=None)
        self.cuts: list[int] = []  # each is the place of the first message that stays
        num_characters = latest = 0
        for at in range(self._num_instructions + 1, len(messages)):
            num_characters += sum(len(text) for text in _texts(messages[at - 1]).values())
            is_round = roles[at - 1 : at + 1] == ["tool", "assistant"] and at > (self._question or 0)
            if roles[at] == "user" or is_round:
                latest = at
                if num_characters >= step_characters or at == self._question:
                    self.cuts.append(at)
                    num_characters = 0
        if latest and latest not in self.cuts[-1:]:
            self.cuts.append(latest)

    def after_cut(self, place: int) -> list[Any]:
        start, question = self.cuts[place], self._question
        asked = [self._messages[question]] if question is not None and question < start else []
        return [*self._messages[: self._num_instructions], *asked, *self._messages[start:]]


async def _with_text_cut(messages: list[Any], render: Render, limit: int) -> tuple[int, PreparedPrompt] | None:
    texts = {
        (at, part_place): text
        for at, message in enumerate(messages)
        if _role(message) != "system"
        for part_place, text in _texts(message).items()
    }
    if not texts:
        return None
    (at, part_place), longest = max(texts.items(), key=lambda entry: len(entry[1]))
    text = longest[-_MAX_CHARACTERS_PER_TOKEN * limit :]

    def without_first(num_characters: int) -> Awaitable[PreparedPrompt]:
        parts = _parts(messages[at])
        parts[part_place] = text[num_characters:]
        return render([*messages[:at], {**messages[at], "content": parts}, *messages[at + 1 :]])

    return await _first_that_fits(len(text), without_first, limit)


async def _first_that_fits(
    num_cuts: int, render: Callable[[int], Awaitable[PreparedPrompt]], limit: int
) -> tuple[int, PreparedPrompt] | None:
    """By bisection, among cuts that go ever deeper."""
    low, high, found = 0, num_cuts, None
    while low < high:
        middle = (low + high) // 2
        prepared = await _unless_far_too_long(render, middle)
        if prepared and len(prepared.prompt.token_ids) <= limit:
            high, found = middle, (middle, prepared)
        else:
            low = middle + 1
    return found


async def _unless_far_too_long(render: Callable[[Any], Awaitable[PreparedPrompt]], given: Any) -> PreparedPrompt | None:
    try:
        return await render(given)
    except ContextError:
        return None


def _role(message: Any) -> str:
    role = str(message.get("role") if isinstance(message, Mapping) else getattr(message, "role", "")).lower()
    return {"developer": "system", "function": "tool"}.get(role, role)


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else [content]


def _texts(message: Any) -> dict[int, str]:
    """By their places among its parts."""
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in _parts(message))
    return {place: text for place, text in enumerate(texts) if isinstance(text, str)}
