"""Two real workers behind `whimbrel serve`, and `whimbrel router` beside them."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from functools import partial

import httpx
import psutil
import pytest

from tests.cluster.factories import free_ports, is_gone, listening_ports
from tests.server.servers import WHIMBREL, serving, wait_for
from whimbrel.cluster.dynamo.hashes import hash_seed, local_hash


@pytest.fixture(scope="module")
def base_port():
    return free_ports(5)


@pytest.fixture(scope="module")
def event_flags(base_port):
    return ["--num-workers", "2", "--base-kv-events-port", str(base_port), "--base-metrics-port", str(base_port + 2)]


@pytest.fixture(scope="module")
def shared_server(tiny_checkpoint, base_port, event_flags):
    with serving(tiny_checkpoint("qwen3"), *event_flags, "--router-port", base_port + 4) as running:
        yield running


@pytest.fixture
def server(shared_server):
    wait_for(lambda: [each["state"] for each in workers(shared_server)] == ["ready", "ready"])
    return shared_server


def workers(server):
    return server.http.get("/health").json()["workers"]


def complete(server, prompt, **fields):
    """The worker that answered, and the tokens that it had cached."""
    reply = server.post(prompt=prompt, max_tokens=1, **fields)
    return int(reply.headers["x-whimbrel-worker"]), reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def find_best_worker(port, token_ids, salt=None):
    hashes = [
        local_hash(token_ids[at : at + 32], seed=hash_seed(None, salt)) for at in range(0, len(token_ids) - 31, 32)
    ]
    body = {"local_hashes": hashes, "num_tokens": len(token_ids)}
    reply = httpx.post(f"http://127.0.0.1:{port}/find_best_worker", json=body, timeout=120, trust_env=False).json()
    return reply["worker_id"], reply["matched_blocks"]


@contextmanager
def lone_router(flags):
    with subprocess.Popen([*WHIMBREL, "router", "--port", "0", *flags], stdout=subprocess.PIPE, text=True) as router:
        try:
            yield int(re.search(r":(\d+)$", router.stdout.readline())[1])
        finally:
            router.terminate()
    assert router.returncode == 0


def test_a_salt_gives_miss_hit_miss_in_the_workers_and_in_both_routers(server, base_port, event_flags):
    prompt = list(range(100, 170))
    (first, cold), (second, warm), (_, other) = (complete(server, prompt, cache_salt=salt) for salt in "aab")
    assert (cold, warm, other, second) == (0, 64, 0, first)
    with lone_router(event_flags) as port:
        wait_for(lambda: find_best_worker(port, prompt, "a") == (first, 2))
        for each in (port, base_port + 4):
            assert find_best_worker(each, prompt, "a") == (first, 2)
            assert [find_best_worker(each, prompt, salt)[1] for salt in ("c", None)] == [0, 0]


def test_only_the_ports_that_were_asked_for_are_open(server, base_port):
    pids = [server.process.pid, *(each["pid"] for each in workers(server))]
    assert listening_ports(*pids) == {server.port, *range(base_port, base_port + 5)}


def stream_choices(server, on_third_chunk):
    body = {"prompt": "Once upon a time", "max_tokens": 500, "ignore_eos": True, "seed": 7, "temperature": 1.0}
    body |= {"frequency_penalty": 0.5, "logprobs": 2, "stream": True}
    text, logprobs = "", []
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for number, line in enumerate(line for line in response.iter_lines() if line.startswith("data: {")):
            (choice,) = json.loads(line.removeprefix("data: "))["choices"]
            text += choice["text"]
            logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
            if number == 2:
                on_third_chunk(int(response.headers["x-whimbrel-worker"]))
    assert (choice["finish_reason"], len(logprobs)) == ("length", 500)
    return text, logprobs


def kill_worker(server, worker_id):
    os.kill(pid := workers(server)[worker_id]["pid"], signal.SIGKILL)
    wait_for(lambda: workers(server)[worker_id]["pid"] != pid)


def test_a_sampled_stream_is_the_same_to_the_bit_when_its_worker_is_killed(server):
    undisturbed = stream_choices(server, lambda worker_id: None)
    # Again if the worker got to the end before its client had read three chunks.
    while re.search(r"failovers_total\S* 0", server.http.get("/metrics").text):
        wait_for(lambda: [each["state"] for each in workers(server)] == ["ready", "ready"])
        assert stream_choices(server, partial(kill_worker, server)) == undisturbed
    assert re.search(r"failovers_total\S* 1", server.http.get("/metrics").text)


def test_health_fails_while_every_worker_is_frozen_and_no_child_outlives_the_server(tiny_checkpoint):
    with serving(tiny_checkpoint("qwen3"), "--hang-timeout", 2) as server:
        assert listening_ports(server.process.pid) == {server.port}
        os.kill(workers(server)[0]["pid"], signal.SIGSTOP)
        wait_for(lambda: server.http.get("/health").status_code == 503)
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert complete(server, "Hello") == (0, 0)
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_for(lambda: children and all(map(is_gone, children)))


def test_a_worker_loads_neither_torch_nor_the_tokenizer_library(server):
    process = psutil.Process(workers(server)[0]["pid"])
    if not hasattr(process, "memory_maps"):
        pytest.skip("this system does not list a process's libraries")
    libraries = " ".join(each.path for each in process.memory_maps())
    assert [name for name in ("/numpy/", "/torch/", "/tokenizers/") if name in libraries] == ["/numpy/"]
