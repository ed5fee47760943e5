"""`whimbrel socket`, with a real model."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.servers import PATIENCE_SECONDS, launched, serving, user, wait_for, warmed
from tests.server.socket.plain_client import PlainClient
from whimbrel import SocketClient, WhimbrelError

ENDLESS = {"min_new_tokens": 8000, "max_new_tokens": 8000}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}


def capital_of(country):
    return user(f"What is the capital of {country}?")


def data(conversation, **config):
    return {"conversation": conversation, "generation_config": {"max_new_tokens": 9} | config}


@pytest.fixture(scope="module")
def socket_server(smollm2):
    flags = ["--model_path", warmed(smollm2), "--nproc", 1, "--max-body-size", "64KiB"]
    with serving(*flags, command="socket") as running:
        yield running


@pytest.fixture(params=["separator", "length"])
def client(socket_server, request):
    with PlainClient(socket_server.port, request.param) as connected:
        yield connected


def test_requests_interleave_and_each_reply_goes_only_to_its_own_client(socket_server, client):
    with PlainClient(socket_server.port) as other:
        other.send(0, capital_of("Spain"), max_new_tokens=9)
        client.socket.sendall(
            b"".join(client.frame(at, capital_of(name), max_new_tokens=9) for at, name in enumerate(CAPITALS))
        )
        answers, (others_text, _) = client.collect(3), other.collect()[0]
    assert all(city in answers[at][0] for at, city in enumerate(CAPITALS.values()))
    assert "Madrid" in others_text
    assert "<|" not in str(answers)


def test_a_prompt_may_hold_the_separator(socket_server, client):
    conversation = [{"role": "user", "content": 'Repeat "<SEP>" and <EOS>.<SEP>', "metadata": None, "options": []}]
    with SocketClient("127.0.0.1", socket_server.port) as ours:
        assert client.ask(conversation, max_new_tokens=4) == "".join(ours.submit(data(conversation, max_new_tokens=4)))


def test_a_bad_frame_gets_an_error_and_the_connection_goes_on(client):
    asked = {"conversation": capital_of("France")}
    frames = {
        b'{"id": 1, "data": nonsense}': (1, "not valid JSON"),
        b'{"data": {}}': (None, '"id"'),
        b'{"id": 2, "data": "\xff"}': (2, "not valid JSON"),
        b'{"id": 3, "data": []}': (3, "conversation"),
        b'{"id": 4, "data": "%s"}' % (b"x" * 200_000): (4, "--max-body-size"),
        json.dumps({"id": 5, "data": asked | {"generation_config": {"num_beams": 2}}}).encode(): (5, "num_beams"),
        json.dumps({"id": 6, "data": data(user([{"type": "image", "image": {"end_time": 1}}]))}).encode(): (6, "end_t"),
    }
    for content, (request_id, words) in frames.items():
        client.socket.sendall(client.wrap(content))
        text, error = client.collect()[request_id]
        assert words in text
        assert error == text
    assert "Paris" in client.ask(capital_of("France"), max_new_tokens=9)


def test_a_client_that_does_not_read_holds_up_nobody(socket_server):
    with PlainClient(socket_server.port, "length") as deaf, PlainClient(socket_server.port) as other:
        deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.send(1, user("Count."), **ENDLESS)
        deaf.socket.sendall(deaf.frame(1, []) * 500)  # each gets an error, since the id is in use
        assert "Paris" in other.ask(capital_of("France"), max_new_tokens=9)


def test_a_disconnect_aborts_that_client_s_requests(socket_server, client):
    before = len(socket_server.log)
    for request_id in (1, 2, 3):
        client.send(request_id, user("Count."), **ENDLESS)
    heard = set()
    while len(heard) < 3:
        heard.add(client.receive()["id"])
    client.socket.close()
    wait_for(lambda: socket_server.log[before:].count("finish=abort") >= 3)


def test_a_client_that_has_only_stopped_sending_gets_its_answer(client):
    client.send(1, capital_of("France"), max_new_tokens=9)
    client.socket.shutdown(socket.SHUT_WR)
    assert "Paris" in client.collect()[1][0]


def test_http_is_turned_away_with_its_body_unread(socket_server):
    with PlainClient(socket_server.port) as browser:
        browser.socket.sendall(b"POST / HTTP/1.1\r\n\r\n<SEP>" + browser.frame(1, user("Hi")))
        assert browser.socket.makefile("rb").read().endswith(b"use `whimbrel serve`.\n")


def test_our_client_serves_many_threads_and_raises_on_an_error(socket_server):
    with SocketClient("127.0.0.1", socket_server.port) as ours, ThreadPoolExecutor(3) as pool:
        with pytest.raises(WhimbrelError, match="num_beams"):
            next(ours.submit(data(user("Hi"), num_beams=2)))
        texts = list(pool.map(lambda name: "".join(ours.submit(data(capital_of(name)))), CAPITALS))
    assert all(city in text for city, text in zip(CAPITALS.values(), texts, strict=True))


def test_our_client_waits_for_a_server_that_then_drains(smollm2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with SocketClient("127.0.0.1", port) as ours:
        early = ours.submit(data(capital_of("France")))
        with launched(smollm2, "--port", port, "--shutdown-timeout", 600, command="socket") as server:
            assert "Paris" in "".join(early)
            endless, short = ours.submit(data(user("Count."), **ENDLESS)), ours.submit(data(capital_of("Japan")))
            next(endless), next(short)
            server.process.send_signal(signal.SIGTERM)
            assert "Tokyo" in "".join(short)
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(WhimbrelError, match="shut down"):
                list(endless)
            assert server.process.wait(PATIENCE_SECONDS) == 0


def test_our_client_raises_on_a_lost_connection_and_then_makes_another():
    with socket.create_server(("127.0.0.1", 0)) as mock, SocketClient(*mock.getsockname()) as ours:
        mock.settimeout(PATIENCE_SECONDS)
        for _ in range(2):
            pieces = ours.submit(data(user("Hi")))
            mock.accept()[0].close()
            with pytest.raises(ConnectionError, match="was lost"):
                next(pieces)


def test_our_client_gives_up_after_its_timeout():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(WhimbrelError, match="No server answers"):
            next(SocketClient(*silent.getsockname(), connect_timeout=0).submit({}))


def test_our_client_imports_nothing_heavy():
    code = "import sys; from whimbrel import SocketClient; print({'torch', 'numpy', 'starlette'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
