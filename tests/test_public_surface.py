"""What programs may rely on. A line of public_surface.txt may be added or gain something, but never lose anything."""

import dataclasses
import inspect
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import whimbrel
from whimbrel.cli.flags import LogSettings, Parser, add_settings
from whimbrel.cli.main import COMMANDS
from whimbrel.compat import dynamo_router as router
from whimbrel.offline import llm
from whimbrel.offline.outputs import Logprob
from whimbrel.server import app

PROTOCOLS = ("__enter__", "__exit__", "__getitem__", "__contains__")
VALUES = {None: " VALUE", 0: "", "+": " VALUE..."}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def python_names():
    for name, kind in [*((name, getattr(whimbrel, name)) for name in whimbrel.__all__), ("Logprob", Logprob)]:
        if issubclass(kind, Exception):
            yield f"{name} is an {kind.__base__.__name__}"
        elif dataclasses.is_dataclass(kind):
            for place, field in enumerate(inspect.signature(kind).parameters.values()):
                yield f"{name} field {place}: {field.replace(annotation=field.empty)}"
        else:
            yield f"{name}{signature(kind)}"
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if not method.startswith("_") or method in PROTOCOLS:
                yield f"{name}.{method}{signature(function)}"


def flags():
    """Each with the commands that take it, and with LLM if that has it as an option."""
    takers = defaultdict(list)
    for command in COMMANDS:
        parser = Parser(add_help=False)
        import_module(f"whimbrel.cli.{command.replace('-', '_')}").add_arguments(parser)
        add_settings(parser, LogSettings, "log")
        for action in parser._actions:
            usages = [flag + VALUES[action.nargs] for flag in action.option_strings]
            for usage in usages or [f"[{action.metavar or '|'.join(action.choices)}]"]:
                takers[usage].append(command)
    for usage, commands in sorted(takers.items()):
        with suppress(whimbrel.WhimbrelError):
            llm._check_names({usage.split()[0].removeprefix("--").replace("-", "_"): None})
            commands.append("LLM")
        yield f"{usage}: {' '.join(commands)}"


def routes():
    for command, listed in (("serve", app.ROUTES), ("router", router.create_app(None).routes)):
        yield from sorted(f"{command} {method} {route.path}" for route in listed for method in route.methods)


def test_names_flags_and_routes_are_those_that_were_promised():
    promised = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert [*python_names(), *flags(), *routes()] == promised
