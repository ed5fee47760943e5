"""What this room hands to a door."""

from collections.abc import Mapping
from dataclasses import dataclass

from whimbrel.core.request import MediaTensors, Prompt


@dataclass(frozen=True)
class PreparedPrompt:
    prompt: Prompt
    tensors: Mapping[str, MediaTensors]  # by digest, for every item of the prompt; shared, so never written to
    text: str | None  # the rendered or given text, with one placeholder an item
