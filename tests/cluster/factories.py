import asyncio
import itertools
import random
import socket
import sys
import time
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster import placement
from whimbrel.cluster.cluster import Cluster
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.request import MediaItem, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings

SCRIPTED_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("scripted_worker.py"))]
DEADLINE_SECONDS = 300
_ids = itertools.count()


def make_request(token_ids, max_tokens=4, media=(), sampling=None, **fields):
    sampling = sampling or SamplingParams(max_tokens=max_tokens, seed=0)
    return Request(f"request-{next(_ids)}", Prompt(list(token_ids), tuple(media)), sampling, **fields)


def make_image(letter, start=0, end=32):
    return MediaItem("image", letter * 64, start, end, placeholder_id=7, num_rows=end - start)


def counting(request):
    """What the scripted engine answers to a request without media."""
    return [sum(request.prompt.token_ids) + offset for offset in range(request.sampling.max_tokens)]


@asynccontextmanager
async def running_cluster(checkpoint, engine=None, **settings):
    cluster = Cluster(engine or EngineSettings(), ClusterSettings(**settings))
    try:
        async with asyncio.timeout(DEADLINE_SECONDS):
            await cluster.start(checkpoint)
            yield cluster
    finally:
        await cluster.close()


@asynccontextmanager
async def scripted_cluster(folder="/nonexistent", engine=None, **settings):
    with mock.patch.object(placement, "WORKER_COMMAND", SCRIPTED_COMMAND):
        async with running_cluster(Checkpoint(str(folder), {}, {}), engine, **settings) as cluster:
            yield cluster


async def tokens_of(generation):
    return [token async for piece in generation for token in piece.token_ids]


async def until(condition):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


def free_ports(count):
    """The first of `count` free ports in a row, below the range that the system hands out by itself."""
    while True:
        base = random.SystemRandom().randrange(20000, 30000)
        with suppress(OSError), ExitStack() as held:
            for port in range(base, base + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return base


def is_gone(process):
    """A container may have nobody to reap an orphan."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_ports(*pids):
    connections = [each for pid in pids for each in psutil.Process(pid).net_connections("tcp")]
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
