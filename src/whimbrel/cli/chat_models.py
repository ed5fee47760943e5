"""What `whimbrel chat` talks to: a model of its own, or a server."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from whimbrel.cli.local import local_model
from whimbrel.core.errors import RequestError, StartupError, WhimbrelError
from whimbrel.serving.events import BlockDelta, Event, Finish
from whimbrel.serving.requests import ChatRequest
from whimbrel.serving.settings import is_loopback

Json = dict[str, Any]
Show = Callable[[Event], None]
Ask = Callable[[list[Json], Show], None]
"""Takes the messages, and calls back with each delta of the answer and with its finish."""

SAMPLING_FLAGS = {"temperature": float, "top_p": float, "max_tokens": int, "seed": int}


@contextmanager
def from_local_model(args: argparse.Namespace) -> Iterator[Ask]:
    with local_model(args) as (registry, runtime):
        served = registry.find()

        async def stream(messages: list[Json], show: Show) -> None:
            sampling = served.sampling(**{name: getattr(args, name) for name in SAMPLING_FLAGS})
            request = ChatRequest(sampling=sampling, is_streamed=True, messages=messages, enable_thinking=args.thinking)
            completion = await served.generate(request)
            try:
                async with aclosing(completion.updates()) as updates:
                    async for update in updates:
                        for event in update.events:
                            show(event)
            finally:
                completion.abort()

        yield lambda messages, show: runtime.run(stream(messages, show))


@contextmanager
def from_server(args: argparse.Namespace) -> Iterator[Ask]:
    import httpx

    root = (args.url if "://" in args.url else f"http://{args.url}").rstrip("/").removesuffix("/v1")
    keys = (args.api_key or os.environ.get("WHIMBREL_API_KEY", "")).split()  # the server's variable may list several

    def ask(messages: list[Json], show: Show) -> None:
        body = {name: getattr(args, name) for name in SAMPLING_FLAGS}
        body |= {"model": args.model, "enable_thinking": args.thinking, "stream": True, "messages": messages}
        content = json.dumps({name: value for name, value in body.items() if value is not None})
        try:
            with client.stream("POST", f"{root}/v1/chat/completions", content=content) as response:
                if response.is_error:
                    advice = " Give it with --api-key." if response.status_code == 401 else ""
                    raise RequestError(json.loads(response.read())["error"]["message"] + advice)
                for line in response.iter_lines():
                    if line == "data: [DONE]":
                        return
                    if line.startswith("data: "):
                        if "error" in (chunk := json.loads(line.removeprefix("data: "))):
                            raise RequestError(chunk["error"]["message"])
                        _show_chunk(chunk, show)
        except WhimbrelError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RequestError(f"{root} does not answer ({error}); start the server, or check --url.") from None
        except (ValueError, LookupError, TypeError):
            pass
        raise RequestError(f"{root} did not give a whole answer in OpenAI's form; check --url.")

    headers = {b"content-type": b"application/json"}
    if keys:
        headers[b"authorization"] = f"Bearer {keys[0]}".encode()
    try:
        is_near = is_loopback(urlsplit(root).hostname or "")  # then a proxy could not reach it
    except ValueError:
        raise StartupError(f"--url must be an address such as http://127.0.0.1:8000, not {args.url!r}.") from None
    with httpx.Client(headers=headers, timeout=httpx.Timeout(None, connect=10), trust_env=not is_near) as client:
        yield ask


def _show_chunk(chunk: Json, show: Show) -> None:
    for choice in chunk["choices"]:
        if thought := choice["delta"].get("reasoning_content"):
            show(BlockDelta(0, "reasoning", thought))
        if text := choice["delta"].get("content"):
            show(BlockDelta(1, "text", text))
        if reason := choice.get("finish_reason"):
            show(Finish(reason))
