"""Drive an engine in this process, the way a worker does."""

from dataclasses import dataclass, field
from functools import cache

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine

opened = cache(open_checkpoint)


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None
    num_cached_tokens: int = field(default=0, compare=False)


def make_engine(folder, **settings):
    return Engine(opened(str(folder)), EngineSettings(**{"device": "cpu", "kv_cache_memory": "256MiB", **settings}))


def make_request(prompt, request_id="r", **sampling):
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
    defaults = dict(temperature=0, max_tokens=8, ignore_eos=True, logprobs=5, seed=0)
    return Request(request_id, prompt, SamplingParams(**defaults | sampling))


def drain(engine, tensors=None):
    """Step until nothing is left, and give the answers by request id."""
    answers = {}
    while engine.has_work:
        for new in engine.step():
            answer = answers.setdefault(
                new.request_id, Answer([], [], new.prompt_logprobs, None, new.num_cached_tokens)
            )
            answer.token_ids += new.token_ids
            answer.logprobs += new.logprobs or []
            answer.finish_reason = new.finish_reason
        for digest in engine.take_wanted_media():
            engine.supply_media(digest, tensors[digest])
    return answers


def run(engine, *requests, tensors=None):
    for request in requests:
        engine.add(request)
    answers = drain(engine, tensors)
    assert engine.take_failures() == []
    return [answers[request.request_id] for request in requests]


def answer(engine, prompt, tensors=None, **sampling):
    return run(engine, make_request(prompt, **sampling), tensors=tensors)[0]
