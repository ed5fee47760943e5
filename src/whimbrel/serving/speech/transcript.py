"""What is asked of a recording, and what comes of it."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from whimbrel.core.errors import RequestError
from whimbrel.core.request import AdapterUse
from whimbrel.core.sampling import SamplingParams, is_text

_MAX_PROMPT_CHARACTERS = 2**16


@dataclass(frozen=True, kw_only=True)
class SpeechRequest:
    language: str | None = None  # None to detect it
    translates: bool = False  # into English
    prompt: str | None = None  # as if it had been said just before
    temperature: float = 0.0
    seed: int | None = None
    wants_no_speech_prob: bool = False  # of every window, and not only of those that are in doubt
    adapters: tuple[AdapterUse, ...] = ()

    def __post_init__(self) -> None:
        if SamplingParams(temperature=self.temperature, seed=self.seed).temperature > 2:
            raise RequestError(f"temperature must be a number from 0 to 2, not {self.temperature}.", "temperature")
        for name in ("language", "prompt"):
            value = getattr(self, name)
            if value is not None and not (is_text(value) and len(value) <= _MAX_PROMPT_CHARACTERS):
                raise RequestError(f"{name} must be text of at most {_MAX_PROMPT_CHARACTERS} characters.", name)


@dataclass(frozen=True)
class Segment:
    """A phrase. The figures after `tokens` are those of its whole window."""

    id: int
    seek: int  # where its window starts, in hundredths of a second
    start: float  # in seconds
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None  # None if nothing asked for it


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None  # the code of the spoken one; None if it was to be detected, and there is no sound
    duration: float  # in seconds
    segments: list[Segment]

    def srt(self) -> str:
        cues = enumerate(self.segments, 1)
        return "".join(f"{number}\n{_times(each, ',')}\n{_one_line(each.text)}\n\n" for number, each in cues)

    def vtt(self) -> str:
        cues = (f"{_times(each, '.')}\n{html.escape(_one_line(each.text), quote=False)}\n\n" for each in self.segments)
        return "WEBVTT\n\n" + "".join(cues)


def split_segments(token_ids: Sequence[int], first_timestamp_id: int) -> tuple[list[list[int]], bool]:
    """A window's tokens by segment, and whether those cover the window.

    They do not if the model began a segment that it could not hear to its end. The next window starts with that one.
    """
    is_timestamp = [token_id >= first_timestamp_id for token_id in token_ids]
    cuts = list(_between_timestamps(is_timestamp))
    if not cuts:
        return [list(token_ids)], True
    is_whole = is_timestamp[-2:] == [False, True]
    if is_whole:
        cuts.append(len(token_ids))
    return [list(token_ids[start:end]) for start, end in pairwise([0, *cuts])], is_whole


def _between_timestamps(is_timestamp: list[bool]) -> Iterator[int]:
    return (place for place, pair in enumerate(pairwise(is_timestamp), 1) if all(pair))


def _one_line(text: str) -> str:
    """A blank line would end the cue, and an arrow start another."""
    line = " ".join(text.split())
    while "-->" in line:
        line = line.replace("-->", "->")
    return line


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
