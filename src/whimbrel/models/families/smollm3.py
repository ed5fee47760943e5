"""SmolLM3: a Llama of which some layers have no positions."""

from whimbrel.checkpoints.configs.smollm3 import SmolLM3Config
from whimbrel.models.batch import Batch
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import SelfAttention
from whimbrel.models.layers.rope import NoRotation, Rotation


class SmolLM3(Llama[SmolLM3Config]):
    def __init__(self, builder: LayerBuilder, config: SmolLM3Config) -> None:
        super().__init__(builder, config)
        self.has_rope = config.no_rope_layers[: config.num_hidden_layers]

    def make_attention(self, builder: LayerBuilder, config: SmolLM3Config, index: int) -> SelfAttention:
        bias = config.attention_bias
        return SelfAttention(builder, config, qkv_bias=bias, out_bias=bias, qk_norm=False, window=config.window(index))

    def rotations(self, batch: Batch) -> list[Rotation]:
        rotate = self.rope(batch.positions)
        return [rotate if has_rope else NoRotation(self.ops) for has_rope in self.has_rope]
