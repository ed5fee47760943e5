"""Give a model a smaller one that guesses its tokens."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from whimbrel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from whimbrel.core.errors import StartupError

_MAX_PADDING = 1024  # rows by which two models of one tokenizer may differ


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, Any]] = {}


class _TokenizerFile(Struct):
    model: _Model


def with_draft(model: Checkpoint, name: str, with_weights: bool = True) -> Checkpoint:
    """Raises StartupError."""
    try:
        draft = open_checkpoint(name, None, with_weights)
    except StartupError as error:
        raise StartupError(f"--draft-model cannot be used: {error}") from None
    _check(model, draft, name)
    return replace(model, draft=draft)


def _check(model: Checkpoint, draft: Checkpoint, name: str) -> None:
    """Added tokens may differ, as between a base model and a tuned one: that costs only hits."""
    for checkpoint, role in ((model, "the model"), (draft, name)):
        if checkpoint.task != "generate":
            raise StartupError(f"--draft-model is for models that generate text, and {role} does not.")
    advice = "Choose a small model of the same family."
    sizes = draft.text_config.vocab_size, model.text_config.vocab_size
    if abs(sizes[0] - sizes[1]) > _MAX_PADDING:
        raise StartupError(
            f"--draft-model {name} has another vocabulary: {sizes[0]:,} tokens, and the model {sizes[1]:,}. {advice}"
        )
    if not (model.has_tokenizer and draft.has_tokenizer):
        return
    own, theirs = _ordinary_tokens(model), _ordinary_tokens(draft)
    if differing := [id_ for id_, token in own.items() if theirs.get(id_, token) != token]:
        id_ = min(differing)
        raise StartupError(
            f"--draft-model {name} has another vocabulary: its token {id_} is {theirs[id_]!r:.40}, "
            f"and the model's is {own[id_]!r:.40}. {advice}"
        )


def _ordinary_tokens(checkpoint: Checkpoint) -> dict[int, str]:
    source = checkpoint.read_tokenizer()
    vocab = msgspec.json.decode(source.json, type=_TokenizerFile).model.vocab
    pairs = vocab.items() if isinstance(vocab, dict) else ((token, id_) for id_, (token, _) in enumerate(vocab))
    return {id_: token for token, id_ in pairs if token not in source.added_ids}
