"""Read a JSON object into a frozen struct, so that a bad value is named by its file and key before anything uses it."""

import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from whimbrel.core.errors import StartupError

_LARGEST = sys.float_info.max  # as a bound it keeps out NaN and the infinities

Count: TypeAlias = Annotated[int, Meta(ge=1, lt=2**31, description="a whole number from 1 to 2,147,483,647")]
Index: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31, description="a whole number from 0 to 2,147,483,647")]
Depth: TypeAlias = Annotated[int, Meta(ge=1, le=4096, description="a whole number from 1 to 4,096")]
Number: TypeAlias = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST, description="a finite number")]
Positive: TypeAlias = Annotated[float, Meta(gt=0, le=_LARGEST, description="a finite number above 0")]
NotNegative: TypeAlias = Annotated[float, Meta(ge=0, le=_LARGEST, description="a finite number of 0 or more")]
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]
"""Read under transformers' names, which are several for one function."""

DERIVED: Any = None
"""The default of a key that follows from others. `Section.derived` gives its value."""

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}

Values: TypeAlias = dict[str, Any]


class Section(Struct, frozen=True):
    """An object of a file. Unknown keys are passed over. A null stands for the default, unless None is a value."""

    @classmethod
    def default(cls, key: str) -> Any:
        return next(field.default for field in _fields(cls) if field.name == key)

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """The file's values under today's keys. Their types have not been checked yet."""
        return values

    def derived(self) -> Values:
        """What each key whose default is `DERIVED` comes to, if the file does not give it."""
        return {}

    def check(self) -> None:
        """Call `require` for what the types cannot say."""

    def require(self, holds: object, key: str, rule: str) -> None:
        """`rule` completes "... has <key> <value>, which"."""
        if not holds:
            raise _BadValue(key, getattr(self, key), rule)

    def require_multiple(self, key: str, of: str) -> None:
        divisor = getattr(self, of)
        self.require(getattr(self, key) % divisor == 0, key, f"must be a multiple of {of} ({divisor})")

    def require_at_most(self, key: str, limit: str) -> None:
        self.require(getattr(self, key) <= getattr(self, limit), key, f"is more than {limit}")


SectionT = TypeVar("SectionT", bound=Section)


def read_section(kind: type[SectionT], values: Values, file: Path | str) -> SectionT:
    try:
        return _read_section(kind, values)
    except _BadValue as bad:
        key = _key_in_file(bad.path, values)
        if bad.value is None:
            raise StartupError(f"{file} has no {key}, which {bad.rule}.") from None
        raise StartupError(f"{file} has {key} {_shown(bad.value)}, which {bad.rule}.") from None


def renamed(values: Values, **old_keys: str) -> Values:
    """With each key taken from its old name, where the file has only that."""
    moved = {key: values[old] for key, old in old_keys.items() if values.get(key) is None and old in values}
    return values | moved


class _BadValue(Exception):
    def __init__(self, key: str | None, value: Any, rule: str) -> None:
        self.path = [key] if key else []
        self.value, self.rule = value, rule


@cache
def _fields(kind: type[Section]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(kind)


def _read_section(kind: type[SectionT], values: Values) -> SectionT:
    values = kind.upgraded(values)
    given = {}
    for field in _fields(kind):
        value = values.get(field.name)
        if value is None and isinstance(field.default, Section):
            value = {}
        if value is not None:
            given[field.name] = _read_key(field.name, field.type, value)
        elif field.name in values and NoneType in get_args(field.type):
            given[field.name] = None
        elif field.required:
            raise _BadValue(field.name, None, "this architecture needs")
    section = kind(**given)
    derived = {key: value for key, value in section.derived().items() if getattr(section, key) is DERIVED}
    section = msgspec.structs.replace(section, **derived)
    section.check()
    return section


def _read_key(key: str, kind: Any, value: Any) -> Any:
    try:
        return _read_value(kind, value)
    except _BadValue as bad:
        bad.path.insert(0, key)
        raise


def _read_value(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        (kind,) = (each for each in arguments if each is not NoneType)
        return _read_value(kind, value)
    if kind == Activation:
        return ACTIVATIONS[_read_choice(tuple(ACTIVATIONS), value)]
    if origin is Literal:
        return _read_choice(arguments, value)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise _BadValue(None, value, "must be a list")
        return tuple(_read_value(arguments[0], each) for each in value)
    if origin is dict:
        return {key: _read_key(key, arguments[1], each) for key, each in _read_object(value).items()}
    if isinstance(kind, type) and issubclass(kind, Section):
        return _read_section(kind, _read_object(value))
    return _read_scalar(kind, value)


def _read_object(value: Any) -> Values:
    if not isinstance(value, dict):
        raise _BadValue(None, value, "must be an object")
    return value


def _read_choice(choices: tuple[Any, ...], value: Any) -> Any:
    if value not in choices:
        raise _BadValue(None, value, f"is not supported; supported are {', '.join(map(str, choices))}")
    return value


def _read_scalar(kind: Any, value: Any) -> Any:
    if kind is bool and value in (0, 1):
        return bool(value)
    is_whole = isinstance(value, float) and value.is_integer() and get_args(kind)[:1] == (int,)
    try:
        return msgspec.convert(int(value) if is_whole else value, kind)
    except msgspec.ValidationError:
        if get_origin(kind) is Annotated:
            wanted = get_args(kind)[1].description
        else:
            wanted = {bool: "true or false", str: "a string", int: "a whole number"}[kind]
        hint = ", without quotes" if isinstance(value, str) else ""
        raise _BadValue(None, value, f"must be {wanted}{hint}") from None


def _key_in_file(path: list[str], values: Any) -> str:
    """An older file lacks some of the objects that `upgraded` sorts its keys into."""
    parts = []
    for part in path[:-1]:
        if isinstance(values, Mapping) and part in values:
            parts.append(part)
            values = values[part]
    return ".".join([*parts, *path[-1:]])


def _shown(value: Any) -> str:
    text = repr(list(value) if isinstance(value, tuple) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."
