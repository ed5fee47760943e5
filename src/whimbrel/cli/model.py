"""What the commands that load a model have in common."""

import argparse
import os

from whimbrel.cli.flags import add_settings
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.limits import Limits


def add_model_argument(parser: argparse.ArgumentParser, name: str = "given_model") -> None:
    parser.add_argument(
        name, nargs="?", metavar="MODEL", help="a name on the Hugging Face hub, a folder or a GGUF file"
    )


def take_model(args: argparse.Namespace) -> None:
    """MODEL and --model are the same."""
    if args.given_model and args.model not in (None, args.given_model):
        raise StartupError(f"Both {args.given_model} and --model {args.model} are given; name one model.")
    args.model = args.given_model or args.model


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, EngineSettings, "engine")
    add_settings(parser, PromptSettings, "prompts and media")
    add_settings(parser, ClusterSettings, "workers")
    add_settings(parser, Limits, "limits")


def leave_cores_to_workers() -> None:
    """Call it before the libraries of this process are imported, so that they make no thread pools."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="0")
