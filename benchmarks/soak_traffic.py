"""What the soak sends, and how a client reads what comes back."""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from http.client import HTTPConnection, HTTPResponse
from pydoc_data.topics import topics
from random import Random
from typing import Any

import av
from PIL import Image

ENGLISH = " ".join(word for _, topic in sorted(topics.items()) for word in topic.split())
ADAPTERS = ("first", "second")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SHARES = {"text": 40, "media": 20, "schema": 12, "adapter": 12, "malformed": 8, "abandoned": 8}
PATIENCE_SECONDS = 600
# A seeded request comes back about this often, in other company and to other caches. The rest are each new.
REPEATS, SEEDED_SHARE = 8, 0.8


@dataclass(frozen=True)
class Job:
    kind: str
    route: str
    body: dict[str, Any] | bytes
    original: int | None = None  # which of the seeded jobs this is
    leaves_after_seconds: float | None = None  # of silence; or after the first chunk, if that comes sooner


@dataclass
class Choice:
    """The same whether it was streamed or whole."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[str, list[Any]] = field(default_factory=dict)
    finish_reason: str | None = None

    def add(self, part: dict[str, Any]) -> None:
        self.text += part.get("text") or (part.get("message") or part.get("delta") or {}).get("content") or ""
        self.token_ids += part.get("token_ids") or []
        for name, values in (part["logprobs"] or {}).items():
            self.logprobs.setdefault(name, []).extend(values)
        self.finish_reason = part["finish_reason"]


@dataclass
class Outcome:
    choices: dict[int, Choice] = field(default_factory=dict)
    error: dict[str, Any] | None = None


class Traffic:
    def __init__(self, num_requests: int, modalities: list[str], context_tokens: int, seed: int) -> None:
        self._num_requests, self._modalities, self._context_tokens = num_requests, modalities, context_tokens
        self._rng = Random(seed)
        self._shares = {kind: share for kind, share in SHARES.items() if kind != "media" or "image" in modalities}
        self.seeded: dict[str, list[Job]] = {}
        for kind in [kind for kind in self._shares if kind not in ("malformed", "abandoned")]:
            count = max(round(num_requests * SHARES[kind] / 100 * SEEDED_SHARE / REPEATS), 1)
            first = sum(map(len, self.seeded.values()))
            self.seeded[kind] = [self._seeded(kind, first + index) for index in range(count)]

    def __iter__(self) -> Iterator[Job]:
        rng = self._rng
        for kind in rng.choices(list(self._shares), list(self._shares.values()), k=self._num_requests):
            if kind == "malformed":
                yield self._malformed()
            elif kind == "abandoned":
                job = self._sound(rng.choice(list(self.seeded)))
                job = with_fields(job, max_tokens=2000, stream=rng.random() < 0.5)
                yield replace(job, kind=kind, leaves_after_seconds=rng.choice([0.001, 0.05, 1, 5]))
            else:
                job = rng.choice(self.seeded[kind]) if rng.random() < SEEDED_SHARE else self._sound(kind)
                yield with_fields(job, stream=rng.random() < 0.5)

    def _seeded(self, kind: str, index: int) -> Job:
        job, count = self._sound(kind), self._rng.choice([0, 0, 2])
        logprobs = {"logprobs": True, "top_logprobs": count} if job.route == CHAT else {"logprobs": count}
        return replace(with_fields(job, seed=index, return_token_ids=True, **logprobs), original=index)

    def _sound(self, kind: str) -> Job:
        rng = self._rng
        body: dict[str, Any] = {"max_tokens": rng.choice([1, 8, 20, 40, 90]), "temperature": rng.choice([0, 0.7, 1])}
        options = [{"n": rng.randint(2, 3)}, {"top_p": 0.9, "top_k": 40}, {"cache_salt": rng.choice("ab")}]
        options += [{"frequency_penalty": 0.4, "repetition_penalty": 1.1}, {"logit_bias": {"70": 3}, "min_tokens": 1}]
        options += [] if kind == "schema" else [{"stop": rng.sample("aeinost ", 3)}, {"ignore_eos": True}]
        for option in options:
            body |= option if rng.random() < 0.15 else {}
        if kind == "schema":
            body["response_format"] = _schema(rng.randrange(48))  # more than a worker keeps compiled
        if kind == "adapter" or rng.random() < 0.05:
            mixed = [{"id": 0, "scale": 0.5}, {"id": 1, "scale": rng.choice([-1, 1])}]
            body |= rng.choice([*({"model": name} for name in ADAPTERS), {"lora": mixed}])
        system = ENGLISH[1000 * rng.randrange(6) :][: rng.choice([0, 70, 200])]
        question = ENGLISH[rng.randrange(len(ENGLISH) // 2) :][: 2500 if rng.random() < 0.005 else rng.randint(5, 120)]
        if kind != "media" and rng.random() < 0.3:
            scored = {"echo": True} if rng.random() < 0.1 else {}
            return Job(kind, COMPLETIONS, body | scored | {"prompt": system + question})
        media = [self._medium() for _ in range(rng.choice([1, 1, 2]) if kind == "media" else 0)]
        content = [*media, {"type": "text", "text": question}]
        messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        return Job(kind, CHAT, body | {"messages": messages})

    def _medium(self) -> dict[str, Any]:
        rng = self._rng
        if "video" in self._modalities and rng.random() < 0.15:
            return _part("video", _clip(rng.randrange(16)))
        file = io.BytesIO()
        _noise(rng.choice([rng.randrange(8), rng.getrandbits(32)])).save(file, rng.choice(["JPEG", "WEBP"]))
        return _part("image", file.getvalue())

    def _malformed(self) -> Job:
        def saying(*parts: Any) -> dict[str, Any]:
            return {"messages": [{"role": "user", "content": list(parts)}]}

        hello = saying({"type": "text", "text": "Hello"})
        faults: list[tuple[str, Any]] = [
            (CHAT, json.dumps(hello).encode()[: self._rng.randrange(40)]),
            (CHAT, b"\xff" + self._rng.randbytes(50)),
            (CHAT, b"[" * 5000),
            (CHAT, {"messages": []}),
            (CHAT, hello | {"top_p": 7}),
            (CHAT, hello | {"model": "no such adapter"}),
            (CHAT, hello | {"structured_outputs": {"regex": "("}, "stream": True}),
            (CHAT, saying(_part("image", self._rng.randbytes(200)))),
            (CHAT, saying(_part("video", _clip(0)[:300]))),
            (COMPLETIONS, {"prompt": [10**8]}),
            (COMPLETIONS, {"prompt": [5] * (self._context_tokens + 1), "stream": True}),
        ]
        return Job("malformed", *self._rng.choice(faults))


def with_fields(job: Job, **fields: Any) -> Job:
    assert isinstance(job.body, dict)
    return replace(job, body=job.body | fields)


def send(port: int, job: Job) -> Outcome:
    """Raises if what comes back is neither a finished answer nor an error in OpenAI's form."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("POST", job.route, job.body if isinstance(job.body, bytes) else json.dumps(job.body))
        if job.leaves_after_seconds is not None:
            connection.sock.settimeout(job.leaves_after_seconds)
            with suppress(TimeoutError), connection.getresponse() as response:
                response.readline()
            return Outcome()
        with connection.getresponse() as response:
            return _read(response, job)


def _read(response: HTTPResponse, job: Job) -> Outcome:
    messages, outcome = [response.read()], Outcome()
    if response.headers.get_content_type() == "text/event-stream":
        *messages, last = [line.removeprefix(b"data: ") for line in messages[0].splitlines() if line]
        assert last == b"[DONE]", "the stream broke off"
    for message in map(json.loads, messages):
        if "error" in message:
            assert message["error"]["message"] and response.status in (200, message["error"]["code"]), message
            return Outcome(error=message["error"])
        for part in message["choices"]:
            outcome.choices.setdefault(part["index"], Choice()).add(part)
    num_finished = sum(choice.finish_reason in ("stop", "length") for choice in outcome.choices.values())
    assert isinstance(job.body, dict) and num_finished == job.body.get("n", 1), "an answer has no end"
    return outcome


def _schema(number: int) -> dict[str, Any]:
    properties = {f"bird {number}": {"type": "string", "maxLength": 8}, "seen": {"enum": ["by the sea", "inland"]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "sighting", "schema": schema}}


def _part(modality: str, content: bytes) -> dict[str, Any]:
    url = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def _noise(seed: int, size: tuple[int, int] | None = None) -> Image.Image:
    rng = Random(seed)
    return Image.frombytes("RGB", (8, 8), rng.randbytes(192)).resize(
        size or (rng.randint(30, 170), rng.randint(30, 170))
    )


@cache
def _clip(seed: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=2, width=112, height=80)
        for index in range(2 + seed % 6):
            container.mux(stream.encode(av.VideoFrame.from_image(_noise(100 * seed + index, (112, 80)))))
        container.mux(stream.encode())
    return file.getvalue()
