"""Find the command, and turn an error into a sentence."""

import os
import sys
import threading
from collections.abc import Sequence
from importlib import import_module

import whimbrel
from whimbrel.cli.flags import LogSettings, Parser, add_settings, read_log_level, warn_of_unknown_variables
from whimbrel.compat.other_commands import COMMAND_ADVICE
from whimbrel.core.errors import WhimbrelError
from whimbrel.system.logs import start_logging

# Each is a module of this package, with `add_arguments(parser)` and `run(args) -> int`, imported only when chosen.
COMMANDS = {
    "serve": "Serve models over OpenAI's, Anthropic's and Ollama's APIs.",
    "chat": "Talk to a model in the terminal.",
    "run-batch": "Answer a file of requests in OpenAI's batch format.",
    "pull": "Download a model, or bring it up to date.",
    "list": "List the models on this disk, with their sizes.",
    "rm": "Remove a model's download and its packed weights.",
    "socket": "Serve a model over PenguinVL's socket protocol.",
    "bench": "Measure offline throughput.",
    "cache": "List or clear the packed weights on disk.",
    "router": "Run the KV-aware router alone.",
}
_LAST_STEPS_SECONDS = 0.5  # for a thread that has handed over its result to end


def main(argv: Sequence[str] | None = None) -> int:
    status = _run(list(sys.argv[1:] if argv is None else argv))
    if _is_still_loading():
        # A start was given up. A normal exit would wait for its download, or crash in the middle of its import.
        sys.stdout.flush()
        os._exit(status)
    return status


def _is_still_loading() -> bool:
    loaders = [thread for thread in threading.enumerate() if thread.name == "whimbrel-load"]
    for thread in loaders:
        thread.join(_LAST_STEPS_SECONDS)
    return any(thread.is_alive() for thread in loaders)


def _run(arguments: list[str]) -> int:
    try:
        if not arguments or arguments[0] not in COMMANDS:
            return _without_command(arguments)
        name = arguments[0]
        command = import_module(f"whimbrel.cli.{name.replace('-', '_')}")
        parser = Parser(prog=f"whimbrel {name}", description=COMMANDS[name])
        command.add_arguments(parser)
        add_settings(parser, LogSettings, "log")
        start_logging(read_log_level(parser.prog, arguments[1:]))
        args = parser.parse_args(arguments[1:])
        warn_of_unknown_variables(parser)
        return command.run(args)
    except WhimbrelError as error:
        print(f"whimbrel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _without_command(arguments: list[str]) -> int:
    parser = Parser(prog="whimbrel", description=whimbrel.__doc__)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if arguments and arguments[0] in COMMAND_ADVICE:
        parser.error(f"there is no command {arguments[0]}: {COMMAND_ADVICE[arguments[0]]}")
    if parser.parse_args(arguments).version:
        print(f"whimbrel {whimbrel.__version__}")
    else:
        parser.print_help()
    return 0
