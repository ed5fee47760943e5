"""The course of a request for embeddings or scores, in any protocol."""

from collections.abc import Callable, Coroutine
from typing import Any, Literal, Self, TypeAlias

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.compat.request_fields import note_ignored, unknown_fields
from whimbrel.core.tasks import Task
from whimbrel.server.disconnect import while_connected
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import registry_of
from whimbrel.server.leases import lease_model
from whimbrel.server.request_body import Body, Json, read_json
from whimbrel.serving.pooling import PoolingJob
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.served_model import ServedModel

Answerer: TypeAlias = Callable[[ServedModel, PoolingJob, Json], Coroutine[Any, Any, bytes]]
Renamer: TypeAlias = Callable[[ModelRegistry, str], str | None]


class PoolingBody(Body, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: int | None = None  # vLLM's
    truncate: bool = False  # Jina's and TEI's, the same as -1 there
    truncation_side: Literal["right"] = "right"
    cache_salt: str | None = None

    @property
    def cut(self) -> int | None:
        return -1 if self.truncate and self.truncate_prompt_tokens is None else self.truncate_prompt_tokens


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, job: PoolingJob) -> Self:
        num_tokens = job.usage.num_prompt_tokens
        return cls(num_tokens, num_tokens)


class TruncatedInputs(Struct):
    inputs: int

    @classmethod
    def of(cls, job: PoolingJob) -> Self | UnsetType:
        return cls(job.num_truncated) if job.num_truncated else UNSET


async def respond(
    http: Request, task: Task, kind: type[Body], answer: Answerer, rename: Renamer | None = None
) -> Response:
    """Fields that `kind` lacks are named in a header. `rename` is for a protocol with its own way to name a model."""
    registry = registry_of(http)
    registry.check_queue()  # before a large body is read
    content = await read_json(http, registry.settings)
    name = content["model"] if isinstance(content.get("model"), str) else None
    if rename and name:
        name = content["model"] = rename(registry, name)
    registry.check_task(name, task)
    served = await lease_model(http, name, task)
    job = http.state.completion = PoolingJob(served)  # for the log line and the metrics
    reply = await while_connected(http.receive, answer(served, job, content))
    headers = {"x-request-id": job.id}
    if job.worker_id is not None:
        headers["x-whimbrel-worker"] = str(job.worker_id)
    if ignored := note_ignored(unknown_fields(content, kind.__struct_fields__, ()), kind.__struct_fields__):
        headers["x-whimbrel-ignored"] = ", ".join(ignored)
    return JsonResponse(reply, headers=headers)
