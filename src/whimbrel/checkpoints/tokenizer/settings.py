"""What tokenizer_config.json, and the two older files beside it, say of a tokenizer's special and added tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from whimbrel.checkpoints.files import read_optional_json
from whimbrel.core.errors import StartupError

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LAST = 2**32  # an id that sorts behind every real one


class AddedToken(Struct):
    content: str
    id: int = _LAST
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def __post_init__(self) -> None:
        if self.normalized is None:
            self.normalized = not self.special


@dataclass(frozen=True)
class TokenizerSettings:
    values: dict[str, Any]  # tokenizer_config.json
    named: dict[str, AddedToken | None]  # None takes away a class's default
    unnamed: list[AddedToken]
    added_tokens: list[AddedToken]  # which override tokenizer.json's
    old_added_tokens: list[AddedToken]  # which do not

    @property
    def extra_special_tokens(self) -> list[str]:
        return [token.content for token in self.unnamed]

    def named_tokens(self, defaults: dict[str, str]) -> dict[str, str]:
        contents = defaults | {name: token.content if token else None for name, token in self.named.items()}
        in_order = dict.fromkeys(_STANDARD_NAMES) | contents
        return {name: content for name, content in in_order.items() if content is not None}

    def special_token(self, content: str) -> AddedToken:
        described = (token for token in (*self.named.values(), *self.unnamed) if token and token.content == content)
        return next(described, AddedToken(content, special=True))


def read_settings(folder: Path) -> TokenizerSettings:
    file = folder / "tokenizer_config.json"
    values = read_optional_json(file)
    named, unnamed = _special_tokens(values, file)
    if values.get("added_tokens_decoder") is not None:
        by_id = _converted(values["added_tokens_decoder"], dict[int, AddedToken], file, "added_tokens_decoder")
        return TokenizerSettings(values, named, unnamed, [replace(t, id=id_) for id_, t in by_id.items()], [])

    file = folder / "special_tokens_map.json"
    more_named, more_unnamed = _special_tokens(read_optional_json(file), file)
    named, unnamed = named | more_named, unnamed + more_unnamed
    special = {token.content for token in (*named.values(), *unnamed) if token}
    file = folder / "added_tokens.json"
    ids = _converted(read_optional_json(file), dict[str, int], file, "an id")
    old_added_tokens = [AddedToken(content, id_, special=content in special) for content, id_ in ids.items()]
    return TokenizerSettings(values, named, unnamed, [], old_added_tokens)


def _special_tokens(values: dict[str, Any], file: Path) -> tuple[dict[str, AddedToken | None], list[AddedToken]]:
    def token(key: str, value: Any) -> AddedToken:
        fields = value if isinstance(value, dict) else {"content": value}
        return _converted(fields | {"special": True}, AddedToken, file, key)

    named = {
        key: None if value is None else token(key, value)
        for key, value in values.items()
        if key in _STANDARD_NAMES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    unnamed = []
    for key in ("extra_special_tokens", "model_specific_special_tokens", "additional_special_tokens"):
        extra = _converted(values.get(key) or [], list[Any] | dict[str, Any], file, key)
        if isinstance(extra, dict):
            named |= {name: token(key, value) for name, value in extra.items()}
        else:
            unnamed += [token(key, value) for value in extra]
    return named, unnamed


def _converted(value: Any, kind: Any, file: Path, key: str) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"{file} has {key} in a form that cannot be read ({error}).") from None
