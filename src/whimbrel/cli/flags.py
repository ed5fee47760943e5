"""Flags and WHIMBREL_ variables, made from the fields of the packages' settings."""

import argparse
import logging
import os
import re
import shlex
from collections.abc import Container, Iterable, Mapping
from dataclasses import Field, dataclass, fields
from difflib import get_close_matches
from typing import Any, NoReturn, TypeVar

from whimbrel.compat.other_commands import FLAG_ADVICE
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import Settings, byte_size, flag_name, one_of, option, switch
from whimbrel.system.logs import LEVELS

S = TypeVar("S", bound=Settings)

_PREFIX = "WHIMBREL_"
_VARIABLES_WITHOUT_FLAGS = ("WHIMBREL_CACHE_DIR", "WHIMBREL_CACHE_SIZE", "WHIMBREL_ISA", "WHIMBREL_WORKER_KEY")


@dataclass(frozen=True)
class LogSettings(Settings):
    log_level: str = option("info", "debug, info, warning, error or critical", one_of(*LEVELS))


class Parser(argparse.ArgumentParser):
    """Reads --a_b as --a-b, takes no abbreviations (a new flag would break them), and fails in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.allow_abbrev = False

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        arguments = [self._respell(argument) for argument in args or ()]
        self._refuse_other_servers_flags(arguments)
        parsed, strays = self.parse_known_args(arguments, namespace)
        if flags := [stray.partition("=")[0] for stray in strays if stray.startswith("-")]:
            close = get_close_matches(flags[0], self._option_string_actions, n=1, cutoff=0.75)
            self.error(f"there is no flag {flags[0]}" + (f" (did you mean {close[0]}?)" if close else ""))
        if strays:
            self.error(f"{strays[0]!r} is one argument too many")
        return parsed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`.\n")

    def _refuse_other_servers_flags(self, arguments: list[str]) -> None:
        """Before argparse sees them, which would take -hf for -h."""
        own = self._option_string_actions
        for flag in (argument.partition("=")[0] for argument in arguments):
            if "--served-model-name" in own and flag in FLAG_ADVICE and flag not in own:
                self.error(f"there is no flag {flag}: {FLAG_ADVICE[flag]}")

    def _respell(self, argument: str) -> str:
        name, equals, value = argument.partition("=")
        dashed = name.replace("_", "-")
        return dashed + equals + value if dashed in self._option_string_actions else argument


def add_settings(
    parser: argparse.ArgumentParser, kind: type[Settings], title: str, without: Container[str] = ()
) -> None:
    """A switch also gets --no-NAME, and a field whose default is a tuple takes several values."""
    group = parser.add_argument_group(title)
    for entry in _options(kind):
        if entry.name in without:
            continue
        style: dict[str, Any] = {"metavar": "SIZE" if entry.metadata["parse"] is byte_size else "VALUE"}
        if entry.metadata["parse"] is switch:
            style = {"action": argparse.BooleanOptionalAction}
        elif isinstance(entry.default, tuple):
            style |= {"nargs": "+", "action": "extend"}
        group.add_argument(*_flags(entry), dest=entry.name, help=_help(entry).replace("%", "%%"), **style)


def read_settings(args: argparse.Namespace, kind: type[S], defaults: Mapping[str, Any] | None = None) -> S:
    """A flag wins over its variable, that over `defaults`, and those over the field's own."""
    values = {}
    for entry in _options(kind):
        value = getattr(args, entry.name, None)
        if value is None and hasattr(args, entry.name):
            value = _from_environment(entry)
        if value is None and defaults:
            value = defaults.get(entry.name)
        if value is not None:
            values[entry.name] = value
    return kind(**values)


def read_log_level(prog: str, arguments: list[str]) -> str:
    """Ahead of the other flags, since parsing those may log a notice."""
    parser = Parser(prog=prog, add_help=False)
    parser.add_argument("--log-level", "--log_level")
    return read_settings(parser.parse_known_args(arguments)[0], LogSettings).log_level


def add_unneeded(parser: argparse.ArgumentParser, takes_value: Mapping[str, bool]) -> None:
    """Accept flags that mean nothing here, and say so when one is given."""
    for name, has_value in takes_value.items():
        flags = [flag_name(name)] if has_value else [flag_name(name), flag_name(f"no_{name}")]
        parser.add_argument(*flags, action=_Notice, nargs=None if has_value else 0, help=argparse.SUPPRESS)


def warn_of_unknown_variables(parser: argparse.ArgumentParser) -> None:
    """Only of those that look like a slip: the others may be a cluster's names for a service."""
    flags = [flag for action in parser._actions for flag in action.option_strings if re.match("--(?!no-)", flag)]
    known = [*map(_variable_name, flags), *_VARIABLES_WITHOUT_FLAGS]
    endings = [variable.removeprefix(_PREFIX) for variable in known]
    for variable in sorted(os.environ.keys() - known):
        if not variable.upper().startswith(_PREFIX):
            continue
        if close := get_close_matches(variable[len(_PREFIX) :].upper(), endings, n=1, cutoff=0.8):
            logging.getLogger("whimbrel").warning("%s is ignored; did you mean %s?", variable, _PREFIX + close[0])


class _Notice(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        logging.getLogger("whimbrel").warning("%s is not needed by Whimbrel, and has no effect.", option_string)


def _options(kind: type[Settings]) -> list[Field[Any]]:
    return [entry for entry in fields(kind) if "parse" in entry.metadata]


def _flags(entry: Field[Any]) -> list[str]:
    return [flag_name(entry.name), *entry.metadata["aliases"]]


def _help(entry: Field[Any]) -> str:
    text = entry.metadata["help"]
    default: Any = entry.default
    if default is None or default is False or default in ((), "") or "default" in text:
        return text
    if entry.metadata["parse"] is byte_size and default % 2**20 == 0:
        default = f"{default // 2**20}MiB"
    return f"{text} (default: {'on' if default is True else default})"


def _variable_name(flag: str) -> str:
    return _PREFIX + flag.removeprefix("--").replace("-", "_").upper()


def _from_environment(entry: Field[Any]) -> Any:
    for flag in _flags(entry):
        variable = _variable_name(flag)
        if flag.startswith("--") and (text := os.environ.get(variable)):
            try:
                value = shlex.split(text) if isinstance(entry.default, tuple) else text
                entry.metadata["parse"](value)
            except ValueError as error:
                raise StartupError(f"{variable} {error}, not {text!r}.") from None
            return value
    return None
