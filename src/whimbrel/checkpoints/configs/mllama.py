"""Mllama (Llama 3.2 Vision)."""

from typing import Any

from whimbrel.checkpoints.configs.decoder import MultimodalConfig
from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import Activation, Count, Depth, Index, NotNegative, Section, Values, renamed

_ASPECT_RATIOS = ((1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (3, 1), (4, 1))


class MllamaTextConfig(LlamaConfig, frozen=True):
    vocab_size: Count = 128256
    intermediate_size: Count = 14336
    num_hidden_layers: Depth = 40
    num_key_value_heads: Count = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: NotNegative = 1e-5
    rope_parameters: RopeConfig = RopeConfig(rope_theta=5e5)
    eos_token_id: Any = 128001
    cross_attention_layers: tuple[Index, ...] = (3, 8, 13, 18, 23, 28, 33, 38)


class MllamaVisionConfig(Section, frozen=True):
    hidden_size: Count = 1280
    hidden_act: Activation = "gelu"
    intermediate_size: Count = 5120
    num_hidden_layers: Depth = 32
    num_global_layers: Depth = 8
    attention_heads: Count = 16
    num_channels: Count = 3
    image_size: Count = 448
    patch_size: Count = 14
    norm_eps: NotNegative = 1e-5
    max_num_tiles: Count = 4
    supported_aspect_ratios: tuple[tuple[Count, ...], ...] = _ASPECT_RATIOS
    intermediate_layers_indices: tuple[Index, ...] = (3, 7, 15, 23, 30)
    vision_output_dim: Count = 7680

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return renamed(values, attention_heads="num_attention_heads")

    def check(self) -> None:
        self.require_multiple("hidden_size", of="attention_heads")
        self.require_multiple("image_size", of="patch_size")
        shapes, max_tiles = self.supported_aspect_ratios, self.max_num_tiles
        fit = shapes and all(len(shape) == 2 and shape[0] * shape[1] <= max_tiles for shape in shapes)
        self.require(fit, "supported_aspect_ratios", f"must be pairs within max_num_tiles ({max_tiles})")
        kept, depth = self.intermediate_layers_indices, self.num_hidden_layers
        self.require(kept and max(kept) < depth, "intermediate_layers_indices", f"must be some of the {depth} layers")
        width = (1 + len(kept)) * self.hidden_size
        self.require(self.vision_output_dim == width, "vision_output_dim", f"must be {width} with these layers")


class MllamaConfig(MultimodalConfig, frozen=True):
    text_config: MllamaTextConfig = MllamaTextConfig()
    vision_config: MllamaVisionConfig | None = None
