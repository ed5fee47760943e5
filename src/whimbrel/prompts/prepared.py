"""What this package hands to its callers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from whimbrel.core.request import MediaTensors, Prompt


@dataclass(frozen=True)
class Truncation:
    """What was left out of a prompt at its request's wish. Replies show it as it is."""

    messages: int
    tokens: int | None  # None if the prompt was far too long to count


@dataclass(frozen=True)
class PreparedPrompt:
    prompt: Prompt
    tensors: Mapping[str, MediaTensors] = field(repr=False)  # by digest, for each item; shared, so never written to
    text: str | None  # the rendered or given text, with one placeholder an item
    truncation: Truncation | None = None
