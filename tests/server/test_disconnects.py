"""A client that leaves frees its work."""

import json

import pytest

from tests.server.servers import wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
IDLE = {"num_running": 0, "num_waiting": 0, "kv_cache_usage": 0}

either_way = pytest.mark.parametrize("stream", [False, True])


@either_way
def test_in_decode(server, stream):
    before = server.wait_for_load(**IDLE)
    with server.send_only(**ENDLESS, n=2, stream=stream):
        server.wait_for_load(num_running=2, num_pending_tokens=0)
    assert server.wait_for_load(**IDLE)["num_output_tokens"] - before["num_output_tokens"] < 8000


@either_way
def test_in_prefill(server, stream):
    before = server.wait_for_load(**IDLE)
    with server.send_only(prompt=[5 + stream] * 8000, stream=stream):
        wait_for(lambda: server.load()["num_pending_tokens"])
    assert server.wait_for_load(**IDLE)["num_output_tokens"] == before["num_output_tokens"]


def test_a_prefill_shows_its_progress_and_what_it_has_done_stays_cached(server):
    def second_progress():
        body = {"prompt": list(range(100, 8100)), "stream": True, "return_progress": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
            first, second = next(chunks)["prompt_progress"], next(chunks)["prompt_progress"]
        assert first["cache"] <= first["processed"] < second["processed"] < second["total"] == 8000
        server.wait_for_load(**IDLE)
        return second

    cancelled = second_progress()
    assert second_progress()["cache"] >= cancelled["processed"] // 32 * 32 > cancelled["cache"]


@either_way
def test_in_the_queue(server, stream):
    before = server.wait_for_load(**IDLE)
    with server.send_only(**ENDLESS, n=16):  # every slot
        server.wait_for_load(num_running=16)
        with server.send_only(prompt="a", stream=stream):
            server.wait_for_load(num_waiting=1)
        server.wait_for_load(num_running=16, num_waiting=0)
    assert server.wait_for_load(**IDLE)["num_output_tokens"] - before["num_output_tokens"] < 16 * 8000
