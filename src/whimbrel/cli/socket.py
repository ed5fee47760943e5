"""`whimbrel socket`: the socket protocol alone, with the flags of PenguinVL's server."""

import argparse

from whimbrel.cli.flags import add_settings, read_settings
from whimbrel.cli.model import add_model_argument, add_model_flags, take_model
from whimbrel.cli.serve import launch
from whimbrel.core.settings import EngineSettings
from whimbrel.serving.settings import ServerSettings

_PORT = 16666
_OF_HTTP = (
    "served_model_name",
    "root_path",
    "socket_port",
    "api_key",
    "allowed_origins",
    "allowed_hosts",
    "stream_by_default",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model-path MODEL [flags]"
    add_model_argument(parser)
    parser.add_argument("--model-path", dest="model", metavar="MODEL", help="the same as MODEL")
    parser.add_argument("--nproc", dest="num_workers", metavar="N", help="workers (default: one a GPU, or else 1)")
    parser.add_argument("--port", help=f"port to listen on; 0 takes a free one (default: {_PORT})")
    add_settings(parser, ServerSettings, "server", without=("port", *_OF_HTTP))
    add_model_flags(parser)


def run(args: argparse.Namespace) -> int:
    take_model(args)
    defaults = {"port": _PORT, "num_workers": _num_workers(read_settings(args, EngineSettings))}
    return launch(args, defaults, takes_paths=True, has_http=False)


def _num_workers(engine: EngineSettings) -> int:
    from whimbrel.ops.backends import chosen_device
    from whimbrel.ops.cuda.driver import visible_names

    return max(len(visible_names()) // engine.tensor_parallel_size, 1) if chosen_device(engine) == "cuda" else 1
