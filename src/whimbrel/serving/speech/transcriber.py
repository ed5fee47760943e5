"""What the transcriptions of one model share: its tokens, and the requests that it takes for a window of sound."""

import asyncio
import hashlib
import math
import threading
import uuid
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.whisper import WhisperConfig
from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import StartupError
from whimbrel.core.request import AdapterUse, EngineInfo, MediaItem, MediaTensors, Prompt, Request, TimestampRules
from whimbrel.core.sampling import SamplingParams
from whimbrel.prompts.media.recording import Recording
from whimbrel.prompts.transforms.mel import whisper_log_mel
from whimbrel.serving.speech.tokens import SpeechTokens

_LEAST_CONTEXT_TOKENS = 32
_DECODING_THREADS = 2  # so that uploads leave the workers their cores, and other requests their threads
_SURE_BIAS = 100.0


@dataclass(frozen=True)
class Window:
    """Up to 30 seconds, as the encoder takes them."""

    digest: str
    tensors: MediaTensors
    adapters: tuple[AdapterUse, ...]


@dataclass(frozen=True)
class Attempt:
    """One decoding of a window."""

    token_ids: list[int]  # without the token that ends them
    temperature: float
    avg_logprob: float
    compression_ratio: float  # of its text; repetition makes it large


class Transcriber:
    def __init__(self, checkpoint: Checkpoint, cluster: Cluster, info: EngineInfo, tokenizer: Any) -> None:
        if info.context_tokens < _LEAST_CONTEXT_TOKENS:
            raise StartupError(f"Whisper needs a context of {_LEAST_CONTEXT_TOKENS} tokens; raise --max-model-len.")
        self.tokens = SpeechTokens(checkpoint, tokenizer)
        self.max_previous_tokens = info.context_tokens // 2 - 1
        # A window's features are made only once a worker can take it, so a long queue costs little memory.
        self.slots = asyncio.Semaphore(info.max_num_seqs * len(cluster.workers()))
        self._max_output_tokens = info.context_tokens // 2
        self._config = checkpoint.config_as(WhisperConfig)
        self._cluster = cluster
        self._decoders = asyncio.Semaphore(_DECODING_THREADS)

    async def open_recording(self, content: Any, max_seconds: float) -> Recording:
        """Decode all of it first, so that a fault or too great a length is found before any work is done."""
        is_cancelled = threading.Event()

        def check() -> None:
            if is_cancelled.is_set():
                raise InterruptedError

        async with self._decoders:
            try:
                return await asyncio.to_thread(Recording, content, max_seconds, check)
            finally:
                is_cancelled.set()

    def window(self, samples: np.ndarray, adapters: tuple[AdapterUse, ...]) -> Window:
        """Call it off the event loop."""
        features = whisper_log_mel(samples, self._config.num_mel_bins)
        return Window(hashlib.sha256(samples.data).hexdigest(), {"features": features}, adapters)

    async def detect_language(self, window: Window) -> str:
        codes = {token_id: code for code, token_id in self.tokens.language_ids.items()}
        sampling = SamplingParams(temperature=0, max_tokens=1, seed=0, logit_bias=dict.fromkeys(codes, _SURE_BIAS))
        (token_id,), _ = await self._generate(window, self.tokens.opening([]), sampling)
        return codes.get(token_id, "en")

    async def no_speech_prob(self, window: Window, opening: list[int]) -> float:
        """The bias makes the token the one that is chosen, and its logprob is taken before the bias."""
        bias = {self.tokens.no_speech_id: _SURE_BIAS}
        sampling = SamplingParams(temperature=0, max_tokens=1, seed=0, logit_bias=bias, logprobs=0)
        _, logprobs = await self._generate(window, opening, sampling)
        return math.exp(logprobs[0])

    async def attempt(self, window: Window, prompt_ids: list[int], temperature: float, seed: int) -> Attempt:
        end_id = self.tokens.end_id
        sampling = SamplingParams(
            temperature=temperature,
            max_tokens=self._max_output_tokens,
            seed=seed,
            logprobs=0,
            ignore_eos=True,  # the configs of some checkpoints name another
            stop_token_ids=(end_id,),
        )
        token_ids, logprobs = await self._generate(window, prompt_ids, sampling, self.tokens.rules)
        if token_ids[-1] == end_id:
            token_ids.pop()
        text = self.tokens.decode(token_ids).strip().encode()
        compression_ratio = len(text) / len(zlib.compress(text))
        return Attempt(token_ids, temperature, math.fsum(logprobs) / (len(token_ids) + 1), compression_ratio)

    async def _generate(
        self, window: Window, prompt_ids: list[int], sampling: SamplingParams, rules: TimestampRules | None = None
    ) -> tuple[list[int], list[float]]:
        # The item lies on the first token, so that every token attends to it and every block's hash covers it.
        item = MediaItem("audio", window.digest, 0, 1, prompt_ids[0], self._config.max_source_positions)
        prompt = Prompt(prompt_ids, (item,))
        request = Request(uuid.uuid4().hex, prompt, sampling, window.adapters, is_watched=False, timestamp_rules=rules)
        generation = self._cluster.submit(request, {window.digest: window.tensors})
        token_ids: list[int] = []
        logprobs: list[float] = []
        try:
            async for piece in generation:
                token_ids += piece.token_ids
                logprobs += [each.logprob for each in piece.logprobs or ()]
        finally:
            generation.abort()
        return token_ids, logprobs
