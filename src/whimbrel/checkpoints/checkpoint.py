"""Find a model by hub name or folder, and read what describes it."""

from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from whimbrel.checkpoints.configs.decoder import DecoderConfig, ModelConfig
from whimbrel.checkpoints.configs.quantization import read_quantization
from whimbrel.checkpoints.configs.section import SectionT, read_section
from whimbrel.checkpoints.families import FAMILIES, Family, family_of
from whimbrel.checkpoints.files import fault_in, listed, read_json, read_optional_json
from whimbrel.checkpoints.gguf.tokenizer import read_vocabulary
from whimbrel.checkpoints.hub import Check, Download
from whimbrel.checkpoints.names import find_model
from whimbrel.checkpoints.pooling import Pooling, read_pooling
from whimbrel.checkpoints.stop_tokens import template_text, turn_end_ids
from whimbrel.checkpoints.tokenizer.folder import TokenizerSource, has_tokenizer, read_tokenizer
from whimbrel.core.errors import StartupError
from whimbrel.core.tasks import Task

__all__ = ["Checkpoint", "fault_in", "listed", "open_checkpoint", "read_json"]


class GgufFiles(Struct, frozen=True):
    model: str  # the whole file, or the first part of a split
    mmproj: str | None = None


class Checkpoint(Struct, frozen=True):
    """Plain data, so that a worker does not need the hub to build the model."""

    folder: str  # of a GGUF, its file
    config: dict[str, Any]  # config.json as it stands
    generation_config: dict[str, Any]
    turn_end_ids: tuple[int, ...] = ()  # by the tokenizer and the chat template
    gguf: GgufFiles | None = None
    side_files: dict[str, dict[str, Any]] = {}  # the JSON files that a GGUF stands in for, by name
    tokenizer_folder: str | None = None  # in place of the model's own tokenizer
    pooling: Pooling | None = None  # of a model that embeds or reranks
    draft: "Checkpoint | None" = None  # of --draft-model
    max_image_pixels: int | None = None  # to which its front end shrinks JPEGs and pages; their digests leave it out

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else self.family.tasks[0]

    @property
    def config_file(self) -> Path:
        return self.path_of("config.json")

    def path_of(self, name: str) -> Path:
        """The file to blame for a value in the JSON file of that name."""
        if not self.gguf:
            return Path(self.folder, name)
        return Path(self.gguf.mmproj if self.gguf.mmproj and "processor" in name else self.gguf.model)

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file beside the config, or {} if there is none of that name."""
        return self.side_files.get(name, {}) if self.gguf else read_optional_json(self.path_of(name))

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
        if self.gguf and not self.tokenizer_folder:
            return read_vocabulary(Path(self.gguf.model)).exists
        return has_tokenizer(Path(self.tokenizer_folder or self.folder))

    def read_tokenizer(self) -> TokenizerSource:
        """The one source of the front end's tokenizer and of the grammar's."""
        if self.gguf and not self.tokenizer_folder:
            return read_vocabulary(Path(self.gguf.model)).source()
        return read_tokenizer(Path(self.tokenizer_folder or self.folder), self.config)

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


def open_checkpoint(
    model: str,
    revision: str | None = None,
    with_weights: bool = True,
    mmproj: str | None = None,
    tokenizer: str | None = None,
    check_size: Check | None = None,
    task: str = "auto",
    pooling: str | None = None,
) -> Checkpoint:
    """Download the model unless it is on this disk. No code of the checkpoint's is fetched or run."""
    files = find_model(model, revision, with_weights, mmproj, partial(_check_before_download, check_size))
    if files.gguf:
        from whimbrel.checkpoints.gguf.source import open_gguf

        checkpoint = open_gguf(files.gguf[0], files.mmproj, is_mmproj_asked_for=bool(mmproj))
    else:
        config = read_json(files.folder / "config.json")
        generation_config = read_optional_json(files.folder / "generation_config.json")
        checkpoint = Checkpoint(str(files.folder.resolve()), config, generation_config)
    _check(checkpoint)
    if tokenizer:
        checkpoint = replace(checkpoint, tokenizer_folder=_find_tokenizer(tokenizer))
    checkpoint = replace(checkpoint, pooling=read_pooling(checkpoint, task, pooling))
    if not checkpoint.has_tokenizer:
        return checkpoint
    template = template_text(Path(checkpoint.tokenizer_folder or checkpoint.folder))
    return replace(checkpoint, turn_end_ids=turn_end_ids(checkpoint.read_tokenizer(), template))


def _check_before_download(check_size: Check | None, download: Download) -> None:
    if download.folder:
        family_of(read_json(download.folder / "config.json"))
        read_quantization(download.folder)
    if check_size:
        check_size(download)


def _find_tokenizer(name: str) -> str:
    files = find_model(name, with_weights=False)
    if files.gguf or not has_tokenizer(files.folder):
        raise StartupError(f"--tokenizer names {name}, which has no tokenizer.json; give the original model's folder.")
    return str(files.folder.resolve())


def _check(checkpoint: Checkpoint) -> None:
    """A bad value stops the start here, before there is a worker."""
    _ = checkpoint.typed_config
    generation_file = checkpoint.path_of("generation_config.json")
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
