"""Whisper's loop over a recording: each window starts where the last whole segment ended, and knows its text.

The thresholds are those of Whisper's paper. Windows of different recordings are batched by the engine.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from typing import TYPE_CHECKING, Any

from whimbrel.core.hashing import hash_bytes
from whimbrel.prompts.transforms.mel import WHISPER_HOP, WHISPER_SAMPLE_RATE, WHISPER_SECONDS
from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.speech.transcript import Segment, SpeechRequest, Transcript, split_segments

if TYPE_CHECKING:  # they bring in FFmpeg, which a server without speech does not need at its start
    from whimbrel.prompts.media.recording import Recording
    from whimbrel.serving.speech.transcriber import Attempt, Transcriber, Window

_WINDOW_SAMPLES = WHISPER_SECONDS * WHISPER_SAMPLE_RATE
_TIMESTAMP_SAMPLES = 2 * WHISPER_HOP
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION_RATIO = 2.4
_LEAST_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6
_MAX_TRUSTED_TEMPERATURE = 0.5  # text that needed more is no context for the next window


@asynccontextmanager
async def transcribing(served: ServedModel, content: Any, request: SpeechRequest) -> AsyncIterator[Transcription]:
    """Holds a place in the queue, and the decoded `content`. Raises RequestError."""
    served.check_task("transcribe")
    transcriber = served.transcriber
    assert transcriber
    language = transcriber.tokens.language(request.language, request.translates)
    with served.preparing():
        recording = await transcriber.open_recording(content, served.limits.max_recording_seconds)
        with closing(recording):
            yield Transcription(transcriber, recording, request, language)


class Transcription:
    def __init__(
        self, transcriber: Transcriber, recording: Recording, request: SpeechRequest, language: str | None
    ) -> None:
        self.language = language
        self.duration = recording.seconds
        self._transcriber, self._tokens = transcriber, transcriber.tokens
        self._recording = recording
        self._request = request
        self._segments: list[Segment] = []
        self._start = 0  # the first sample of the next window
        prompt = (request.prompt or "").strip()
        self._previous_ids = self._tokens.encode(f" {prompt}") if prompt else []
        # At temperature 0 the same recording gives the same text, even where a window has to be sampled.
        is_random = request.seed in (None, -1) and request.temperature > 0
        self._seed = secrets.randbits(63) if is_random else request.seed or 0

    @property
    def is_done(self) -> bool:
        return self._recording.num_samples - self._start < WHISPER_HOP

    async def segments(self) -> AsyncGenerator[Segment, None]:
        """Those of each window, as soon as it is done."""
        while not self.is_done:
            num_known = len(self._segments)
            async with self._transcriber.slots:
                await self._hear_window()
            for segment in self._segments[num_known:]:
                yield segment

    async def whole(self) -> Transcript:
        async with aclosing(self.segments()) as segments:
            async for _ in segments:
                pass
        return self.transcript()

    def transcript(self) -> Transcript:
        """So far."""
        text = "".join(segment.text for segment in self._segments).strip()
        return Transcript(text, self.language, self.duration, self._segments)

    async def _hear_window(self) -> None:
        window = await asyncio.to_thread(self._read_window)
        if window is None:
            self._start += _WINDOW_SAMPLES
            return
        self.language = self.language or await self._transcriber.detect_language(window)
        self._previous_ids = self._previous_ids[-self._transcriber.max_previous_tokens :]
        attempt, no_speech_prob = await self._best_attempt(window, self.language)
        if _is_silence(attempt, no_speech_prob):
            self._start += _WINDOW_SAMPLES
            return
        runs, is_whole = split_segments(attempt.token_ids, self._tokens.first_timestamp_id)
        for token_ids in runs:
            self._add_segment(token_ids, attempt, no_speech_prob)
        if attempt.temperature > _MAX_TRUSTED_TEMPERATURE:
            self._previous_ids = []
        self._start += _WINDOW_SAMPLES if is_whole else max(self._offset_of(runs[-1][-1]), _TIMESTAMP_SAMPLES)

    def _read_window(self) -> Window | None:
        """None if it has no sound at all, to which Whisper would answer with a word of its own."""
        samples = self._recording.read(self._start, _WINDOW_SAMPLES)
        return self._transcriber.window(samples, self._request.adapters) if samples.any() else None

    async def _best_attempt(self, window: Window, language: str) -> tuple[Attempt, float | None]:
        """From temperature 0, each text that repeats itself or is unlikely is tried again at a higher one."""
        request = self._request
        opening = self._tokens.opening(self._previous_ids)
        prompt_ids = opening + self._tokens.task(language, request.translates)
        no_speech_prob = None
        for temperature in (request.temperature,) if request.temperature else _TEMPERATURES:
            seed = int.from_bytes(hash_bytes(f"{self._seed} {self._start} {float(temperature)}".encode())[:7])
            attempt = await self._transcriber.attempt(window, prompt_ids, temperature, seed)
            is_unlikely = attempt.avg_logprob < _LEAST_AVG_LOGPROB
            if no_speech_prob is None and (is_unlikely or request.wants_no_speech_prob):
                no_speech_prob = await self._transcriber.no_speech_prob(window, opening)
            is_good = not is_unlikely and attempt.compression_ratio <= _MAX_COMPRESSION_RATIO
            if is_good or _is_silence(attempt, no_speech_prob):
                break
        return attempt, no_speech_prob

    def _add_segment(self, token_ids: list[int], attempt: Attempt, no_speech_prob: float | None) -> None:
        text = self._tokens.decode(token_ids)
        if not text.strip():
            return
        is_closed = token_ids[-1] >= self._tokens.first_timestamp_id
        segment = Segment(
            id=len(self._segments),
            seek=self._start // WHISPER_HOP,
            start=self._seconds_at(self._offset_of(token_ids[0])),
            end=self._seconds_at(self._offset_of(token_ids[-1]) if is_closed else _WINDOW_SAMPLES),
            text=text,
            tokens=token_ids,
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=no_speech_prob,
        )
        self._segments.append(segment)
        self._previous_ids += token_ids

    def _offset_of(self, timestamp_id: int) -> int:
        """In samples from the window's start."""
        return (timestamp_id - self._tokens.first_timestamp_id) * _TIMESTAMP_SAMPLES

    def _seconds_at(self, offset: int) -> float:
        return min(self._start + offset, self._recording.num_samples) / WHISPER_SAMPLE_RATE


def _is_silence(attempt: Attempt, no_speech_prob: float | None) -> bool:
    return attempt.avg_logprob < _LEAST_AVG_LOGPROB and (no_speech_prob or 0.0) > _MAX_NO_SPEECH_PROB
