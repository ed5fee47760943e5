"""Peers that stall or send too much, at a server whose model is still loading."""

import asyncio
import socket
from contextlib import suppress

import pytest

from tests.server.servers import wait_for
from tests.server.socket.plain_client import PlainClient
from whimbrel.compat.socket.server import SocketServer
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.settings import ModelSettings, ModelSpec, ServerSettings

pytestmark = pytest.mark.parametrize("framing", ["separator", "length"])


def at_a_server(visit, **settings):
    async def main():
        registry = ModelRegistry(
            ServerSettings(disable_log_requests=True, **settings), [ModelSpec(ModelSettings(model="m"))]
        )
        server, listener = SocketServer(registry), socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        await server.open(listener)
        try:
            await asyncio.to_thread(visit, listener.getsockname()[1])
        finally:
            await server.close(1)

    asyncio.run(main())


def refusal(client, stream):
    client.socket.sendall(stream)
    ((_, error),) = client.collect().values()
    return error


def is_served(client):
    return refusal(client, client.frame(1, [])) == "Loading model"


def test_peers_that_are_silent_or_in_mid_frame_hold_up_nobody_and_may_go_on(framing):
    def visit(port):
        peers = {cut: PlainClient(port, framing) for cut in (0, 2, 4, 30)}
        for cut, peer in peers.items():
            peer.socket.sendall(peer.frame(1, [])[:cut])
        with PlainClient(port, framing) as other:
            assert is_served(other)
        for cut, peer in peers.items():
            with peer:
                assert refusal(peer, peer.frame(1, [])[cut:]) == "Loading model"

    at_a_server(visit)


def test_a_peer_that_stalls_inside_a_frame_is_dropped_and_an_idle_one_is_not(framing):
    def visit(port):
        with PlainClient(port, framing) as idle, PlainClient(port, framing) as stalled:
            assert is_served(idle)
            assert "--client-timeout" in refusal(stalled, stalled.frame(1, [])[:30])
            assert stalled.socket.recv(1) == b""
            assert is_served(idle)

    at_a_server(visit, client_timeout=0.05)


def test_a_peer_that_stops_reading_is_dropped(framing):
    def visit(port):
        def is_dropped():
            with suppress(ConnectionError):
                deaf.socket.sendall(deaf.wrap(b"{}") * 2000)  # each gets an error
                return False
            return True

        with PlainClient(port, framing) as deaf:
            deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            wait_for(is_dropped)

    at_a_server(visit, client_timeout=0.05)


def test_a_frame_past_a_limit_is_refused_by_the_flag_and_a_large_one_before_its_end(framing):
    def visit(port):
        with PlainClient(port, framing) as client:
            assert "--max-json-depth" in refusal(client, client.wrap(b'{"id": 1, "data": [[[[[]]]]]}'))
            assert "--max-json-values" in refusal(client, client.wrap(b'{"id": 1, "data": [%s0]}' % (b"0," * 100)))
            large = client.wrap(b'{"id": 1, "data": "%s"}' % (b"x" * 50_000))
            assert "--max-body-size" in refusal(client, large[:2000])
            client.socket.sendall(large[2000:])
            assert is_served(client)

    at_a_server(visit, max_body_size=1000, max_json_depth=5, max_json_values=100)
