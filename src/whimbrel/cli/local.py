"""A model in this process's own workers, for the commands that need no server."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from whimbrel.cli.flags import add_unneeded, read_settings
from whimbrel.cli.model import add_model_flags, leave_cores_to_workers
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.compat.vllm_flags import UNNEEDED_OPTIONS
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.limits import OFFLINE_DEFAULTS, Limits
from whimbrel.serving.settings import ModelSpec, ServerSettings

if TYPE_CHECKING:
    from whimbrel.offline.runtime import Runtime
    from whimbrel.serving.registry import ModelRegistry


def add_local_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="branch, tag or commit of a model on the hub")
    add_model_flags(parser)
    add_unneeded(parser, UNNEEDED_OPTIONS)


@contextmanager
def local_model(args: argparse.Namespace) -> Iterator[tuple["ModelRegistry", "Runtime"]]:
    engine, prompts = read_settings(args, EngineSettings), read_settings(args, PromptSettings, OFFLINE_DEFAULTS)
    limits = read_settings(args, Limits, OFFLINE_DEFAULTS)
    # The queue's bound guards a server from its clients; these commands pace themselves.
    workers = replace(read_settings(args, ClusterSettings), max_queued_requests=2**31 - 1)
    leave_cores_to_workers()
    from whimbrel.cluster.cluster import Cluster
    from whimbrel.offline.runtime import Runtime

    cluster = Cluster(engine, workers)  # first, so that the workers start while this process imports
    try:
        from whimbrel.serving.registry import ModelRegistry

        settings = ServerSettings(model=args.model, revision=args.revision)
        registry = ModelRegistry(settings, [ModelSpec(settings, engine, prompts, workers, limits)], cluster)
        with closing(Runtime(cluster)) as runtime:
            runtime.start(registry.start_only_model())
            yield registry, runtime
    finally:
        cluster.kill()
