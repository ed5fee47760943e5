"""Llama, whose keys and defaults most decoders share."""

from whimbrel.checkpoints.configs.decoder import DecoderConfig, LayerType
from whimbrel.checkpoints.configs.rope import RopeConfig, with_rope_parameters
from whimbrel.checkpoints.configs.section import DERIVED, Activation, Index, Values


class LlamaConfig(DecoderConfig, frozen=True):
    """A subclass sets its default theta as `rope_parameters: RopeConfig = RopeConfig(rope_theta=...)`."""

    hidden_act: Activation = "silu"
    mlp_bias: bool = False
    rope_parameters: RopeConfig = RopeConfig()

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        values = super().upgraded(values)
        if values.get("max_position_embeddings") is None:
            values = values | {"max_position_embeddings": cls.default("max_position_embeddings")}
        return with_rope_parameters(values, cls.default("rope_parameters"))

    def check(self) -> None:
        super().check()
        self.require(not self.mlp_bias, "mlp_bias", "is not supported")
        self.rope_parameters.check_fits(self.head_dim)


class WindowedConfig(LlamaConfig, frozen=True):
    """Some of its layers, or all, see only a window."""

    sliding_window: Index | None = 4096
    layer_types: tuple[LayerType, ...] = DERIVED

    def slides(self, layer: int) -> bool:
        """For a file that has no `layer_types`."""
        return bool(self.sliding_window)

    def derived(self) -> Values:
        kinds = ("sliding_attention" if self.slides(i) else "full_attention" for i in range(self.num_hidden_layers))
        return super().derived() | {"layer_types": tuple(kinds)}

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
