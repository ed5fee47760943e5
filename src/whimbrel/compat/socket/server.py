"""Answer the requests of socket clients."""

import asyncio
import logging
import re
import socket
import time
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from whimbrel.compat.socket.frames import END, Frame, LengthFraming, SeparatorFraming, framing_for
from whimbrel.compat.socket.generation_config import read_generation_config
from whimbrel.core.errors import RequestError, WhimbrelError
from whimbrel.core.sampling import SamplingParams
from whimbrel.serving.completion import Completion
from whimbrel.serving.failures import as_request_error
from whimbrel.serving.json_input import parse_json
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.requests import ChatRequest
from whimbrel.serving.served_model import ServedModel

_READ_BYTES = 2**14  # a turn; the worst input, all separators, takes some 10 ms
_MAX_OPEN_REQUESTS = 1024  # of one connection; its next frames wait unread
_MAX_ID_CHARACTERS = 64
_PAUSE_SECONDS = 2.0  # without a byte, after which a frame that may be broken is
_PROBE_SECONDS = 0.1
_HTTP_STARTS = (b"GET ", b"POST", b"HEAD", b"PUT ", b"OPTI")
_NOT_HTTP = b"HTTP/1.0 400 Bad Request\r\n\r\nThis port speaks the socket protocol. For HTTP, use `whimbrel serve`.\n"
_VIDEO_OPTIONS = ("start_time", "end_time", "size")

_logger = logging.getLogger("whimbrel")


class SocketServer:
    def __init__(self, registry: ModelRegistry) -> None:
        self.registry = registry
        self.answers: set[asyncio.Task[None]] = set()  # of all connections
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.Task[Any], asyncio.StreamWriter] = {}

    async def open(self, listener: socket.socket) -> None:
        """Clients that came while the model loaded have waited in the listener's backlog."""
        self._server = await asyncio.start_server(self._serve, sock=listener, backlog=2048)

    async def close(self, patience_seconds: float) -> None:
        if self._server:
            self._server.close()
        if self.answers:  # they have been cut off, and are saying so
            await asyncio.wait(self.answers, timeout=patience_seconds)
        for writer in self._connections.values():
            writer.transport.abort()
        if self._connections:
            await asyncio.wait(self._connections, timeout=patience_seconds)

    async def submit(self, served: ServedModel, data: Any) -> Completion:
        if not isinstance(data, dict) or not isinstance(data.get("conversation"), list):
            raise RequestError('data must be an object with a list of messages under "conversation".')
        _check_image_options(data["conversation"])
        overrides = served.settings.override_generation_config or {}
        sampled = {"do_sample": True} if overrides.get("temperature") else {}
        defaults = served.checkpoint.generation_config | sampled | overrides
        video = served.prompt_settings
        video_defaults = {"fps": video.video_fps or 1, "max_frames": video.video_max_frames or 180}
        name = data.get("model")
        request = ChatRequest(
            sampling=SamplingParams(),  # until the prompt is known, which `max_length` counts too
            is_streamed=True,
            messages=data["conversation"],
            chat_template_kwargs={"add_system_prompt": True},
            mm_processor_kwargs=video_defaults if "video" in served.prompts.modalities else None,
            is_raw=True,
            adapters=served.adapters.choose(name) if self.registry.has_several and isinstance(name, str) else None,
        )
        with served.preparing():
            prepared = await served.prepare(request)
        num_prompt_tokens = len(prepared.prompts[0].prompt.token_ids)
        sampling = read_generation_config(data.get("generation_config"), defaults, num_prompt_tokens)
        return served.submit(replace(prepared, sampling=sampling))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        self._connections[task] = writer
        try:
            with suppress(OSError, asyncio.IncompleteReadError):
                start = await reader.readexactly(4)
                if start in _HTTP_STARTS:  # or a web page could slip frames into the body of a POST
                    writer.write(_NOT_HTTP)
                else:
                    framing = framing_for(start, self.registry.settings.max_body_size)
                    await _Connection(self, framing, writer).run(start, reader)
        finally:
            del self._connections[task]
            writer.close()


class _Connection:
    """Each answer waits for this client's own buffer to drain, so a slow reader holds up nobody else.

    A client may be idle for ever, but is dropped if it stalls inside a frame, or stops reading.
    """

    def __init__(
        self, server: SocketServer, framing: LengthFraming | SeparatorFraming, writer: asyncio.StreamWriter
    ) -> None:
        self._server = server
        self._settings = server.registry.settings
        self._framing = framing
        self._writer = writer
        self._answers: dict[int | str, asyncio.Task[None]] = {}

    async def run(self, data: bytes, reader: asyncio.StreamReader) -> None:
        try:
            while data:
                await self._feed(data)
                await asyncio.sleep(0)  # a read that finds bytes waiting gives nobody else a turn
                data = await self._read(reader)
            await self._feed(b"")
            # A client that has only stopped sending differs from one that has left in that a write to it succeeds.
            while self._answers:
                await self._send(self._framing.encode_text(next(iter(self._answers)), ""))
                await asyncio.sleep(_PROBE_SECONDS)
        finally:
            for answer in self._answers.values():
                answer.cancel()

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        if self._framing.is_in_doubt:
            with suppress(TimeoutError):
                return await asyncio.wait_for(reader.read(_READ_BYTES), _PAUSE_SECONDS)
            await self._feed(b"")
        while True:
            patience = asyncio.timeout(seconds := self._settings.client_timeout)
            try:
                async with patience:
                    return await reader.read(_READ_BYTES)
            except TimeoutError:
                if not patience.expired():  # it is the network's
                    raise
            if self._framing.is_inside_frame:
                error = RequestError(f"The rest of the frame did not come in {seconds:g} s (--client-timeout).")
                self._writer.write(self._error_frames(None, error))
                raise ConnectionAbortedError

    async def _feed(self, data: bytes) -> None:
        for frame in self._framing.feed(data):
            try:
                request_id, content = await self._parse(frame)
            except RequestError as error:
                salvaged = _salvage_id(frame.content)
                self._server.registry.access_log.record("socket", error.status, time.monotonic(), cause=str(error))
                # The id of an open request would end that one's answer.
                await self._send(self._error_frames(None if salvaged in self._answers else salvaged, error))
            else:
                answer = self._answers[request_id] = asyncio.create_task(self._answer(request_id, content))
                self._server.answers.add(answer)
                answer.add_done_callback(self._server.answers.discard)
            if len(self._answers) >= _MAX_OPEN_REQUESTS:
                await asyncio.wait(self._answers.values(), return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(0)  # a flood of frames takes turns with everyone else

    async def _parse(self, frame: Frame) -> tuple[int | str, Any]:
        if frame.is_too_large:
            limit = self._settings.max_body_size
            raise RequestError(f"The frame is larger than {limit} bytes (--max-body-size).", status=413)
        message = await parse_json(frame.content, self._settings, "frame")
        request_id = message.get("id") if isinstance(message, dict) else None
        if not isinstance(request_id, int | str) or len(str(request_id)) > _MAX_ID_CHARACTERS:
            raise RequestError('A frame must be an object with a number under "id", and "data".')
        if request_id in self._answers:
            raise RequestError(f"The id {request_id} is that of an open request; choose another.")
        return request_id, message.get("data")

    async def _answer(self, request_id: int | str, data: Any) -> None:
        received_at, status, completion = time.monotonic(), 499, None
        lease = cause = None
        try:
            registry = self._server.registry
            given = data.get("model") if isinstance(data, dict) and registry.has_several else None
            name = given if isinstance(given, str) else None
            registry.check_task(name, "generate")
            lease = await registry.acquire(name)
            completion = await self._server.submit(lease.served, data)
            async with aclosing(completion.updates()) as updates:
                async for update in updates:
                    if text := update.text():
                        await self._send(self._framing.encode_text(request_id, text))
            self._writer.write(self._framing.encode({"id": request_id, "data": END}))
            status = 200
        except ConnectionError:
            pass
        except Exception as error:
            if not isinstance(error, WhimbrelError):
                _logger.exception("A socket request failed.")
            refusal = as_request_error(error)
            status, cause = refusal.status, str(refusal)
            self._writer.write(self._error_frames(request_id, error))
        finally:
            del self._answers[request_id]
            if completion:
                completion.abort()
            if lease:
                lease.release()
            self._server.registry.access_log.record(
                "socket", status, received_at, completion, is_streamed=True, cause=cause
            )

    def _error_frames(self, request_id: object, error: Exception) -> bytes:
        """Old clients show the text, and new ones see the key."""
        message = str(as_request_error(error))[:500]
        return b"".join(self._framing.encode({"id": request_id, "data": x, "error": message}) for x in (message, END))

    async def _send(self, frames: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(frames)
        if self._writer.transport.get_write_buffer_size():  # rarely, so a token costs no timer
            try:
                async with asyncio.timeout(self._settings.client_timeout):
                    await self._writer.drain()
            except TimeoutError:
                self._writer.transport.abort()
                raise ConnectionAbortedError from None


def _salvage_id(content: bytes) -> int | None:
    """So that the error reaches whoever waits for a frame that cannot be read."""
    match = re.search(rb'"id"\s*:\s*(\d{1,20})\s*[,}]', content[:256])
    return int(match[1]) if match else None


def _check_image_options(conversation: list[Any]) -> None:
    contents = [message.get("content") for message in conversation if isinstance(message, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    for source in (part.get("image") for part in parts):
        for name in _VIDEO_OPTIONS:
            if isinstance(source, dict) and source.get(name) is not None:
                raise RequestError(f"{name} is for a video, not an image; resize the file instead.", name)
