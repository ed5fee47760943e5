"""The tokens that end an answer. Fine-tuning tools often leave the base model's in the configs."""

from contextlib import suppress
from pathlib import Path

from whimbrel.checkpoints.files import read_optional_json
from whimbrel.checkpoints.tokenizer.folder import TokenizerSource

# Each ends a turn in every template that writes it.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>")
# These do only beside a marker of their format. Phi's <|end|> ends a turn, but in Harmony an answer follows it.
_ENDS_BESIDE = {"<|channel|>": ("<|return|>", "<|call|>"), "<|assistant|>": ("<|end|>",)}
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")


def turn_end_ids(tokenizer: TokenizerSource, template: str) -> tuple[int, ...]:
    """What the tokenizer calls an end, and the well-known end of a turn that the chat template writes."""
    named = [tokenizer.special_tokens.get(name) for name in ("eos_token", "eot_token")]
    own_ends = [end for marker, ends in _ENDS_BESIDE.items() if marker in template for end in ends]
    written = [token for token in (*_TURN_ENDS, *own_ends) if token in template]
    return tuple(tokenizer.added_ids[token] for token in (*named, *written) if token in tokenizer.added_ids)


def template_text(folder: Path) -> str:
    """Enough of the chat template to search in. The front end reads it in earnest, and reports its faults."""
    for name in _TEMPLATE_FILES:
        with suppress(OSError):
            return (folder / name).read_text("utf-8", "replace")
    return str(read_optional_json(folder / "tokenizer_config.json").get("chat_template") or "")
