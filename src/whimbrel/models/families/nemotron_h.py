"""Nemotron-H, 2 and 3. A layer is Mamba2, attention without positions, an MLP or experts, and never two of them."""

from whimbrel.checkpoints.configs.nemotron_h import NemotronHConfig
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.models.batch import Batch
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, Mixer, SelfAttention
from whimbrel.models.layers.moe import SigmoidRouter
from whimbrel.models.layers.recurrent import Mamba2
from whimbrel.models.layers.rope import NoRotation, Rotation
from whimbrel.ops.interface import SigmoidRouting, Tensor


class MixingLayer(DecoderLayer):
    def __init__(self, builder: LayerBuilder, config: NemotronHConfig, mixer: Mixer) -> None:
        self.self_attn = mixer
        self.input_layernorm = builder.rms_norm("norm", config.hidden_size, config.rms_norm_eps)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden


class FeedForwardLayer(DecoderLayer):
    def __init__(self, builder: LayerBuilder, config: NemotronHConfig, mlp: FeedForward) -> None:
        self.mlp = mlp
        self.post_attention_layernorm = builder.rms_norm("norm", config.hidden_size, config.rms_norm_eps)

    def attend(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        return hidden


class UngatedMLP:
    def __init__(self, builder: LayerBuilder, config: NemotronHConfig, inner_width: int) -> None:
        inner = builder.shard(inner_width)
        self.up_proj = builder.linear("up_proj", config.hidden_size, inner, activation=config.mlp_hidden_act)
        self.down_proj = builder.linear("down_proj", inner, config.hidden_size)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(hidden))


class LatentExperts:
    """In the larger models, the chosen experts work on a narrower projection of the token."""

    def __init__(self, builder: LayerBuilder, config: NemotronHConfig) -> None:
        width, count, inner_width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
        top_k, scale = config.num_experts_per_tok, config.routed_scaling_factor
        routing = SigmoidRouting(top_k, config.norm_topk_prob, scale, config.n_group, config.topk_group)
        bias = builder.row("gate.e_score_correction_bias", count)
        self.router = SigmoidRouter(builder, "gate", width, count, routing, bias)
        latent = config.moe_latent_size
        self.narrow = builder.linear("fc1_latent_proj", width, latent) if latent else None
        self.widen = builder.linear("fc2_latent_proj", latent, width) if latent else None
        ups = _expert_matrices(builder, "up_proj", "fc1", count, inner_width, latent or width)
        downs = _expert_matrices(builder, "down_proj", "fc2", count, latent or width, inner_width)
        self.experts = builder.experts([], ups, downs, config.mlp_hidden_act)
        self.shared = UngatedMLP(builder / "shared_experts", config, config.moe_shared_expert_intermediate_size)

    def __call__(self, hidden: Tensor) -> Tensor:
        routed = self.experts(self.narrow(hidden) if self.narrow else hidden, *self.router(hidden))
        return (self.widen(routed) if self.widen else routed) + self.shared(hidden)


def _expert_matrices(builder: LayerBuilder, name: str, name_in_mlx: str, count: int, *shape: int) -> list[Matrix]:
    for stack in (f"experts.{name}", f"switch_mlp.{name_in_mlx}.weight"):
        if builder.has(stack):
            return builder.expert_matrices(stack, count, *shape)
    return [builder.matrix(f"experts.{index}.{name}.weight", *shape) for index in range(count)]


class NemotronH(Llama[NemotronHConfig]):
    embedding_name, norm_name = "embeddings", "norm_f"

    def __init__(self, builder: LayerBuilder, config: NemotronHConfig) -> None:
        super().__init__(builder, config, body="backbone")
        builder.weights.ignore(prefix="mtp.")  # the block that guesses further tokens

    def make_layer(self, builder: LayerBuilder, config: NemotronHConfig, index: int) -> DecoderLayer:
        kind, mixer = config.layer_types[index], builder / "mixer"
        if kind == "linear_attention":
            return MixingLayer(builder, config, Mamba2(mixer, config.hidden_size, config.mamba, config.rms_norm_eps))
        if kind == "full_attention":
            attention = SelfAttention(mixer, config, qkv_bias=False, out_bias=False, qk_norm=False)
            return MixingLayer(builder, config, attention)
        if kind == "mlp":
            return FeedForwardLayer(builder, config, UngatedMLP(mixer, config, config.intermediate_size))
        return FeedForwardLayer(builder, config, LatentExperts(mixer, config))

    def rotations(self, batch: Batch) -> list[Rotation]:
        return [NoRotation(self.ops)] * len(self.layers)
