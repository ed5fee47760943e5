"""Find a model by hub name or folder, and read what describes it."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from whimbrel.checkpoints.configs.decoder import DecoderConfig, ModelConfig
from whimbrel.checkpoints.configs.section import SectionT, read_section
from whimbrel.checkpoints.families import FAMILIES, Family, family_of
from whimbrel.checkpoints.files import fault_in, listed, read_json, read_optional_json
from whimbrel.checkpoints.hub import download
from whimbrel.checkpoints.stop_tokens import template_text, turn_end_ids
from whimbrel.checkpoints.tokenizer.folder import TokenizerSource, has_tokenizer, read_tokenizer
from whimbrel.core.errors import StartupError

__all__ = ["Checkpoint", "fault_in", "listed", "open_checkpoint", "read_json"]


class Checkpoint(Struct, frozen=True):
    """Plain data, so that a worker does not need the hub to build the model."""

    folder: str
    config: dict[str, Any]  # config.json as it stands
    generation_config: dict[str, Any]
    turn_end_ids: tuple[int, ...] = ()  # by the tokenizer and the chat template

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def config_file(self) -> Path:
        return Path(self.folder, "config.json")

    @property
    def typed_config(self) -> ModelConfig:
        return self.config_as(self.family.config_class())

    def config_as(self, kind: type[SectionT]) -> SectionT:
        """For code that knows its family. `kind` is the family's config class, or one that it derives from."""
        own_kind = self.family.config_class()
        assert issubclass(own_kind, kind)
        return read_section(own_kind, self.config, self.config_file)

    @property
    def text_config(self) -> DecoderConfig:
        return self.typed_config.decoder

    @property
    def filled_config(self) -> dict[str, Any]:
        """The typed config as a dict, for estimates that look for the same keys in every family."""
        return to_builtins(self.typed_config) if self.config.get("model_type") in FAMILIES else self.config

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(Path(self.folder))

    def read_tokenizer(self) -> TokenizerSource:
        """The one source of the front end's tokenizer and of the grammar's."""
        return read_tokenizer(Path(self.folder), self.config)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """Those of the first config that names any, and the ends of a turn."""
        sources = (self.generation_config, self.config, self.config.get("text_config") or {})
        named = next((ids for source in sources if (ids := _as_ids(source.get("eos_token_id")))), ())
        if not named and not self.turn_end_ids and self.config.get("model_type") in FAMILIES:
            named = _as_ids(self.text_config.eos_token_id)  # the family's default is only a guess
        return (*named, *(each for each in dict.fromkeys(self.turn_end_ids) if each not in named))

    @property
    def suppressed_token_ids(self) -> tuple[int, ...]:
        return _as_ids(self.generation_config.get("suppress_tokens"))


def open_checkpoint(model: str, revision: str | None = None, with_weights: bool = True) -> Checkpoint:
    """Download the model unless it is a folder. No code of the checkpoint's is fetched or run."""
    folder = Path(os.path.expanduser(model))
    try:
        is_folder = folder.is_dir()
    except OSError as error:
        raise StartupError(f"{folder} cannot be opened ({error.strerror}).") from None
    if not is_folder:
        folder = download(model, revision, with_weights, lambda folder: family_of(read_json(folder / "config.json")))
    config = read_json(folder / "config.json")
    checkpoint = Checkpoint(str(folder.resolve()), config, read_optional_json(folder / "generation_config.json"))
    _check(checkpoint)
    if not checkpoint.has_tokenizer:
        return checkpoint
    return replace(checkpoint, turn_end_ids=turn_end_ids(checkpoint.read_tokenizer(), template_text(folder)))


def _check(checkpoint: Checkpoint) -> None:
    """A bad value stops the start here, before there is a worker."""
    _ = checkpoint.typed_config
    generation_file = Path(checkpoint.folder, "generation_config.json")
    eos_file = generation_file if _as_ids(checkpoint.generation_config.get("eos_token_id")) else checkpoint.config_file
    for key, file, ids in [
        ("eos_token_id", eos_file, checkpoint.eos_token_ids),
        ("suppress_tokens", generation_file, checkpoint.suppressed_token_ids),
    ]:
        if strays := [repr(each) for each in ids if not isinstance(each, int)]:
            raise StartupError(f"{key} in {file} must be a token id or a list of them, not {listed(strays)}.")


def _as_ids(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    ids = value if isinstance(value, list | tuple) else [value]
    return tuple(int(each) if isinstance(each, float) and each.is_integer() else each for each in ids)
