"""`whimbrel serve`: the HTTP server."""

import argparse
import errno
import gc
import os
import socket
import time
from typing import TYPE_CHECKING

from whimbrel.api.settings import UNNEEDED_OPTIONS, ServerSettings
from whimbrel.cli.flags import add_settings, add_unneeded, read_settings
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings

if TYPE_CHECKING:
    from whimbrel.api.service import Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = "Every flag is also a variable: --max-model-len is WHIMBREL_MAX_MODEL_LEN."
    parser.add_argument("given_model", nargs="?", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add_settings(parser, ServerSettings, "server")
    add_settings(parser, EngineSettings, "engine")
    add_settings(parser, PromptSettings, "prompts and media")
    add_settings(parser, ClusterSettings, "workers")
    add_unneeded(parser, UNNEEDED_OPTIONS)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    if args.given_model and args.model not in (None, args.given_model):
        raise StartupError(f"Both {args.given_model} and --model {args.model} are given; name one model.")
    args.model = args.given_model or args.model
    settings = read_settings(args, ServerSettings)
    if not settings.model:
        raise StartupError("Name a model, as in `whimbrel serve HuggingFaceTB/SmolVLM-256M-Instruct`.")
    engine, prompts = read_settings(args, EngineSettings), read_settings(args, PromptSettings)
    workers = read_settings(args, ClusterSettings)

    # The cores belong to the workers' kernels: the libraries of this process get no thread pools.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="0")
    gc.disable()  # until the server is ready: imports leave little garbage, and looking for it slows them

    with _listen(settings.host, settings.port) as listener:
        from whimbrel.cluster.cluster import Cluster

        cluster = Cluster(engine, workers)  # first, so that the workers start while this process imports
        try:
            from whimbrel.api.http.server import Server

            def announce(service: "Service") -> None:
                print(_summary(service, settings, listener, time.monotonic() - started), flush=True)

            Server(cluster, settings, engine, prompts, on_ready=announce).run_on(listener)
        finally:
            cluster.kill()
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use; stop what holds it, or choose another with --port.") from None
        if code == errno.EACCES:
            raise StartupError(f"Port {port} needs privileges; choose one above 1023 with --port.") from None
        raise StartupError(f"{host!r} is not an address of this machine; check --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token waits
    return listener


def _summary(service: "Service", settings: ServerSettings, listener: socket.socket, seconds: float) -> str:
    info = service.info
    host, port = listener.getsockname()[:2]
    inputs = ", ".join(["text", *service.prompts.modalities])
    num_workers = len(service.cluster.workers())
    each = f" in each of {num_workers} workers" if num_workers > 1 else ""
    threads = f"{info.num_threads} thread{'s' * (info.num_threads > 1)}"
    lines = {
        "Model": f"{settings.model} ({inputs})",
        "Precision": info.precision,
        "Device": f"{info.device}, {info.instruction_set}, {threads}{each}",
        "KV cache": f"{info.kv_capacity_tokens:,} tokens{each}; context {info.context_tokens:,}",
        "Ready": f"http://{f'[{host}]' if ':' in host else host}:{port}/v1 after {seconds:.1f} s",
    }
    return "\n".join(f"{label:<10} {text}" for label, text in lines.items())
