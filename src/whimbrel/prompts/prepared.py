"""What this package hands to its callers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from whimbrel.core.request import MediaTensors, Prompt


@dataclass(frozen=True)
class PreparedPrompt:
    prompt: Prompt
    tensors: Mapping[str, MediaTensors] = field(repr=False)  # by digest, for each item; shared, so never written to
    text: str | None  # the rendered or given text, with one placeholder an item
