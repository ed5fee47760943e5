"""What a family implements to take media.

The builder renders the chat template, which writes one *placeholder* for each media part. Each item is then

1. decoded (upright RGB pixels, mono samples, or a `Clip` that decodes frames on demand),
2. turned by `image`, `audio` or `video` into a `ProcessedItem`, alone and knowing nothing of the prompt,
   so that the result can be cached under a digest of its content and its options,
3. adjusted by `place` to where it stands, and spliced in at its placeholder.

Each page of a file is an item of its own. Last, `finish` sees the whole prompt. Methods run on several threads at once,
so they keep no state. They raise `RequestError` for an item that the family cannot take.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.section import SectionT, read_section
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.tokens import TextEncoder

if TYPE_CHECKING:
    from whimbrel.prompts.media.clips import Clip

# Where transformers has kept the settings of each modality: a section of one file today, and before that, files.
_PROCESSOR_FILE = "processor_config.json"
_LAYOUTS: dict[Modality, tuple[str, tuple[str, ...]]] = {
    "image": ("image_processor", ("preprocessor_config.json",)),
    "video": ("video_processor", ("video_preprocessor_config.json", "preprocessor_config.json")),
    "audio": ("feature_extractor", ("preprocessor_config.json",)),
}

Options: TypeAlias = Mapping[str, Any]
"""All that may shape an item besides its content; it is part of the digest. A key is absent unless it was set.

- image: `detail` ("low": spend as few tokens as the model allows) and `max_image_tokens` (most rows for the image)
- video: `fps` and `max_frames`
- and the family's own `Processor.accepted_kwargs` for that modality.
"""


@dataclass(frozen=True)
class ProcessedItem:
    token_ids: list[int]  # take the placeholder's place, and become the span of the `MediaItem`
    tensors: MediaTensors  # for the tower; keep them small (uint8 pixels), as they are cached and sent to workers
    placeholder_id: int  # the tokens that have this id take the tower's rows
    num_rows: int
    # Text just outside the span. It is tokenized together with its neighbours, as transformers does it,
    # so `token_ids` should run from the item's first special token to its last, and the rest go here.
    text_before: str = ""
    text_after: str = ""
    notes: Mapping[str, Any] = field(default_factory=dict)  # for `place` and `finish`: a grid, seconds a frame

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values()) + 36 * len(self.token_ids)  # a slot and an int


def max_image_tokens(options: Options, fewest: int) -> int | None:
    """The request's cap on an image, if it has one. `fewest` is what the family needs for any image."""
    if (most := options.get("max_image_tokens")) is not None and most < fewest:
        raise RequestError(f"An image takes {fewest} tokens or more, but max_image_tokens is {most}.")
    return most


class Processor:
    placeholders: Mapping[Modality, str]
    """What stands for one item in rendered text and in raw prompts; any text, not necessarily one token.

    If the chat template does not write it for a `{"type": modality}` part, it is passed to the template as text.
    """

    reserved: Sequence[str] = ()
    """Markers that a user must not be able to type, besides the placeholders and the tokenizer's special tokens."""

    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {}
    """The family's `mm_processor_kwargs`, each with a parser such as those of `core.settings`.

    A parser returns plain data or raises ValueError("must be ..."). It must bound whatever costs memory.
    """

    template_kwargs: ClassVar[Mapping[str, Any]] = {}
    """Variables for the chat template, which a request's `chat_template_kwargs` override."""

    sample_rate = 16000  # of the samples that `audio` gets
    default_fps = 1.0
    default_max_frames = 32

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        """Raise `StartupError` if the checkpoint lacks something. `text.encode` and `text.token_id` give ids."""
        self.checkpoint = checkpoint
        self.text = text

    def config_for(self, modality: Modality, kind: type[SectionT]) -> SectionT:
        """The settings of transformers' processor for that modality, from its newer file or its older ones."""
        section, files = _LAYOUTS[modality]
        if (values := self.checkpoint.read(_PROCESSOR_FILE).get(section)) and isinstance(values, dict):
            return read_section(kind, values, f"{section} in {self.checkpoint.path_of(_PROCESSOR_FILE)}")
        for name in files:
            if values := self.checkpoint.read(name):
                return read_section(kind, values, self.checkpoint.path_of(name))
        raise StartupError(
            f"{self.checkpoint.folder} has no {files[-1]}, nor {section} in {_PROCESSOR_FILE}; "
            "copy these files from the original model."
        )

    def image(self, image: Image, options: Options) -> ProcessedItem:
        """`image` is upright and RGB, of any size from 1x1."""
        raise NotImplementedError

    def fewest_image_tokens(self, options: Options) -> int:
        """No image takes fewer. By this, a prompt with far too many is refused before any is decoded."""
        return 1

    def split_audio(self, samples: np.ndarray) -> list[np.ndarray]:
        """A recording in the pieces that `audio` takes. They stand in a row, as if each had been sent as a part."""
        return [samples]

    def audio(self, samples: np.ndarray, options: Options) -> ProcessedItem:
        """`samples` is float32 [n], mono, at `sample_rate`; n may be as small as 1."""
        raise NotImplementedError

    def video(self, clip: "Clip", options: Options) -> ProcessedItem:
        """Loop over `clip.frames_at(self.frame_times(clip, options))`, and shrink each frame as it comes.

        There is at least one frame, and there may be fewer than were asked for.
        """
        raise NotImplementedError

    def frame_times(self, clip: "Clip", options: Options) -> Sequence[float]:
        """Seconds, evenly spread from the first frame to the last."""
        wanted = round(clip.duration * options.get("fps", self.default_fps))
        count = max(1, min(wanted, options.get("max_frames", self.default_max_frames)))
        return np.linspace(0, clip.times[-1], count).tolist()

    def place(self, item: ProcessedItem, modality: Modality, index: int) -> ProcessedItem:
        """Adapt the tokens or text, never the tensors, to the item being the `index`th (from 0) of its modality."""
        return item

    def finish_chat(self, text: str, messages: Sequence[Mapping[str, Any]], starts_answer: bool) -> str:
        """Amend what the chat template wrote, where the family's own code does. Each content is a list of parts."""
        return text

    def finish(self, prepared: PreparedPrompt, items: Sequence[ProcessedItem]) -> PreparedPrompt:
        """Set positions or spans, or merge items. `items[i]` made `prepared.prompt.media[i]`; there may be none.

        An item made here needs a digest of its own, such as the SHA-256 of its parts' digests, and its tensors.
        """
        return prepared
