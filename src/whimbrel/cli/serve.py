"""`whimbrel serve`: the HTTP server."""

import argparse
import gc
import logging
import os
import socket
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from whimbrel.cli.config_file import ConfigFile, read_config_file
from whimbrel.cli.flags import add_settings, add_unneeded, read_settings
from whimbrel.cli.model import add_model_flags, leave_cores_to_workers, take_model
from whimbrel.cli.model_specs import read_specs
from whimbrel.cli.ports import listen, url_of
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.compat.persona import persona_defaults
from whimbrel.compat.vllm_flags import UNNEEDED_OPTIONS
from whimbrel.core.errors import StartupError
from whimbrel.serving.settings import ModelSpec, ServerSettings, is_loopback

if TYPE_CHECKING:
    from whimbrel.serving.registry import ModelRegistry
    from whimbrel.serving.served_model import ServedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [MODEL ...] [flags]"
    parser.epilog = "Every flag is also a variable: --max-model-len is WHIMBREL_MAX_MODEL_LEN."
    about = "a name on the Hugging Face hub, a folder or a GGUF file; of several, each loads on first use"
    parser.add_argument("given_models", nargs="*", metavar="MODEL", help=about)
    add_settings(parser, ServerSettings, "server")
    add_model_flags(parser)
    add_unneeded(parser, UNNEEDED_OPTIONS)


def run(args: argparse.Namespace) -> int:
    models = args.given_models
    args.given_model = models[0] if models else None
    take_model(args)
    names_model = bool(args.model or os.environ.get("WHIMBREL_MODEL") or read_settings(args, ServerSettings).config)
    defaults = persona_defaults(os.environ, names_model)
    return launch(args, defaults, more_models=models[1:], takes_paths=bool(defaults))


def launch(
    args: argparse.Namespace,
    defaults: Mapping[str, Any],
    *,
    more_models: Sequence[str] = (),
    takes_paths: bool,
    has_http: bool = True,
) -> int:
    """Serve until a signal comes. `takes_paths`: whether this server's clients are used to naming its files."""
    launched_at = time.monotonic()
    settings, specs = _read_all_settings(args, defaults, more_models)
    if not specs[0].settings.model:
        command = "serve" if has_http else "socket"
        raise StartupError(f"Name a model, as in `whimbrel {command} HuggingFaceTB/SmolVLM-256M-Instruct`.")
    workers = specs[0].workers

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
        if (takes_paths or settings.socket_port is not None) and is_local:
            specs = [_with_local_media(spec) for spec in specs]
        from whimbrel.cluster.cluster import Cluster

        # First, so that the workers of an only model start while this process imports.
        cluster = Cluster(specs[0].engine, workers, settings.host) if len(specs) == 1 else None
        try:
            import asyncio

            from whimbrel.server.lifecycle import Server
            from whimbrel.serving.registry import ModelRegistry

            def announce() -> None:
                lines = _summary(registry, http_listener, socket_listener)
                print("\n".join(f"{label:<10} {text}" for label, text in lines.items() if text), flush=True)

            registry = ModelRegistry(settings, specs, cluster, launched_at)
            server = Server(registry, http_listener, socket_listener, on_ready=announce)
            if cluster and cluster.publisher and cluster.publisher.directory:
                from whimbrel.server.router import run_beside

                run_beside(server.live(), cluster.publisher.directory, router_listener)
            else:
                asyncio.run(server.live())
        finally:
            if cluster:
                cluster.kill()
    return 0


def _read_all_settings(
    args: argparse.Namespace, defaults: Mapping[str, Any], more_models: Sequence[str]
) -> tuple[ServerSettings, list[ModelSpec]]:
    file_name = read_settings(args, ServerSettings).config
    config = read_config_file(file_name) if file_name else ConfigFile()
    all_defaults = {**defaults, **config.shared}
    settings = read_settings(args, ServerSettings, all_defaults)
    for name in ("override_generation_config", "default_chat_template_kwargs"):
        if name in all_defaults:  # a flag changes only the keys that it has
            settings = replace(settings, **{name: all_defaults[name] | getattr(settings, name)})
    tables = [{"model": model} for model in (settings.model, *more_models) if model]
    return settings, read_specs(args, settings, all_defaults, [*tables, *config.models])


def _with_local_media(spec: ModelSpec) -> ModelSpec:
    folders = spec.prompts.allowed_local_media_path or (os.getcwd(), tempfile.gettempdir())
    return replace(spec, prompts=replace(spec.prompts, allowed_local_media_path=folders))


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
    registry: "ModelRegistry", http_listener: socket.socket | None, socket_listener: socket.socket | None
) -> dict[str, str | None]:
    served = registry.models[0].served
    socket_url = url_of("tcp", socket_listener) if socket_listener else None
    url = f"{url_of('http', http_listener)}/v1" if http_listener else socket_url
    paths = [path for model in registry.models for path in model.spec.prompts.allowed_local_media_path]
    folders = " and ".join(dict.fromkeys(paths))
    return {
        **(_model_summary(served) if served and not registry.has_several else _listing_summary(registry)),
        "Media": folders and f"requests may name the files in {folders} (--allowed-local-media-path)",
        "Socket": socket_url if http_listener else None,
        "Ready": f"{url} after {registry.load_seconds:.1f} s",
    }


def _listing_summary(registry: "ModelRegistry") -> dict[str, str | None]:
    states = {"unloaded": "loads on first use", "failed": "cannot be loaded"}
    lines = []
    for model in registry.models:
        facts = [*model.facts.tasks, *model.facts.modalities, states.get(model.state, model.state)]
        lines.append(f"{model.name} ({', '.join(facts)})")
    return {"Models": f"\n{'':<11}".join(lines)}


def _model_summary(served: "ServedModel") -> dict[str, str | None]:
    info, adapters, system_prompt = served.info, served.adapters, served.system_prompt
    inputs = ", ".join(["text", *served.prompts.modalities])
    num_workers = len(served.cluster.workers())
    each = f" in each of {num_workers} workers" if num_workers > 1 else ""
    threads = f"{info.num_threads} thread{'s' * (info.num_threads > 1)}"
    details = "the CUDA path has not yet run on a GPU" if info.device == "cuda" else threads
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
    }
