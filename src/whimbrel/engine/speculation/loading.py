"""Find the model that guesses for an engine, if it has one."""

from dataclasses import replace

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.executor import ModelExecutor
from whimbrel.engine.speculation.draft_runner import DraftRunner
from whimbrel.engine.speculation.proposer import Proposer
from whimbrel.engine.speculation.sources import HiddenSource, TokenSource
from whimbrel.models.caches import CrossSpec
from whimbrel.models.loader import load_model


def load_proposer(
    checkpoint: Checkpoint, settings: EngineSettings, executor: ModelExecutor, max_model_len: int
) -> Proposer | None:
    """It shares the model's backend, and under tensor parallelism runs on the first rank alone."""
    ops, source = executor.ops, TokenSource
    if checkpoint.draft and settings.speculation == "auto":
        loaded = load_model(checkpoint.draft, replace(settings, max_model_len=None, speculation="lookup"), ops)
        if any(isinstance(group.spec, CrossSpec) for group in loaded.cache_groups):
            raise StartupError(f"{checkpoint.draft.folder} has cross-attention, so it cannot be a --draft-model.")
    elif executor.loaded.mtp:
        loaded, source = executor.loaded.mtp, HiddenSource
    else:
        return None
    runner = DraftRunner(ModelExecutor(ops, loaded), max_model_len)
    return Proposer(source(runner), executor.model.vocab_size)
