"""SmolLM3."""

from typing import Any

from whimbrel.checkpoints.configs.llama import WindowedConfig
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import DERIVED, Count, Depth, Index, Values


class SmolLM3Config(WindowedConfig, frozen=True):
    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: Depth = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    eos_token_id: Any = 128001
    rope_parameters: RopeConfig = RopeConfig(rope_theta=2e6)
    use_sliding_window: bool = False
    sliding_window: Index | None = None
    no_rope_layer_interval: Count = 4
    no_rope_layers: tuple[bool, ...] = DERIVED  # despite its name, true where a layer has RoPE

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers and layer < len(self.no_rope_layers):
            return self.no_rope_layers[layer]
        return (layer + 1) % self.no_rope_layer_interval != 0

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and bool(self.sliding_window) and not self.has_rope(layer)

    def derived(self) -> Values:
        return super().derived() | {"no_rope_layers": tuple(map(self.has_rope, range(self.num_hidden_layers)))}

    def check(self) -> None:
        super().check()
        self.require_each_layer("no_rope_layers")
