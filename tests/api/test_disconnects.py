"""A client that leaves frees its work."""

import pytest

from tests.api.servers import wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
IDLE = {"num_running": 0, "num_waiting": 0, "kv_cache_usage": 0}

pytestmark = pytest.mark.parametrize("stream", [False, True])


def test_in_decode(server, stream):
    before = server.wait_for_load(**IDLE)
    with server.send_only(**ENDLESS, n=2, stream=stream):
        server.wait_for_load(num_running=2, num_pending_tokens=0)
    assert server.wait_for_load(**IDLE)["num_output_tokens"] - before["num_output_tokens"] < 8000


def test_in_prefill(server, stream):
    before = server.wait_for_load(**IDLE)
    with server.send_only(prompt=[5 + stream] * 8000, stream=stream):
        wait_for(lambda: server.load()["num_pending_tokens"])
    assert server.wait_for_load(**IDLE)["num_output_tokens"] == before["num_output_tokens"]
