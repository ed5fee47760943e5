"""A server's life, from its first 503 to its last answer."""

import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.server.servers import PATIENCE_SECONDS, WHIMBREL, launched, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def first_health(server):
    with suppress(httpx.ConnectError):
        return server.http.get("/health")


def test_a_server_loads_queues_sheds_load_and_drains(smollm2):
    port = free_port()
    flags = ["--http-port", port, "--max-num-seqs", 1, "--max_queued_requests=1", "--model-type", "llama"]
    with launched(smollm2, *flags, "--shutdown-timeout", 600, "--trust-remote-code") as server:
        server.connect(port)
        loading = wait_for(lambda: first_health(server))
        assert (loading.status_code, loading.json()["error"]["message"]) == (503, "Loading model")
        assert loading.headers["retry-after"].isdigit()

        server.wait_until_ready()
        for words in ("--trust-remote-code is not needed", str(smollm2), "bfloat16", "thread", "KV cache"):
            assert words in server.log
        worker = psutil.Process(server.http.get("/health").json()["workers"][0]["pid"])

        running = server.send_only(**ENDLESS)
        server.wait_for_load(num_running=1)
        for stream in (False, True):
            with server.send_only(**ENDLESS, stream=stream):
                server.wait_for_load(num_waiting=1)
                full = server.post(prompt="a", stream=stream)
                assert (full.status_code, full.headers["retry-after"].isdigit()) == (429, True)
            server.wait_for_load(num_running=1, num_waiting=0)

        with ThreadPoolExecutor(1) as pool:
            queued = pool.submit(server.ask, **ENDLESS | {"max_tokens": 3})
            server.wait_for_load(num_waiting=1)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.http.get("/health").json()["status"] == "draining")
            assert server.post(prompt="a").status_code == 503
            running.close()
        assert queued.result()["usage"]["completion_tokens"] == 3
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert not worker.is_running()


def test_ctrl_c_ends_a_stream_with_an_error(smollm2):
    with launched(smollm2, "--port", 0) as server:
        server.wait_until_ready()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            server.process.send_signal(signal.SIGINT)
            *_, last, done = filter(None, response.iter_lines())
        assert last.startswith('data: {"error":')
        assert done == "data: [DONE]"
        assert server.process.wait(PATIENCE_SECONDS) == 0


def test_a_signal_during_the_start_ends_it_cleanly(smollm2):
    with launched(smollm2, "--port", port := free_port()) as server:
        server.connect(port)
        wait_for(lambda: first_health(server))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE_SECONDS) == 0


def refusal(*arguments):
    command = [*WHIMBREL, "serve", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_a_busy_port_gets_one_sentence(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in refusal(tmp_path, "--port", taken.getsockname()[1])


@pytest.mark.parametrize(("config", "cause"), [(None, "has no config.json"), ('{"model_type": "t5"}', "'t5'")])
def test_a_folder_that_is_no_known_model_gets_one_sentence(tmp_path, config, cause):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert cause in refusal(tmp_path, "--port", 0)


def test_a_model_of_another_type_than_stated_gets_one_sentence(smollm2):
    assert "is a llama model" in refusal("--model", smollm2, "--model-type", "qwen2_vl", "--port", 0)
