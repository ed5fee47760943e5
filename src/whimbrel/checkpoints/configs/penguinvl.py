"""PenguinVL, which transformers lacks. The decoder's keys stand at the top."""

from typing import Literal

from whimbrel.checkpoints.configs.qwen import Qwen3Config
from whimbrel.checkpoints.configs.section import Count, Values

# The encoder that the published checkpoints name in place of describing it. Its tensors must have these shapes.
_PUBLISHED_ENCODER = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
}


class PenguinEncoderConfig(Qwen3Config, frozen=True):
    num_channels: Count = 3
    patch_size: Count = 14

    def check(self) -> None:
        super().check()
        self.require(not self.use_sliding_window, "use_sliding_window", "this encoder is not published with")


class PenguinVLConfig(Qwen3Config, frozen=True, kw_only=True):
    vision_encoder_config: PenguinEncoderConfig
    vision_projector_type: Literal["mlp2x_gelu"] = "mlp2x_gelu"

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """A trainer leaves the path of its own copy of the encoder, so only the name's end counts."""
        name = str(values.get("vision_encoder")).rstrip("/").lower()
        if values.get("vision_encoder_config") is None and name.endswith("penguin-encoder"):
            values = values | {"vision_encoder_config": _PUBLISHED_ENCODER}
        return super().upgraded(values)
