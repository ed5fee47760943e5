"""What the soak of several models sends to each route, and what it keeps of a reply."""

import base64
import json
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import httpx
from soak_traffic import ENGLISH

GENERATORS = ("chat", "other", "adapter")
_TOKENS = 24
# By route: what marks the last event of a stream, and the text in any event.
_STREAMS: dict[str, tuple[str, Callable[[dict[str, Any]], str | None]]] = {
    "/v1/chat/completions": ("[DONE]", lambda event: event["choices"][0]["delta"].get("content")),
    "/v1/messages": ("message_stop", lambda event: event.get("delta", {}).get("text")),
    "/v1/responses": ('"usage":{', lambda event: event.get("delta")),
    "/api/chat": ('"done":true', lambda event: event["message"]["content"]),
    "/api/generate": ('"done":true', lambda event: event["response"]),
    "/v1/audio/transcriptions": ("[DONE]", lambda event: event.get("delta")),
}
# By route: the part of a whole reply that must never vary.
_WHOLES: dict[str, Callable[[Any], Any]] = {
    "/v1/chat/completions": lambda reply: reply["choices"],
    "/v1/messages": lambda reply: reply["content"],
    "/v1/responses": lambda reply: [item["content"] for item in reply["output"]],
    "/api/chat": lambda reply: reply["message"],
    "/api/generate": lambda reply: reply["response"],
    "/api/embed": lambda reply: reply["embeddings"],
    "/api/tags": lambda reply: [model["name"] for model in reply["models"]],
    "/api/ps": lambda reply: list(reply),
    "/api/show": lambda reply: reply["capabilities"],
    "/v1/embeddings": lambda reply: reply["data"],
    "/v1/rerank": lambda reply: reply["results"],
    "/v1/models": lambda reply: [model["id"] for model in reply["data"]],
}


@dataclass(frozen=True, eq=False)
class Call:
    route: str
    body: dict[str, Any] | None = None  # None for a GET
    file: bytes | None = None  # with one, the body is a form
    status: int = 200

    @property
    def model(self) -> str | None:
        return (self.body or {}).get("model")


def sound_calls(rng: Random) -> list[Call]:
    calls = [Call("/v1/models"), Call("/api/tags"), Call("/api/ps"), Call("/api/show", {"model": "other"})]
    for model in GENERATORS:
        for call in _generating_calls(model, _text(rng), rng.randrange(1000)):
            assert call.body
            calls += [replace(call, body=call.body | {"stream": is_streamed}) for is_streamed in (False, True)]
        question = {"model": model, "messages": [{"role": "user", "content": _text(rng)}]}
        calls += [Call("/v1/messages/count_tokens", question), Call("/tokenize", question)]
    for count in (1, 3, 9):
        texts = [_text(rng) for _ in range(count)]
        calls += [Call(route, {"model": "embed", "input": texts}) for route in ("/v1/embeddings", "/api/embed")]
        calls.append(Call("/v1/rerank", {"model": "rerank", "query": _text(rng), "documents": texts}))
    speech = _speech("Thank you very much for listening to the story.")
    for fields in ({"response_format": "verbose_json"}, {"stream": "true"}):
        calls.append(Call("/v1/audio/transcriptions", {"model": "speech"} | fields, speech))
    calls.append(Call("/v1/audio/translations", {"model": "speech", "language": "en"}, speech))
    return calls


def refused_calls(rng: Random) -> list[Call]:
    hello = [{"role": "user", "content": "Hello"}]
    return [
        Call("/v1/messages", {"model": "nobody", "messages": hello, "max_tokens": 1}, status=404),
        Call("/v1/chat/completions", {"model": "broken", "messages": hello}, status=503),
        Call("/v1/chat/completions", {"model": "embed", "messages": hello}, status=400),
        Call("/v1/responses", {"model": "chat", "input": "Hi", "previous_response_id": "resp_0"}, status=404),
        Call("/api/chat", {"model": "other", "messages": 7, "stream": False}, status=400),
        Call("/v1/embeddings", {"model": "embed", "input": ENGLISH[:9000]}, status=400),
        Call("/v1/rerank", {"model": "rerank", "query": "Hi"}, status=400),
        Call("/v1/audio/transcriptions", {"model": "speech"}, rng.randbytes(2**21), status=400),
        Call("/v1/audio/transcriptions", {"model": "chat"}, b"", status=400),
    ]


def send(client: httpx.Client, call: Call, timeout_seconds: float) -> tuple[int, Any]:
    """The status, and the lasting part of the reply or else its text. Raises if a stream breaks off."""
    content: dict[str, Any] = {"json": call.body}
    if call.file is not None:
        content = {"data": call.body, "files": {"file": call.file}}
    response = client.request("GET" if call.body is None else "POST", call.route, timeout=timeout_seconds, **content)
    if response.status_code != 200:
        return response.status_code, response.text
    if response.headers["content-type"].startswith("application/json"):
        return 200, _WHOLES.get(call.route, lambda reply: reply)(response.json())
    last_mark, text_of = _STREAMS[call.route]
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith(("data: ", "{"))]
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    if errors := [line for line in lines if re.search(r'"(error":[{"]|type":"error")', line)]:
        return 503, errors[0]  # the status had gone out before
    if last_mark not in lines[-1]:
        raise AssertionError(f"the stream ends in {lines[-2:]}")
    return 200, "".join(text_of(event) or "" for event in events)


def _generating_calls(model: str, text: str, seed: int) -> list[Call]:
    messages = [{"role": "user", "content": text}]
    file = {"filename": "notes.txt", "file_data": f"data:text/plain;base64,{base64.b64encode(text.encode()).decode()}"}
    with_file = [{"role": "user", "content": [{"type": "file", "file": file}]}]
    options = {"options": {"num_predict": _TOKENS, "seed": seed}}
    bodies = {
        "/v1/chat/completions": {"messages": with_file, "max_tokens": _TOKENS, "seed": seed, "logprobs": True},
        "/v1/messages": {"messages": messages, "max_tokens": _TOKENS, "temperature": 0},
        "/v1/responses": {"input": text, "max_output_tokens": _TOKENS, "temperature": 0},
        "/api/chat": {"messages": messages} | options,
        "/api/generate": {"prompt": text} | options,
    }
    return [Call(route, {"model": model, **body}) for route, body in bodies.items()]


def _text(rng: Random) -> str:
    return ENGLISH[rng.randrange(len(ENGLISH) // 2) :][: rng.randint(20, 300)]


def _speech(text: str) -> bytes:
    command = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text]
    return subprocess.run(command, capture_output=True, check=True).stdout
