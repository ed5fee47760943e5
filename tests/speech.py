"""Speech for tests, which espeak-ng makes."""

import io
import shutil
import subprocess
import wave
from functools import cache

import numpy as np
import pytest

from whimbrel.prompts.media.audio import decode_audio

WHISPER = "openai/whisper-tiny"
RATE = 16000
SENTENCES = [
    "The weather is cold today, and we are going to stay at home.",
    "Please open the window and close the door.",
    "My brother works in a small hospital near the river.",
    "We have been waiting for the train since seven in the morning.",
    "The children are playing football in the garden.",
    "I would like a cup of coffee with milk and sugar.",
    "This is the most important question of the year.",
    "Thank you very much for listening to the story.",
]


@cache
def spoken(text, voice="en-us"):
    """Samples at 16 kHz, which 16 bits hold exactly."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    data = subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text], capture_output=True, check=True)
    samples = decode_audio(data.stdout, RATE, 3600, lambda: None)
    return (np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1) / 2**15).astype(np.float32)


def with_pauses(sentences, pause_seconds):
    pause = np.zeros(round(pause_seconds * RATE), np.float32)
    return np.concatenate([part for sentence in sentences for part in (spoken(sentence), pause)])


def wav(samples):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples * 2**15).astype(np.int16).tobytes())
    return file.getvalue()
