"""Read a folder's tokenizer. transformers does not take tokenizer.json as it stands, but lays three files over it.

The vocabulary and the merges, which are nearly all of that file, are handed on unparsed.
"""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from whimbrel.checkpoints.files import fault_in, read_json
from whimbrel.checkpoints.tokenizer.classes import TokenizerClass, class_name_for, class_named
from whimbrel.checkpoints.tokenizer.conversion import OLD_VOCABULARIES, converted
from whimbrel.checkpoints.tokenizer.settings import AddedToken, TokenizerSettings, read_settings
from whimbrel.core.errors import StartupError


class TokenizerSource(NamedTuple):
    json: bytes  # a tokenizer.json, which the front end and the grammar both load
    special_tokens: dict[str, str]  # bos_token and the like, for chat templates
    added_ids: dict[str, int]  # of the special tokens and other added ones


class _File(Struct):
    model: dict[str, Raw]
    version: str = "1.0"
    added_tokens: list[AddedToken] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None
    decoder: Any = None


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("tokenizer.json", *OLD_VOCABULARIES))


def read_tokenizer(folder: Path, config: dict[str, Any]) -> TokenizerSource:
    """`config` is the folder's config.json."""
    settings = read_settings(folder)
    class_name = class_name_for(config, settings.values)
    path = folder / "tokenizer.json"
    try:
        text = path.read_bytes().decode("utf-8-sig") if os.path.lexists(path) else converted(folder, class_name)
        file = msgspec.json.decode(text, type=_File)
        kind = class_named(class_name, file.pre_tokenizer, file.decoder)
        special_tokens = settings.named_tokens(kind.special_tokens if kind else {})
        if kind:
            file = _rebuilt(file, kind, settings.values | special_tokens)
        file.added_tokens = _added_tokens(file, settings, special_tokens, kind)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        if os.path.lexists(path):
            read_json(path)  # names the line, if it is no JSON at all
        raise StartupError(f"{fault_in(path, error)}.") from None
    added_ids = {token.content: token.id for token in file.added_tokens}
    return TokenizerSource(msgspec.json.encode(file), special_tokens, added_ids)


def within_vocabulary(tokenizer_json: bytes, vocab_size: int) -> bytes:
    """Without the added tokens that the model has no row for, such as the padding token that a trainer adds."""
    file = msgspec.json.decode(tokenizer_json, type=_File)
    file.added_tokens = [token for token in file.added_tokens if token.id < vocab_size]
    return msgspec.json.encode(file)


def _rebuilt(file: _File, kind: TokenizerClass, values: dict[str, Any]) -> _File:
    """Such a class keeps only the file's vocabulary, merges and post-processor."""
    if not kind.has_merges:
        return file if "merges" in file.model else replace(file, **kind.pipeline(values))
    if not file.model.keys() >= {"vocab", "merges"}:
        return file
    parts = kind.pipeline(values)
    options = {"type": "BPE", **parts.pop("model")}
    model = {key: Raw(msgspec.json.encode(value)) for key, value in options.items()}
    return replace(file, model=model | {key: file.model[key] for key in ("vocab", "merges")}, **parts)


def _added_tokens(
    file: _File, settings: TokenizerSettings, special_tokens: dict[str, str], kind: TokenizerClass | None
) -> list[AddedToken]:
    own = file.added_tokens
    if kind:  # such a class reads only the settings' tokens, so those may rename the file's
        renamed = {token.id for token in settings.added_tokens}
        own = [token for token in own if token.id not in renamed]
    tokens = {token.content: token for token in (*settings.old_added_tokens, *own, *settings.added_tokens)}
    for content in (*special_tokens.values(), *settings.extra_special_tokens):
        if kind and kind.resets_special_tokens:
            tokens[content] = AddedToken(content, tokens.get(content, AddedToken(content)).id, special=True)
        elif content not in tokens:
            tokens[content] = settings.special_token(content)
        elif kind and content in special_tokens.values():
            tokens[content] = replace(tokens[content], special=True)
    return _Numbering(file).number([token for token in tokens.values() if token.content])


class _Numbering:
    """A token keeps its id in tokenizer.json. Any other has its id in the vocabulary, or else the next that is free."""

    def __init__(self, file: _File) -> None:
        self._file = file

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        kind = dict[str, int] | list[tuple[str, float]]
        entries = msgspec.json.decode(self._file.model.get("vocab", b"{}"), type=kind)
        return entries if isinstance(entries, dict) else {piece: id_ for id_, (piece, _) in enumerate(entries)}

    def number(self, tokens: list[AddedToken]) -> list[AddedToken]:
        in_file = {token.content: token.id for token in self._file.added_tokens}
        if in_file.keys() == {token.content for token in tokens}:
            return sorted((replace(token, id=in_file[token.content]) for token in tokens), key=lambda token: token.id)
        numbered, next_id = [], len(self._vocabulary)
        for token in sorted(tokens, key=lambda token: (token.content not in in_file, token.id)):
            numbered.append(replace(token, id=self._vocabulary.get(token.content, next_id)))
            next_id += token.content not in self._vocabulary
        return numbered
