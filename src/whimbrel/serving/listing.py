"""What is known of a model whether or not it is loaded."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster.pin import files_read_by_workers
from whimbrel.core.errors import StartupError
from whimbrel.core.request import Modality
from whimbrel.core.settings import EngineSettings
from whimbrel.core.tasks import Task

ModelState: TypeAlias = Literal["unloaded", "loading", "loaded", "failed"]


@dataclass(frozen=True)
class ModelFacts:
    """What its checkpoint says. The defaults are for one that could not be opened."""

    model_type: str | None = None
    file_format: str | None = None
    tasks: tuple[Task, ...] = ()
    modalities: tuple[Modality, ...] = ()  # that it takes beside text
    context_tokens: int | None = None  # a small KV pool may lower it once the model is loaded
    size_bytes: int = 0  # of its files
    precision: str | None = None  # known once it has been loaded

    @classmethod
    def of(cls, checkpoint: Checkpoint, engine: EngineSettings) -> "ModelFacts":
        try:
            size_bytes = sum(file.stat().st_size for file in files_read_by_workers(checkpoint, engine))
        except (OSError, StartupError):  # which loading explains better
            size_bytes = 0
        num_positions = checkpoint.text_config.max_position_embeddings
        tuned_for = checkpoint.pooling.max_tokens if checkpoint.pooling else None
        return cls(
            model_type=checkpoint.config.get("model_type"),
            file_format="gguf" if checkpoint.gguf else "safetensors",
            tasks=(checkpoint.task,),
            modalities=checkpoint.family.modalities,
            context_tokens=engine.max_model_len or min(tuned_for or num_positions, num_positions),
            size_bytes=size_bytes,
        )


@dataclass(frozen=True, kw_only=True)
class ModelListing(ModelFacts):
    """One name that a request may give: a model's, or an adapter's."""

    name: str
    parent: str | None  # the model of an adapter
    state: ModelState
    error: str | None  # why its last load failed
    unloads_at: float | None  # as time.time(), if no request comes before

    @property
    def is_loaded(self) -> bool:
        return self.state == "loaded"
