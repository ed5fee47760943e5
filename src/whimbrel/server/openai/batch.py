"""Answer the lines of a batch as the routes would, in bounded memory."""

import asyncio
import json
import logging
from typing import Any

from tqdm import tqdm

from whimbrel.core.errors import RequestError, WhimbrelError
from whimbrel.offline.batch import MAX_MEDIA_BYTES, media_bytes
from whimbrel.offline.batch_files import BatchFiles, Line
from whimbrel.server.encoding import Json, encode
from whimbrel.server.openai.calls import Starter, start_chat, start_completion
from whimbrel.server.openai.layouts import Layout
from whimbrel.server.state import ServerState
from whimbrel.server.wire import describe_error

_STARTERS: dict[str, Starter] = {"/v1/chat/completions": start_chat, "/v1/completions": start_completion}


async def answer_all(state: ServerState, files: BatchFiles) -> None:
    """Raises OSError if a file fails. Any other fault becomes the result of its line."""
    with tqdm(total=files.num_requests, initial=files.num_answered, unit="request", dynamic_ncols=True) as bar:
        await _Run(state, files, bar).answer_all()


class _Run:
    def __init__(self, state: ServerState, files: BatchFiles, bar: tqdm) -> None:
        self._state, self._files, self._bar = state, files, bar
        # Twice what the workers run, so that a free place is filled without a round trip.
        self._max_under_way = 2 * state.ready_service().info.max_num_seqs * len(state.cluster.workers())
        self._under_way: dict[asyncio.Task[None], int] = {}  # the bytes of media that each holds
        self._numbers_by_custom_id: dict[str, int] = {}

    async def answer_all(self) -> None:
        try:
            for line in self._files.lines():
                await self._start(line)
                while len(self._under_way) >= self._max_under_way or sum(self._under_way.values()) > MAX_MEDIA_BYTES:
                    await self._wait_for_one()
            while self._under_way:
                await self._wait_for_one()
        finally:
            for task in self._under_way:
                task.cancel()
            await asyncio.gather(*self._under_way, return_exceptions=True)  # a full disk fails several at once

    async def _wait_for_one(self) -> None:
        done, _ = await asyncio.wait(self._under_way, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            del self._under_way[task]
            task.result()

    async def _start(self, line: Line) -> None:
        custom_id = None
        try:
            request = _read_object(line.text)
            custom_id = _custom_id(request)
            first = self._numbers_by_custom_id.setdefault(str(custom_id), line.number)
            if self._files.is_done(line):
                return
            if first != line.number:
                raise RequestError(f"custom_id is the same as in line {first}; give each line its own.", "custom_id")
            start, body = _route(request)
            layout = await start(self._state, body | {"stream": False})
        except Exception as error:
            self._record(line, custom_id, None, error)
            return
        task = asyncio.create_task(self._finish(line, custom_id, layout))
        self._under_way[task] = sum(map(media_bytes, layout.reply.prompts))

    async def _finish(self, line: Line, custom_id: str | int, layout: Layout) -> None:
        outcome: Json | Exception
        try:
            outcome = await layout.whole()
        except Exception as error:
            outcome = error
        finally:
            layout.reply.abort()
        self._record(line, custom_id, layout.reply.id, outcome)

    def _record(self, line: Line, custom_id: Any, request_id: str | None, outcome: Json | Exception) -> None:
        status, error = 200, None
        if isinstance(outcome, Exception):
            if not isinstance(outcome, WhimbrelError):
                logging.getLogger("whimbrel").error("Line %d failed.", line.number, exc_info=outcome)
            outcome = describe_error(outcome)
            status = outcome["error"]["code"]
            error = {"code": outcome["error"]["type"], "message": f"Line {line.number}: {outcome['error']['message']}"}
        response = {"status_code": status, "request_id": request_id, "body": outcome}
        result = {"id": line.id, "custom_id": custom_id, "response": response, "error": error}
        self._files.add(line, encode(result), is_failure=error is not None)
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


def _route(request: Json) -> tuple[Starter, Json]:
    if not isinstance(body := request.get("body"), dict):
        raise RequestError("body must be a JSON object.", "body")
    if str(request.get("method") or "POST").upper() != "POST":
        raise RequestError("method must be POST.", "method")
    url = str(request.get("url") or ("/v1/completions" if "prompt" in body else "/v1/chat/completions"))
    if url not in _STARTERS:
        raise RequestError(f"url must be {' or '.join(_STARTERS)}, not {url!r:.60}.", "url", 404)
    return _STARTERS[url], body
