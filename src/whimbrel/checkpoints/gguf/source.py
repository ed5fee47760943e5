"""What a GGUF and its projector say of a model, in the terms of a Hugging Face checkpoint."""

import logging
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from whimbrel.checkpoints.checkpoint import Checkpoint, GgufFiles
from whimbrel.checkpoints.gguf.architectures import OWN_TOWERS, architecture_of, with_projector
from whimbrel.checkpoints.gguf.architectures.decoder import TOWER_TENSORS, Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import ForeignProjectorError, OwnTowers, Projector
from whimbrel.checkpoints.gguf.reader import GgufFile, read_gguf
from whimbrel.checkpoints.gguf.tokenizer import read_vocabulary
from whimbrel.checkpoints.pooling import GGUF_POOLING_FOLDER
from whimbrel.core.errors import StartupError

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # a reranker has 4, and is known by its classifier


def open_gguf(model: Path, mmproj: Path | None, is_mmproj_asked_for: bool) -> Checkpoint:
    """A projector that was only found beside the model may be another model's, and is then left out.

    A file with towers of its own is its own projector, unless `--mmproj` says otherwise.
    """
    source = GgufSource(GgufFiles(str(model)))
    checkpoint = source.checkpoint()
    if mmproj:
        try:
            return GgufSource(GgufFiles(str(model), str(mmproj))).checkpoint()
        except ForeignProjectorError as error:
            if is_mmproj_asked_for:
                raise
            logger.warning(f"The model takes text only: {error}")
    elif not is_mmproj_asked_for and any(re.fullmatch(TOWER_TENSORS, name) for name in source.model.tensors):
        architecture = source.model.metadata.text("general.architecture")
        if architecture in OWN_TOWERS and f"{architecture}.vision.embedding_length" in source.model.metadata:
            return GgufSource(GgufFiles(str(model), str(model))).checkpoint()
        logger.warning(
            f"The model takes text only: {model} has towers in Ollama's form; give a projector with --mmproj."
        )
    return checkpoint


class GgufSource:
    def __init__(self, files: GgufFiles) -> None:
        self.names = files
        self.model = read_gguf(Path(files.model))
        self.mmproj = read_gguf(Path(files.mmproj)) if files.mmproj and files.mmproj != files.model else None
        self.vocabulary = read_vocabulary(self.model.path)

    @property
    def files(self) -> list[GgufFile]:
        return [self.model, self.mmproj] if self.mmproj else [self.model]

    @cached_property
    def conversion(self) -> Conversion:
        self._check_is_model()
        architecture = architecture_of(self.model.metadata)
        decoder = Decoder(self.model, self.vocabulary)
        text = architecture.convert(decoder)
        if self.names.mmproj == self.names.model:
            if decoder.architecture not in OWN_TOWERS:
                raise ForeignProjectorError(f"{self.model.path} is not the projector of a vision model")
            return OWN_TOWERS[decoder.architecture](decoder, text, OwnTowers(self.model))
        return with_projector(decoder, text, Projector(self.mmproj)) if self.mmproj else text

    def checkpoint(self) -> Checkpoint:
        config = self.conversion.config
        tokenizer_config = {"chat_template": self.vocabulary.chat_templates()}
        side_files = self.conversion.side_files | {"tokenizer_config.json": tokenizer_config} | self._pooling_files()
        return Checkpoint(self.names.model, config, self._generation_config(), gguf=self.names, side_files=side_files)

    def _generation_config(self) -> dict[str, Any]:
        keys = self.model.metadata / "general.sampling"
        config: dict[str, Any] = {name: keys.number(key) for key, name in _SAMPLING_KEYS.items() if key in keys}
        if "top_k" in keys:
            config["top_k"] = max(0, keys.integer("top_k", lowest=-1))
        if suppressed := self.vocabulary.suppressed_ids():
            config["suppress_tokens"] = suppressed
        return config | {"eos_token_id": self.vocabulary.stop_ids()}

    def _pooling_files(self) -> dict[str, dict[str, Any]]:
        keys = self.model.metadata / self.model.metadata.text("general.architecture")
        mode = _POOLING_MODES.get(keys.integer("pooling_type", 0, lowest=0))
        return {f"{GGUF_POOLING_FOLDER}/config.json": {"pooling_mode": mode}} if mode else {}

    def _check_is_model(self) -> None:
        path, keys = self.model.path, self.model.metadata / "general"
        if keys.text("architecture", "") == "clip":
            raise StartupError(f"{path} holds only a model's towers; give the model, and this file with --mmproj.")
        if keys.text("type", "model") == "adapter":
            raise StartupError(f"{path} is an adapter; give the model, and this file with --lora.")
        if not self.model.tensors:
            raise StartupError(f"{path} has no tensors.")
        if any(key.startswith("prism.hadamard.") for key in self.model.metadata.values):
            raise StartupError(f"The weights in {path} are rotated (prism.hadamard), which is not supported.")
