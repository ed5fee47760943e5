"""Whisper's loop over windows, with scripted attempts."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from whimbrel.prompts.media.recording import Recording
from whimbrel.serving.speech.transcriber import Attempt
from whimbrel.serving.speech.transcript import Segment, SpeechRequest, Transcript
from whimbrel.serving.speech.transcription import Transcription

FIRST = 1000


def at(seconds):
    return FIRST + round(seconds * 50)


def said(*token_ids, logprob=-0.1, ratio=1.0):
    return list(token_ids), logprob, ratio


def run(seconds, script, no_speech_prob=0.0, **asked):
    """Gives the segments as (start, end, text), and each attempt's (prompt, temperature, seed)."""
    calls, script = [], list(script)

    async def attempt(window, prompt_ids, temperature, seed):
        calls.append((prompt_ids, temperature, seed))
        token_ids, logprob, ratio = script.pop(0)
        return Attempt(token_ids, temperature, logprob, ratio)

    transcriber = SimpleNamespace(
        tokens=SimpleNamespace(
            first_timestamp_id=FIRST,
            opening=list,
            task=lambda *_: [],
            decode=lambda ids: "".join(f" {each}" for each in ids if each < FIRST),
        ),
        slots=asyncio.Semaphore(),
        max_previous_tokens=4,
        window=lambda *_: "window",
        attempt=attempt,
        no_speech_prob=lambda *_: asyncio.sleep(0, no_speech_prob),
    )
    recording = Recording((np.full(seconds * 16000, 0.1), 16000), 1000, lambda: None)
    transcript = asyncio.run(Transcription(transcriber, recording, SpeechRequest(**asked), "en").whole())
    recording.close()
    assert not script
    return [(each.start, each.end, each.text) for each in transcript.segments], calls


def test_the_next_window_starts_with_the_segment_that_was_cut_and_knows_the_text_before():
    script = [said(at(0), 1, at(10), at(10), 2, at(25), at(25), 3), said(at(1), 3, 4, at(29))]
    segments, calls = run(50, script)
    assert segments == [(0, 10, " 1"), (10, 25, " 2"), (26, 50, " 3 4")]
    assert [call[0] for call in calls] == [[], [at(10), at(10), 2, at(25)]]


@pytest.mark.parametrize("fault", [{"ratio": 2.5}, {"logprob": -1.1}])
def test_a_text_that_repeats_or_is_unlikely_is_tried_warmer_and_then_not_built_on(fault):
    script = [*[said(at(0), 9, at(5), **fault)] * 3, said(at(0), 1, at(5)), said(at(0), 2)]
    segments, calls = run(40, script)
    assert segments == [(0, 5, " 1"), (30, 40, " 2")]
    assert [call[:2] for call in calls] == [([], 0), ([], 0.2), ([], 0.4), ([], 0.6), ([], 0)]
    assert run(40, script)[1] == calls


def test_a_given_temperature_is_the_only_one_and_is_random_without_a_seed():
    def calls(**asked):
        return run(5, [said(at(0), 1, at(5), ratio=3)], temperature=0.7, **asked)[1]

    assert calls(seed=1) == calls(seed=1)
    assert calls() != calls()


def test_an_unlikely_text_where_nobody_speaks_is_dropped_and_a_likely_one_kept():
    script = [said(at(0), 1, at(5), logprob=-1.5), said(at(0), 2, at(5))]
    assert run(60, script, no_speech_prob=0.9, wants_no_speech_prob=True)[0] == [(30, 35, " 2")]


def test_subtitles_count_hours_and_keep_text_as_text():
    transcript = Transcript("", "en", 4000, [Segment(0, 0, 3599.9996, 3725.5, " a <b>\n\n&---> c", [], 0, 0, 1, None)])
    assert transcript.srt() == "1\n01:00:00,000 --> 01:02:05,500\na <b> &-> c\n\n"
    assert transcript.vtt() == "WEBVTT\n\n01:00:00.000 --> 01:02:05.500\na &lt;b&gt; &amp;-&gt; c\n\n"
