"""Run a template in the form of Jinja that chat templates are written in, within a request's allowance.

Jinja's sandbox keeps a template from Python's objects, but not from looping or from multiplying text. A template is
the operator's code, so what is bounded here is what a request can drive it to.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from whimbrel.prompts.allowance import Allowance

_METER = "the meter"  # a variable that no template can name
_NUM_REWRITES = 8  # a macro's output is written again by its caller
_PADDERS = ("center", "ljust", "rjust", "zfill", "batch", "slice")


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        """Raises `jinja2.TemplateSyntaxError`."""
        environment = _Environment()
        tree = environment.parse(source)
        constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        self.literals = {*constants, *(node.data for node in tree.find_all(nodes.TemplateData))}
        self.names = {node.name for node in tree.find_all(nodes.Name)}  # of its variables
        _add_checks(tree)
        self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]

    def render(self, variables: Mapping[str, Any], allowance: Allowance) -> str:
        text = self._template.render({**variables, _METER: _Meter(allowance)})
        allowance.check_size(len(text), "messages")
        return text


@dataclass(slots=True)
class _Meter:
    allowance: Allowance
    num_written: int = 0


def _add_checks(tree: nodes.Template) -> None:
    """Time is checked at each turn of a loop, and size wherever a value is written or kept."""

    def through(name: str, value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

    for node in list(tree.find_all((nodes.For, nodes.Output, nodes.Assign))):
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(through("_turn", nodes.Const(None, lineno=1)), lineno=node.lineno))
        elif isinstance(node, nodes.Output):
            node.nodes = [through("_written", value) for value in node.nodes]
        elif isinstance(node, nodes.Assign):
            node.node = through("_kept", node.node)  # type: ignore[arg-type]


@jinja2.pass_context
def _turn(context: Context, _: None) -> None:
    context[_METER].allowance.check_time()


@jinja2.pass_context
def _written(context: Context, value: Any) -> str:
    meter, text = context[_METER], value if isinstance(value, str) else str(value)
    meter.num_written += len(text)
    meter.allowance.check_size(meter.num_written // _NUM_REWRITES, "messages")
    return text


@jinja2.pass_context
def _kept(context: Context, value: Any) -> Any:
    if isinstance(value, str | list):
        _check_size(context, len(value))
    return value


def _check_size(context: Context, size: int) -> None:
    context[_METER].allowance.check_size(size, "messages")


def _growth(name: str, subject: Any, arguments: list[Any]) -> int:
    """About the most characters that a filter or a string's method adds, known before it runs."""
    longest = max((len(each) for each in arguments if isinstance(each, str)), default=0)
    widest = max([longest, *(each for each in arguments if isinstance(each, int))])
    if name in _PADDERS:
        return widest
    if name == "join":
        return widest * len(subject) if isinstance(subject, Sized) else 0
    text = str(subject)
    if name == "replace":
        return widest * text.count(str(arguments[0])) if arguments else 0
    if name in ("indent", "expandtabs"):
        return widest * (1 + text.count("\n" if name == "indent" else "\t"))
    if name in ("format", "format_map"):
        widths = map(int, re.findall(r"[%:.]\W{0,3}(\d{1,18})", text))
        takes_widths = re.search(r"%\W?\*|:\W{0,3}\{", text)
        return sum(widths) + (widest if takes_widths else longest) * (text.count("{") + text.count("%"))
    return 0


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context
    def run(context: Context, subject: Any, *args: Any, **kwargs: Any) -> Any:
        subject = list(subject) if isinstance(subject, Iterator) else subject
        _check_size(context, _growth(name, subject, [*args, *kwargs.values()]))
        return context.call(function, subject, *args, **kwargs)

    return run


@jinja2.pass_context
def _tojson(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    _check_size(context, _growth("indent", "", [indent]))
    pieces, size = [], 0
    for piece in encoder.iterencode(value):
        pieces.append(piece)
        _check_size(context, size := size + len(piece))
    return "".join(pieces)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """Templates mark the assistant's words with {% generation %} for training; here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        for name in ("batch", "center", "format", "indent", "join", "replace", "slice"):
            self.filters[name] = _bounded(name, self.filters[name])
        self.filters |= {"tojson": _tojson, "_turn": _turn, "_written": _written, "_kept": _kept}
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _check_size(context, _growth("format", left, list(right) if isinstance(right, tuple) else [right]))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_size(context, (left.bit_length() * max(right, 0) // 64) ** 2)  # its time grows as the square
        elif operator == "*":
            for repeated, count in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(count, int):
                    _check_size(context, len(repeated) * count)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        if not isinstance(text := getattr(method, "__self__", None), str):
            context[_METER].allowance.check_time()  # a macro may call itself
        elif method.__name__ == "join" and args:
            args = (list(args[0]), *args[1:])
            _check_size(context, _growth("join", args[0], [text]))
        else:
            _check_size(context, _growth(method.__name__, text, [*args, *kwargs.values()]))
        return super().call(context, function, *args, **kwargs)
