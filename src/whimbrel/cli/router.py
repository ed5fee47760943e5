"""`whimbrel router`: Dynamo's router routes, in front of workers that run elsewhere."""

import argparse
import asyncio
import signal
import socket

from whimbrel.cli.flags import add_settings, read_settings
from whimbrel.cli.ports import listen, url_of
from whimbrel.cluster.settings import RouterSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It follows the KV events of Whimbrel, Dynamo or vLLM workers, and answers POST /find_best_worker."
    add_settings(parser, RouterSettings, "router")


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args, RouterSettings)
    with listen(settings.host, settings.router_port, "--router-port") as listener:
        asyncio.run(_route(settings, listener))
    return 0


async def _route(settings: RouterSettings, listener: socket.socket) -> None:
    from whimbrel.cluster.dynamo.directory import Directory
    from whimbrel.cluster.dynamo.subscriber import following
    from whimbrel.server.router import serving_routes

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    directory = Directory(settings.num_workers, settings.block_size, assumes_up=True)
    async with following(directory, settings), serving_routes(directory, listener):
        print(f"Routing for {settings.num_workers} workers at {url_of('http', listener)}", flush=True)
        await stop.wait()
