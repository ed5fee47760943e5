"""Answer the lines of a batch file as the routes would."""

import asyncio
import json
import logging
from collections.abc import Iterator

from msgspec import Raw, Struct
from tqdm import tqdm

from whimbrel.core.errors import RequestError, WhimbrelError
from whimbrel.core.tasks import Task
from whimbrel.offline.batch import run_jobs
from whimbrel.offline.batch_files import BatchFiles, Line
from whimbrel.offline.provenance import Provenance
from whimbrel.server.encoding import encode
from whimbrel.server.errors import Error, describe_error
from whimbrel.server.exchange import Exchange
from whimbrel.server.openai.chat import ChatExchange
from whimbrel.server.openai.completions import CompletionExchange
from whimbrel.server.openai.embeddings import answer_embeddings
from whimbrel.server.paths import known_path
from whimbrel.server.pooling import Answerer
from whimbrel.server.request_body import Json
from whimbrel.server.rerank import answer_rerank
from whimbrel.serving.completion import Completion
from whimbrel.serving.pooling import PoolingJob
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import ServedModel

_EXCHANGES: dict[str, type[Exchange]] = {"/v1/chat/completions": ChatExchange, "/v1/completions": CompletionExchange}
_ANSWERERS: dict[str, Answerer] = {"/v1/embeddings": answer_embeddings, "/v1/rerank": answer_rerank}
_TASKS: dict[str, Task] = {
    "/v1/chat/completions": "generate",
    "/v1/completions": "generate",
    "/v1/embeddings": "embed",
    "/v1/rerank": "score",
}
_URLS_BY_FIELD = {
    "prompt": "/v1/completions",
    "messages": "/v1/chat/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
}
_NUM_POOLED_AT_ONCE = 128  # lines, so that short texts fill a step


class LineResponse(Struct):
    status_code: int
    request_id: str | None
    body: Raw


class LineError(Struct):
    code: str
    message: str


class LineResult(Struct):
    id: str
    custom_id: Raw
    response: LineResponse
    error: LineError | None
    made_with: Provenance


async def answer_all(registry: ModelRegistry, files: BatchFiles) -> None:
    """Raises OSError if a file fails. Any other fault becomes the result of its line."""
    with tqdm(total=files.num_requests, initial=files.num_answered, unit="request", dynamic_ncols=True) as bar:
        served, jobs = registry.find(), _open_jobs(registry, files, bar)
        if served.checkpoint.task == "generate":
            await run_jobs(served, jobs, prepares_all=False)
        else:
            await _pool_all(served, jobs)


async def _pool_all(served: ServedModel, jobs: Iterator["_Job"]) -> None:
    async def take_turns() -> None:
        for job in jobs:
            await job.pool(served)

    takers = [asyncio.create_task(take_turns()) for _ in range(_NUM_POOLED_AT_ONCE)]
    try:
        await asyncio.gather(*takers)
    finally:
        for taker in takers:
            taker.cancel()


def _open_jobs(registry: ModelRegistry, files: BatchFiles, bar: tqdm) -> Iterator["_Job"]:
    """The lines that are done are read too, for their ids."""
    numbers_by_custom_id: dict[str, int] = {}
    for line in files.lines():
        job = _Job(line, files, bar)
        try:
            request = _read_object(line.text)
            job.custom_id = _custom_id(request)
            first = numbers_by_custom_id.setdefault(str(job.custom_id), line.number)
            if files.is_done(line):
                continue
            if first != line.number:
                raise RequestError(f"custom_id is the same as in line {first}; give each line its own.", "custom_id")
            path, body = _route(request)
            name = body.get("model")
            registry.find(name if isinstance(name, str) else None).check_task(_TASKS[path])
            if path in _EXCHANGES:
                job.exchange = _EXCHANGES[path].for_loaded_model(registry, body | {"stream": False})
            else:
                job.answerer, job.body = _ANSWERERS[path], body
        except Exception as error:
            job.fail(error)
        else:
            yield job


class _Job:
    exchange: Exchange  # of a line that generates
    answerer: Answerer  # and of one for embeddings or scores, with its body
    body: Json

    def __init__(self, line: Line, files: BatchFiles, bar: tqdm) -> None:
        self.custom_id: str | int | None = None
        self._line = line
        self._files = files
        self._bar = bar
        self._request_id: str | None = None
        self._reply = b""

    def request(self) -> ChatRequest | TextRequest:
        return self.exchange.request

    async def read(self, completion: Completion) -> None:
        self._request_id = completion.id
        self._reply = await self.exchange.whole(completion)

    async def pool(self, served: ServedModel) -> None:
        try:
            pooling = PoolingJob(served)
            self._request_id = pooling.id
            self._reply = await self.answerer(served, pooling, self.body)
        except Exception as error:
            self.fail(error)
        else:
            self.succeed()

    def succeed(self) -> None:
        self._record(200, self._reply, None)

    def fail(self, error: Exception) -> None:
        if not isinstance(error, WhimbrelError):
            logging.getLogger("whimbrel").error("Line %d failed.", self._line.number, exc_info=error)
        detail = describe_error(error)
        message = f"Line {self._line.number}: {detail.message}".encode(errors="backslashreplace").decode()
        self._record(detail.code, encode(Error(detail)), LineError(detail.type, message))

    def _record(self, status: int, body: bytes, error: LineError | None) -> None:
        response = LineResponse(status, self._request_id, Raw(body))
        result = LineResult(self._line.id, Raw(encode(self.custom_id)), response, error, self._files.provenance())
        self._files.add(self._line, encode(result), is_failure=error is not None)
        self._bar.update()


def _read_object(text: str) -> Json:
    try:
        request = json.loads(text.encode(), strict=False)
    except UnicodeError:
        raise RequestError("The line is not UTF-8; save the file as that.") from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise RequestError(f"The line is not valid JSON ({cause}); write one whole request a line.") from None
    if not isinstance(request, dict):
        raise RequestError("A line must be a JSON object, with custom_id, url and body.")
    return request


def _custom_id(request: Json) -> str | int:
    if not isinstance(custom_id := request.get("custom_id"), str | int):
        raise RequestError("custom_id must be a string that names the request.", "custom_id")
    return custom_id


def _route(request: Json) -> tuple[str, Json]:
    if not isinstance(body := request.get("body"), dict):
        raise RequestError("body must be a JSON object.", "body")
    if str(request.get("method") or "POST").upper() != "POST":
        raise RequestError("method must be POST.", "method")
    implied = next((url for field, url in _URLS_BY_FIELD.items() if field in body), "/v1/chat/completions")
    url = str(request.get("url") or implied)
    if (path := known_path(url, _TASKS)) not in _TASKS:
        raise RequestError(f"url must be one of {', '.join(_TASKS)}, not {url!r:.60}.", "url", 404)
    return path, body
