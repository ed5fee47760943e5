"""A recording of any length. It is decoded once, to a file, and read back a window at a time."""

import io
import os
import tempfile
from collections.abc import Iterable
from functools import partial
from typing import IO, Any

import numpy as np

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.audio import Mixer, audio_blocks, resampled
from whimbrel.prompts.media.cache import Check
from whimbrel.prompts.media.sources import LocalFile
from whimbrel.prompts.transforms.mel import WHISPER_SAMPLE_RATE

_MEMORY_BYTES = 2**20  # half a minute; a longer recording goes to a temporary file
_FULL_SCALE = 2**15


class OpenFile(LocalFile):
    """A file that has no path, such as an upload. Its owner closes it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def open(self) -> io.BufferedReader:
        self._file.seek(0)
        return open(os.dup(self._file.fileno()), "rb")


class Recording:
    """Mono at 16 kHz in 16 bits, as Whisper's own loader has it: 115 MB an hour."""

    def __init__(self, content: Any, max_seconds: float, check: Check) -> None:
        """`content` is as `decode_audio` takes it. Raises RequestError."""
        self._max_seconds = max_seconds
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        try:
            blocks = partial(audio_blocks, content, WHISPER_SAMPLE_RATE, check)
            mixer = Mixer()
            self._write((mixer.mean(block), rate) for block, rate in blocks())
            if mixer.has_cancelled:
                self._write((block[:, 0], rate) for block, rate in blocks())
        except OSError as error:
            self.close()
            raise RequestError(f"The recording cannot be stored while it is heard ({error}).", status=503) from None
        except BaseException:
            self.close()
            raise
        self.num_samples = self._file.tell() // 2

    @property
    def seconds(self) -> float:
        return self.num_samples / WHISPER_SAMPLE_RATE

    def read(self, start: int, num_samples: int) -> np.ndarray:
        """float32, and fewer at the end."""
        self._file.seek(2 * start)
        return np.frombuffer(self._file.read(2 * num_samples), np.int16) / np.float32(_FULL_SCALE)

    def close(self) -> None:
        self._file.close()

    def _write(self, pieces: Iterable[tuple[np.ndarray, int]]) -> None:
        self._file.seek(0)
        for data in resampled(pieces, WHISPER_SAMPLE_RATE, self._check_seconds):
            levels = np.rint(np.frombuffer(data, np.float32) * _FULL_SCALE)
            self._file.write(levels.clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16).tobytes())
        self._file.flush()

    def _check_seconds(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            limit = f"{self._max_seconds:g} seconds (--max-recording-seconds)"
            raise RequestError(f"The recording is longer than {limit}.", "file")
