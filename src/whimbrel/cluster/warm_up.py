"""Start a worker's engine, with a warm-up step where that is worth the wait."""

from contextlib import suppress
from typing import TypeAlias

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.encoder import EncoderConfig
from whimbrel.cluster.pin import files_read_by_workers
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.engine.pooling.decoder_engine import DecoderEngine
from whimbrel.engine.pooling.encoder_engine import EncoderEngine
from whimbrel.ops.backends import chosen_device
from whimbrel.system.cache_folder import content_id, read_note, write_note

AnyEngine: TypeAlias = Engine | EncoderEngine

# A step reads every weight. Up to this size that takes about as long as the rest of a worker's start.
_ALWAYS_WARMED_BYTES = 2**30


def open_engine(checkpoint: Checkpoint, settings: EngineSettings) -> AnyEngine:
    """On a CPU a large model is warmed up only once, which shows that its weights give numbers.

    Later starts then take no longer than a small model's. Its pages are touched in the background, so that all that is
    left to the first request is to record a step.
    """
    if checkpoint.pooling:
        kind = EncoderEngine if isinstance(checkpoint.typed_config, EncoderConfig) else DecoderEngine
        return kind(checkpoint, checkpoint.pooling, settings)
    question = _warm_up_note(checkpoint, settings)
    if question and read_note(question) is not None:
        return Engine(checkpoint, settings, warm_up=False)
    engine = Engine(checkpoint, settings)
    if question:
        write_note(question, b"")
    return engine


def _warm_up_note(checkpoint: Checkpoint, settings: EngineSettings) -> str | None:
    """None if every start warms up."""
    with suppress(OSError, StartupError):  # loading explains these better
        files = files_read_by_workers(checkpoint, settings)
        if sum(file.stat().st_size for file in files) > _ALWAYS_WARMED_BYTES and chosen_device(settings) == "cpu":
            formats = f"{settings.dtype} {settings.quantization}"
            return f"warmed up {content_id(files)} {formats} {checkpoint.config}"
    return None
