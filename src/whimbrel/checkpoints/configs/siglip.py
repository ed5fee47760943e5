"""The SigLIP vision transformer."""

from whimbrel.checkpoints.configs.section import Activation, Count, Depth, NotNegative, Section


class SiglipConfig(Section, frozen=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 12
    num_channels: Count = 3
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: Activation = "gelu_tanh"
    layer_norm_eps: NotNegative = 1e-6

    def check(self) -> None:
        self.require_multiple("hidden_size", of="num_attention_heads")
        self.require(self.patch_size <= self.image_size, "patch_size", "is more than image_size")
