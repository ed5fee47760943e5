"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from whimbrel.compat.request_fields import note_ignored, unknown_fields
from whimbrel.core.errors import RequestError
from whimbrel.server import sse
from whimbrel.server.disconnect import while_connected
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import Endpoint, registry_of
from whimbrel.server.errors import Error, note_refusal
from whimbrel.server.forms import read_form
from whimbrel.server.leases import acquire_model
from whimbrel.server.request_body import Body
from whimbrel.server.sse import COMMENT, EventStream, frame
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.speech.languages import LANGUAGE_NAMES
from whimbrel.serving.speech.transcript import Segment, SpeechRequest, Transcript
from whimbrel.serving.speech.transcription import Transcription, transcribing

_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
# Fields of OpenAI's whose results a caller would miss.
_NOT_DONE = {
    "include": "the logprobs of tokens are not given; verbose_json has each segment's mean",
    "known_speaker_names": "speakers are not told apart",
    "known_speaker_references": "speakers are not told apart",
}


class SpeechForm(Body):
    file: Annotated[Any, msgspec.Meta(extra_json_schema={"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    seed: int | None = None
    response_format: Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(_FORMATS)})] = "json"
    timestamp_granularities: tuple[str, ...] = ()
    stream: bool = False


class DurationUsage(Struct, tag="duration"):
    seconds: int


class SpeechReply(Struct):
    text: str
    usage: DurationUsage


class VerboseSpeechReply(SpeechReply):
    task: Literal["transcribe", "translate"]
    language: str  # of the text
    duration: float
    segments: list[Segment]


class TranscriptDelta(Struct, tag="transcript.text.delta"):
    delta: str


class TranscriptDone(Struct, tag="transcript.text.done"):
    text: str


async def transcribe(request: Request, translates: bool) -> Response:
    registry, received_at = registry_of(request), time.monotonic()
    _check_server(registry)
    async with AsyncExitStack() as outer:
        held = await outer.enter_async_context(AsyncExitStack())
        upload = await held.enter_async_context(AsyncExitStack())
        form = await upload.enter_async_context(read_form(request, registry.settings.max_upload_size))
        body, ignored_fields = _read_fields(form)
        registry.check_task(body.model, "transcribe")

        async def start() -> Transcription:
            served = await acquire_model(request, body.model, "transcribe")
            asked = _speech_request(body, translates, served)
            transcription = await held.enter_async_context(transcribing(served, _content_of(body.file), asked))
            await upload.aclose()
            observe = registry.access_log.metrics[served.names[0]].observe_transcription
            held.callback(lambda: observe(received_at, transcription.duration, transcription.is_done))
            return transcription

        starting = asyncio.create_task(start())
        outer.push_async_callback(_stop, starting)
        # A refusal that comes soon has its own status. After that a stream opens, so that its client waits.
        patience = sse.HEARTBEAT_SECONDS if body.stream else None
        await while_connected(request.receive, asyncio.wait([starting], timeout=patience))
        if starting.done():
            starting.result()
        headers = {"x-whimbrel-ignored": ", ".join(ignored_fields)} if ignored_fields else {}
        if body.stream:
            return _SegmentStream(request, starting, headers, outer.pop_all())
        transcript = await while_connected(request.receive, starting.result().whole())
    return _reply(transcript, body.response_format, translates, headers)


async def _stop(task: asyncio.Task[Transcription]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


def _speech_request(body: SpeechForm, translates: bool, served: ServedModel) -> SpeechRequest:
    return SpeechRequest(
        language=body.language,
        translates=translates,
        prompt=body.prompt,
        temperature=body.temperature,
        seed=body.seed,
        wants_no_speech_prob=body.response_format == "verbose_json",
        adapters=served.adapters.choose(body.model),
    )


def _check_server(registry: ModelRegistry) -> None:
    """Before a large body is read."""
    registry.check_queue()
    if not registry.has_several:
        registry.check_task(None, "transcribe")


def _read_fields(form: FormData) -> tuple[SpeechForm, list[str]]:
    """And the names of those that mean nothing here. An empty field counts as absent, as an HTML form sends it."""
    given: dict[str, list[Any]] = {}
    for key, value in form.multi_items():
        if value != "":
            given.setdefault(key.partition("[")[0], []).append(value)
    for name in given.keys() & _NOT_DONE:
        raise RequestError(f"{name} is not supported: {_NOT_DONE[name]}.", name)
    if not isinstance(given.get("file", [None])[-1], UploadFile):
        raise RequestError("file must be an uploaded file, as in `curl -F file=@talk.mp3`.", "file")
    values = {name: each if name == "timestamp_granularities" else each[-1] for name, each in given.items()}
    body = SpeechForm.read(values)
    if body.response_format not in _FORMATS:
        message = f"response_format must be one of {', '.join(_FORMATS)}, not {body.response_format!r:.60}."
        raise RequestError(message, "response_format")
    for kind in body.timestamp_granularities:
        if kind != "segment":
            message = f"timestamp_granularities has {kind!r:.60}, but only segment timestamps are supported."
            raise RequestError(message, "timestamp_granularities")
    if body.stream and body.response_format not in ("json", "text"):
        raise RequestError(f"A stream has only text, so it cannot be {body.response_format}.", "stream")
    own = SpeechForm.__struct_fields__
    return body, note_ignored(unknown_fields(given, own, ()), own)


def _content_of(upload: UploadFile) -> Any:
    from whimbrel.prompts.media.recording import OpenFile

    return OpenFile(upload.file)


def _reply(transcript: Transcript, response_format: str, translates: bool, headers: dict[str, str]) -> Response:
    usage = DurationUsage(math.ceil(transcript.duration))
    if response_format == "json":
        return JsonResponse(SpeechReply(transcript.text, usage), headers=headers)
    if response_format == "verbose_json":
        reply = VerboseSpeechReply(
            text=transcript.text,
            usage=usage,
            task="translate" if translates else "transcribe",
            language=LANGUAGE_NAMES.get("en" if translates else transcript.language or "", "unknown"),
            duration=transcript.duration,
            segments=transcript.segments,
        )
        return JsonResponse(reply, headers=headers)
    if response_format == "vtt":
        return Response(transcript.vtt(), headers=headers, media_type="text/vtt")
    text = transcript.srt() if response_format == "srt" else f"{transcript.text}\n"
    return Response(text, headers=headers, media_type="text/plain")


class _SegmentStream(EventStream):
    """It takes over what the request holds, and lets go of it however the stream ends."""

    def __init__(
        self, request: Request, starting: Awaitable[Transcription], headers: dict[str, str], held: AsyncExitStack
    ) -> None:
        def on_error(error: Exception) -> bytes:
            note_refusal(request.scope, error)
            return frame(msgspec.json.encode(Error.of(error)))

        frames = _frames(starting)
        super().__init__(frames, headers, heartbeat=lambda: COMMENT, on_error=on_error, on_close=lambda: None)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


async def _frames(starting: Awaitable[Transcription]) -> AsyncGenerator[bytes, None]:
    transcription = await starting
    async with aclosing(transcription.segments()) as segments:
        async for segment in segments:
            text = segment.text if segment.id else segment.text.lstrip()
            yield frame(msgspec.json.encode(TranscriptDelta(text)))
    yield frame(msgspec.json.encode(TranscriptDone(transcription.transcript().text))) + frame(b"[DONE]")


def _endpoint(name: str, summary: str, translates: bool) -> Endpoint:
    return Endpoint(
        "POST",
        f"/v1/audio/{name}",
        partial(transcribe, translates=translates),
        name,
        summary,
        takes=SpeechForm,
        gives=SpeechReply,
        streams=TranscriptDelta | TranscriptDone,
        body_type="multipart/form-data",
        may_give=VerboseSpeechReply,
        text_types=("text/plain", "text/vtt"),
    )


ENDPOINTS = [
    _endpoint("transcriptions", "The words of a recording", translates=False),
    _endpoint("translations", "The words of a recording, in English", translates=True),
]
