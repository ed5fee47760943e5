"""A model in this process's own workers, for the commands that speak OpenAI's requests without a server."""

import argparse
import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from whimbrel.api.settings import UNNEEDED_OPTIONS, ServerSettings
from whimbrel.cli.flags import add_settings, add_unneeded, read_settings
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings

if TYPE_CHECKING:
    from whimbrel.api.http.state import ServerState

T = TypeVar("T")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="branch, tag or commit of a model on the hub")
    add_settings(parser, EngineSettings, "engine")
    add_settings(parser, PromptSettings, "prompts and media")
    add_settings(parser, ClusterSettings, "workers")
    add_unneeded(parser, UNNEEDED_OPTIONS)


@dataclass(frozen=True)
class LocalModel:
    """Its loop has a thread of its own, so that it looks after the workers while the main one waits for a user."""

    state: "ServerState"
    loop: asyncio.AbstractEventLoop

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            if future.cancel():  # after Ctrl-C; once the loop has had a turn, the work does no more
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self.loop).result()

    async def close(self) -> None:
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        await self.state.cluster.close()
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        if self.state.service:
            self.state.service.prompts.close()


@contextmanager
def local_model(args: argparse.Namespace) -> Iterator[LocalModel]:
    engine, prompts = read_settings(args, EngineSettings), read_settings(args, PromptSettings)
    # The queue's bound guards a server from its clients; these commands pace themselves.
    workers = replace(read_settings(args, ClusterSettings), max_queued_requests=2**31 - 1)
    # The cores belong to the workers' kernels: the libraries of this process get no thread pools.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="0")
    from whimbrel.cluster.cluster import Cluster

    cluster = Cluster(engine, workers)  # first, so that the workers start while this process imports
    try:
        from whimbrel.api.http.state import ServerState

        with _loop_on_a_thread() as loop:
            model = LocalModel(ServerState(ServerSettings(model=args.model, revision=args.revision), cluster), loop)
            try:
                model.run(model.state.load(engine, prompts))
                yield model
            finally:
                model.run(model.close())
    finally:
        cluster.kill()


@contextmanager
def _loop_on_a_thread() -> Iterator[asyncio.AbstractEventLoop]:
    with closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever, name="whimbrel-loop", daemon=True)
        thread.start()
        try:
            yield loop
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
