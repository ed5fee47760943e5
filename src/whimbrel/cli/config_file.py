"""The file of `whimbrel serve --config`: flags as TOML keys, and a table for each model."""

import os
import tomllib
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings, Settings, absolute_path, switch
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.limits import Limits
from whimbrel.serving.settings import ModelSettings, ServerSettings

_MAX_BYTES = 2**20
# These may also be hub names or text, so they count as paths only if something of that name lies beside the file.
_MAYBE_PATHS = ("model", "mmproj", "tokenizer", "chat_template")


def _options(*kinds: type[Settings]) -> dict[str, Field[Any]]:
    """By each spelling of the flag, without its dashes."""
    entries = [entry for kind in kinds for entry in fields(kind) if "parse" in entry.metadata]
    aliases = {flag[2:]: entry for entry in entries for flag in entry.metadata["aliases"] if flag.startswith("--")}
    return aliases | {entry.name.replace("_", "-"): entry for entry in entries if entry.name != "config"}


_OF_MODEL = _options(ModelSettings, EngineSettings, PromptSettings, ClusterSettings, Limits)
_OF_SERVER = _OF_MODEL | _options(ServerSettings)


@dataclass(frozen=True)
class ConfigFile:
    """Its values are checked, and are under the names of the settings' fields."""

    shared: dict[str, Any] = field(default_factory=dict)
    models: list[dict[str, Any]] = field(default_factory=list)


def read_config_file(file_name: str) -> ConfigFile:
    path = Path(file_name)
    content = _parse(path)
    tables = content.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise StartupError(f"In {path}, give each model a table of its own, headed [models.NAME].")
    models = [_read_model(path, name, table) for name, table in tables.items()]
    return ConfigFile(_read_table(path, f"In {path}", content, _OF_SERVER), models)


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise StartupError(f"{path} is larger than 1 MiB, so it is no file for --config.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); mend --config.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} must be TOML in UTF-8: {error}.") from None


def _read_model(path: Path, name: str, table: dict[str, Any]) -> dict[str, Any]:
    """The table's name is the model's in the API and, unless it has a `model`, also where the model is."""
    for key, value in table.items():
        if isinstance(value, dict) and key.replace("_", "-") not in _OF_MODEL:
            raise StartupError(f'In {path}, a name with a dot needs quotes: [models."{name}.{key}"].')
    if not name:
        raise StartupError(f"In {path}, a model has an empty name.")
    values = _read_table(path, f"In [models.{name}] of {path}", table, _OF_MODEL)
    values.setdefault("model", _beside(path, "model", name))
    values["served_model_name"] = tuple(dict.fromkeys([name, *values.get("served_model_name", ())]))
    return values


def _read_table(path: Path, place: str, table: dict[str, Any], options: dict[str, Field[Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        spelling = key.replace("_", "-")
        if spelling not in options:
            raise StartupError(f"{place}, {_why_unknown(spelling, options)}")
        entry = options[spelling]
        if entry.name in values:
            raise StartupError(f"{place}, {spelling} is set twice.")
        try:
            values[entry.name] = _read_value(path, entry, value)
        except ValueError as error:
            raise StartupError(f"{place}, {key} {error}{_shown(entry, value)}.") from None
    return values


def _why_unknown(key: str, options: dict[str, Field[Any]]) -> str:
    if key in _OF_SERVER:
        return f"{key} is a setting of the whole server; move it above the first table."
    close = get_close_matches(key, [*options, "models"], n=1, cutoff=0.75)
    return f"there is no setting {key!r:.100}" + (f" (did you mean {close[0]}?)" if close else "") + "."


def _shown(entry: Field[Any], value: Any) -> str:
    return "" if entry.name == "api_key" else f", not {value!r:.100}"


def _read_value(path: Path, entry: Field[Any], value: Any) -> Any:
    parse = entry.metadata["parse"]
    if entry.name == "model" and isinstance(value, dict | list):
        raise ValueError("must be a string (the tables of models are headed [models.NAME])")
    if parse is str and not isinstance(value, str):
        raise ValueError("must be a string")
    if isinstance(value, bool) and parse is not switch:
        raise ValueError("must have a value other than true or false")
    try:
        return parse(_with_paths(path, entry, value))
    except (TypeError, AttributeError):
        raise ValueError("must be a string or a list of strings") from None


def _with_paths(path: Path, entry: Field[Any], value: Any) -> Any:
    """A relative path starts at the file's folder."""
    if entry.name == "lora_modules" and isinstance(value, dict):
        return {name: _beside(path, entry.name, each) for name, each in value.items()}
    if entry.name in ("lora_modules", "allowed_local_media_path") and isinstance(value, list):
        return [_with_paths(path, entry, each) for each in value]
    if not isinstance(value, str) or not value:
        return value
    if entry.name == "lora_modules" and "=" in value:
        name, _, folder = value.partition("=")
        return f"{name}={_beside(path, entry.name, folder)}"
    if entry.metadata["parse"] is absolute_path or entry.name in ("allowed_local_media_path", *_MAYBE_PATHS):
        return _beside(path, entry.name, value)
    return value


def _beside(path: Path, setting: str, value: str) -> str:
    joined = os.path.join(path.parent, os.path.expanduser(value))
    is_path = setting not in _MAYBE_PATHS or value.startswith(("./", "../")) or os.path.exists(joined.partition(":")[0])
    return joined if is_path and value else value
