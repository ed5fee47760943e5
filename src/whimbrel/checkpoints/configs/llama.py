"""Llama, whose keys and defaults most decoders share."""

from whimbrel.checkpoints.configs.decoder import DecoderConfig
from whimbrel.checkpoints.configs.rope import RopeConfig, with_rope_parameters
from whimbrel.checkpoints.configs.section import Activation, Values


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
