"""`whimbrel serve`: the HTTP server."""

import argparse
import gc
import logging
import os
import socket
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from whimbrel.cli.flags import add_settings, add_unneeded, read_settings
from whimbrel.cli.model import add_model_argument, add_model_flags, leave_cores_to_workers, take_model
from whimbrel.cli.ports import listen, url_of
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.compat.persona import persona_defaults
from whimbrel.compat.vllm_flags import UNNEEDED_OPTIONS
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.limits import Limits
from whimbrel.serving.settings import ModelSpec, ServerSettings, is_loopback

if TYPE_CHECKING:
    from whimbrel.serving.registry import ModelRegistry
    from whimbrel.serving.served_model import ServedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = "Every flag is also a variable: --max-model-len is WHIMBREL_MAX_MODEL_LEN."
    add_model_argument(parser)
    add_settings(parser, ServerSettings, "server")
    add_model_flags(parser)
    add_unneeded(parser, UNNEEDED_OPTIONS)


def run(args: argparse.Namespace) -> int:
    take_model(args)
    names_model = bool(args.model or os.environ.get("WHIMBREL_MODEL"))
    defaults = persona_defaults(os.environ, names_model)
    settings = read_settings(args, ServerSettings, defaults)
    for name in ("override_generation_config", "default_chat_template_kwargs"):
        if name in defaults:  # a flag changes only the keys that it has
            settings = replace(settings, **{name: defaults[name] | getattr(settings, name)})
    return launch(args, settings, defaults, takes_paths=bool(defaults) or settings.socket_port is not None)


def launch(
    args: argparse.Namespace,
    settings: ServerSettings,
    defaults: Mapping[str, Any],
    *,
    takes_paths: bool,
    has_http: bool = True,
) -> int:
    """Serve until a signal comes. `takes_paths`: whether this server's clients are used to naming its files."""
    launched_at = time.monotonic()
    if not settings.model:
        command = "serve" if has_http else "socket"
        raise StartupError(f"Name a model, as in `whimbrel {command} HuggingFaceTB/SmolVLM-256M-Instruct`.")
    engine, prompts = read_settings(args, EngineSettings, defaults), read_settings(args, PromptSettings, defaults)
    workers, limits = read_settings(args, ClusterSettings, defaults), read_settings(args, Limits)

    leave_cores_to_workers()
    gc.disable()  # until the server is ready: imports leave little garbage, and looking for it slows them

    with ExitStack() as ports:
        first = ports.enter_context(listen(settings.host, settings.port))
        http_listener, socket_listener = (first, None) if has_http else (None, first)
        is_local = is_loopback(first.getsockname()[0])
        if settings.socket_port is not None:
            # The socket protocol has no place for a key.
            host = "127.0.0.1" if settings.api_key and not is_local else settings.host
            socket_listener = ports.enter_context(listen(host, settings.socket_port, "--socket-port"))
        if workers.router_port:
            router_listener = ports.enter_context(listen(settings.host, workers.router_port, "--router-port"))
        if not is_local and (warning := exposure_warning(settings, workers, has_http)):
            logging.getLogger("whimbrel").warning(warning)
        if takes_paths and is_local and not prompts.allowed_local_media_path:
            prompts = replace(prompts, allowed_local_media_path=(os.getcwd(), tempfile.gettempdir()))
        from whimbrel.cluster.cluster import Cluster

        cluster = Cluster(engine, workers, settings.host)  # first: the workers start while this process imports
        try:
            import asyncio

            from whimbrel.server.lifecycle import Server
            from whimbrel.serving.registry import ModelRegistry

            def announce() -> None:
                lines = _summary(registry.find(), registry, http_listener, socket_listener)
                print("\n".join(f"{label:<10} {text}" for label, text in lines.items() if text), flush=True)

            registry = ModelRegistry(
                settings, [ModelSpec(settings, engine, prompts, workers, limits)], cluster, launched_at
            )
            server = Server(registry, http_listener, socket_listener, on_ready=announce)
            if cluster.publisher and cluster.publisher.directory:
                from whimbrel.server.router import run_beside

                run_beside(server.live(), cluster.publisher.directory, router_listener)
            else:
                asyncio.run(server.live())
        finally:
            cluster.kill()
    return 0


def exposure_warning(settings: ServerSettings, workers: ClusterSettings, has_http: bool) -> str | None:
    """For a server that listens beyond loopback."""
    opening = f"Anyone who can reach {settings.host or 'this machine'} can use"
    if not has_http:
        return f"{opening} this server, since the socket protocol has no API key; leave out --host to keep it local."
    if not settings.api_key:
        return f"{opening} this server; set --api-key, or leave out --host to keep it local."
    if workers.is_published:
        return f"{opening} the router's and the KV events' ports, which show prompts and take no API key."
    return None


def _summary(
    served: "ServedModel",
    registry: "ModelRegistry",
    http_listener: socket.socket | None,
    socket_listener: socket.socket | None,
) -> dict[str, str | None]:
    info, adapters, system_prompt = served.info, served.adapters, served.system_prompt
    inputs = ", ".join(["text", *served.prompts.modalities])
    num_workers = len(served.cluster.workers())
    each = f" in each of {num_workers} workers" if num_workers > 1 else ""
    threads = f"{info.num_threads} thread{'s' * (info.num_threads > 1)}"
    details = "the CUDA path has not yet run on a GPU" if info.device == "cuda" else threads
    socket_url = url_of("tcp", socket_listener) if socket_listener else None
    url = f"{url_of('http', http_listener)}/v1" if http_listener else socket_url
    folders = " and ".join(dict.fromkeys(served.prompt_settings.allowed_local_media_path))
    return {
        "Model": f"{served.settings.model} ({inputs})",
        "Adapters": ", ".join(
            f"{adapter.name} ({adapter.num_modules} modules, scale {adapters.scales.get(place, 1):g})"
            for place, adapter in enumerate(adapters.infos)
        ),
        "System": f"{system_prompt.file_name}, SHA-256 {system_prompt.sha256}" if system_prompt else None,
        "Precision": info.precision,
        "Device": f"{info.device}, {info.instruction_set}, {details}{each}",
        "KV cache": f"{info.kv_capacity_tokens:,} tokens{each}; context {info.context_tokens:,}",
        "Media": folders and f"requests may name the files in {folders} (--allowed-local-media-path)",
        "Socket": socket_url if http_listener else None,
        "Ready": f"{url} after {registry.load_seconds:.1f} s",
    }
