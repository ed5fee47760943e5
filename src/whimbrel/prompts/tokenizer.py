"""A checkpoint's tokenizer, loaded for the front end."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.errors import StartupError
from whimbrel.prompts.template import find_templates

logger = logging.getLogger(__name__)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return checkpoint.has_tokenizer


def templates_of(checkpoint: Checkpoint, override: str | None) -> dict[str, str]:
    """By name: the model's own chat templates, or else those that come with `--tokenizer`."""
    if checkpoint.gguf and not override:
        own = {entry["name"]: entry["template"] for entry in checkpoint.read("tokenizer_config.json")["chat_template"]}
    else:
        own = find_templates(Path(checkpoint.folder), override)
    if own or not checkpoint.tokenizer_folder:
        return own
    return find_templates(Path(checkpoint.tokenizer_folder), None)


class CheckpointTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        source = checkpoint.read_tokenizer()
        self.special_tokens = source.special_tokens
        try:
            self.backend = Tokenizer.from_buffer(source.json)
        except Exception as error:  # the library has no class of its own for this
            raise StartupError(
                f"The tokenizer.json of {checkpoint.tokenizer_folder or checkpoint.folder} cannot be read ({error}); "
                "download or copy it again."
            ) from None

    @cached_property
    def in_transformers(self) -> Any:
        """For `LLM.get_tokenizer()`. Where transformers cannot read the files itself, it is given ours."""
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedTokenizerFast

        checkpoint = self._checkpoint
        if checkpoint.tokenizer_folder or not checkpoint.gguf:
            # A family that transformers lacks names a class of its own, whose code is never run.
            maker = AutoTokenizer if checkpoint.config["model_type"] in CONFIG_MAPPING else PreTrainedTokenizerFast
            try:
                return maker.from_pretrained(checkpoint.tokenizer_folder or checkpoint.folder, trust_remote_code=False)
            except Exception as error:  # each file format fails in a way of its own
                logger.warning(f"transformers cannot read the tokenizer ({error}), so it is given Whimbrel's.")
        template = templates_of(checkpoint, None).get("default")
        return PreTrainedTokenizerFast(tokenizer_object=self.backend, chat_template=template, **self.special_tokens)
