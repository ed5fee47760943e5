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


class CheckpointTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        source = checkpoint.read_tokenizer()
        self.special_tokens = source.special_tokens
        try:
            self.backend = Tokenizer.from_buffer(source.json)
        except Exception as error:  # the library has no class of its own for this
            raise StartupError(
                f"The tokenizer.json of {checkpoint.folder} cannot be read ({error}); download or copy it again."
            ) from None

    @cached_property
    def in_transformers(self) -> Any:
        """For `LLM.get_tokenizer()`. Where transformers cannot read the files itself, it is given ours."""
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedTokenizerFast

        # A family that transformers lacks names a class of its own, whose code is never run.
        maker = AutoTokenizer if self._checkpoint.config["model_type"] in CONFIG_MAPPING else PreTrainedTokenizerFast
        try:
            return maker.from_pretrained(self._checkpoint.folder, trust_remote_code=False)
        except Exception as error:  # each file format fails in a way of its own
            logger.warning(f"transformers cannot read the tokenizer ({error}), so it is given Whimbrel's.")
        template = find_templates(Path(self._checkpoint.folder), None).get("default")
        return PreTrainedTokenizerFast(tokenizer_object=self.backend, chat_template=template, **self.special_tokens)
