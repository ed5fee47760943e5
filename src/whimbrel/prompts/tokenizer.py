"""Load a checkpoint's tokenizer."""

from pathlib import Path
from typing import Any

from whimbrel.core.checkpoint import Checkpoint
from whimbrel.core.errors import StartupError

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """transformers' tokenizer, or None if the folder has no vocabulary."""
    if not any(Path(checkpoint.folder, name).exists() for name in _VOCABULARIES):
        return None
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # A family that transformers lacks names a class of its own, whose code is never run.
    maker = AutoTokenizer if checkpoint.family.in_transformers else PreTrainedTokenizerFast
    try:
        return maker.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # each file format fails in a way of its own
        raise StartupError(
            f"The tokenizer in {checkpoint.folder} cannot be read ({error}); download it again."
        ) from None
