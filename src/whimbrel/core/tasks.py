"""What a model is served for. A family declares the tasks that it can do, and a checkpoint is served for one."""

from typing import Literal, TypeAlias

from whimbrel.core.errors import RequestError

Task: TypeAlias = Literal["generate", "embed", "score", "transcribe"]

# What a model of the task does, what another cannot do, and where its requests go.
_WORDS: dict[Task, tuple[str, str, str]] = {
    "generate": ("generates text", "generate text", "/v1/chat/completions or LLM.chat"),
    "embed": ("makes embeddings", "make embeddings", "/v1/embeddings or LLM.embed"),
    "score": ("is a reranker", "rerank", "/v1/rerank or LLM.score"),
    "transcribe": ("transcribes speech", "transcribe speech", "/v1/audio/transcriptions or LLM.transcribe"),
}


def check_task(name: str, own: Task, wanted: Task) -> None:
    """Refuse a request that the model of this name is not made for."""
    if own != wanted:
        does, _, place = _WORDS[own]
        raise RequestError(f"{name} {does}, and cannot {_WORDS[wanted][1]}; use it with {place}.", "model")
