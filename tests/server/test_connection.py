"""Clients that stall. The tests call the periodic check themselves, so no clock decides them."""

import asyncio
import socket
from contextlib import asynccontextmanager
from functools import wraps

import pytest
import uvicorn
from uvicorn.server import ServerState

from whimbrel.server import sse
from whimbrel.server.connection import MAX_HEAD_BYTES, Connection
from whimbrel.server.sse import EventStream

REQUEST = b"POST / HTTP/1.1\r\nContent-Length: 4\r\n\r\nbody"


def on_a_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(asyncio.wait_for(test(**arguments), 300)))


def event_stream(frames, on_close=lambda: None):
    return EventStream(frames, {}, heartbeat=lambda: b"beat", on_error=lambda error: b"failed", on_close=on_close)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@asynccontextmanager
async def connected(events, on_close=lambda: None):
    """The server's end and the client's socket. Each request is answered with a stream of `events()`."""

    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await event_stream(events(), on_close)(scope, receive, send)

    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    shared, config = ServerState(), uvicorn.Config(app, lifespan="off", ws="none", log_config=None)
    transport, connection = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: Connection.with_patience(3600)(config=config, server_state=shared, app_state={}), ours
    )
    with theirs:
        yield connection, theirs
    transport.abort()
    await until(lambda: not shared.tasks)


async def send(connection, client, data):
    """Returns once the server has read it."""
    await asyncio.get_running_loop().sock_sendall(client, data)
    for _ in range(3):
        await asyncio.sleep(0)
    assert not connection.transport.is_closing()


def survives(connection, num_checks):
    for _ in range(num_checks):
        connection.check_progress()
    return not connection.transport.is_closing()


async def silence():
    await asyncio.Event().wait()
    yield


async def flood():
    while True:
        yield b"x" * 10_000


@pytest.mark.parametrize("sent", [b"", REQUEST[:8], REQUEST[:-1]])
@on_a_loop
async def test_a_client_that_stalls_in_its_request_is_dropped(sent):
    async with connected(silence) as (connection, client):
        await send(connection, client, sent)
        assert not survives(connection, 2)


@on_a_loop
async def test_a_client_may_send_slowly_and_then_wait_for_as_long_as_its_answer_takes():
    async with connected(silence) as (connection, client):
        for byte in REQUEST:
            await send(connection, client, bytes([byte]))
            assert survives(connection, 1)
        assert survives(connection, 5)


@on_a_loop
async def test_a_stream_waits_for_its_reader_and_is_given_up_once_that_has_stopped():
    closed = asyncio.Event()
    async with connected(flood, closed.set) as (connection, client):
        await send(connection, client, REQUEST)
        for _ in range(3):
            num_read = 0
            while num_read < 2**20:
                num_read += len(await asyncio.get_running_loop().sock_recv(client, 2**16))
            await until(lambda: connection.flow.write_paused)
            assert connection.transport.get_write_buffer_size() < 2**17
            assert survives(connection, 1)
        assert not survives(connection, 2)
        await closed.wait()


@on_a_loop
async def test_a_stream_with_a_backlog_takes_turns_with_others():
    writes = []

    async def write(message):
        writes.append(message)
        assert len(writes) < 100

    stream = asyncio.create_task(event_stream(flood())({}, asyncio.Event().wait, write))
    while len(writes) < 50:
        num_before = len(writes)
        await asyncio.sleep(0)
        assert len(writes) - num_before <= 5
    stream.cancel()


@pytest.mark.parametrize("num_behind", [1, 20])
@pytest.mark.parametrize("is_late", [False, True])
@on_a_loop
async def test_a_request_with_others_pipelined_behind_it_learns_that_its_client_has_left(num_behind, is_late):
    closed = asyncio.Event()
    async with connected(silence, closed.set) as (connection, client):
        for data in [REQUEST, REQUEST * num_behind] if is_late else [REQUEST * (1 + num_behind)]:
            await send(connection, client, data)
        await asyncio.get_running_loop().sock_recv(client, 1000)
        client.close()
        await closed.wait()


@on_a_loop
async def test_a_silent_stream_shows_that_it_is_alive(monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.001)
    async with connected(silence) as (connection, client):
        await send(connection, client, REQUEST)
        received = b""
        while received.count(b"beat") < 2:
            received += await asyncio.get_running_loop().sock_recv(client, 1000)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"\x16\x03\x01\x02\x00", b"use http://"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"prior knowledge"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"proxy settings"),
        (b"GET /a b HTTP/1.1\r\n\r\n", b"not valid HTTP"),
    ],
)
@on_a_loop
async def test_another_protocol_is_named(start, words):
    loop = asyncio.get_running_loop()
    async with connected(silence) as (_, client):
        await loop.sock_sendall(client, start)
        assert words in await loop.sock_recv(client, 1000)


@on_a_loop
async def test_an_endless_head_is_refused_and_a_long_body_is_not():
    loop = asyncio.get_running_loop()
    async with connected(silence) as (_, client):
        await loop.sock_sendall(client, b"GET / HTTP/1.1\r\nCookie: ".ljust(MAX_HEAD_BYTES + 1, b"x"))
        assert b"headers are larger than 1048576 bytes" in await loop.sock_recv(client, 1000)
    async with connected(silence) as (_, client):
        await loop.sock_sendall(client, b"POST / HTTP/1.1\r\nContent-Length: 3000000\r\n\r\n" + b"x" * 3_000_000)
        assert (await loop.sock_recv(client, 1000)).startswith(b"HTTP/1.1 200")
