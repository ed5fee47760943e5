"""Nemotron-H, and the Nemotron 2 and 3 that share its layers."""

from typing import Any, Literal

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.recurrent import KeyDim, Mamba2Shape, Taps, require_no_step_limit, with_layer_types
from whimbrel.checkpoints.configs.section import Count, NotNegative, Positive, Values, renamed

_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLD_KEYS = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
    "head_dim": "attention_head_dim",
    "layers_block_type": "layer_types",
}
_LayerType = Literal["linear_attention", "full_attention", "mlp", "moe"]


class NemotronHConfig(LlamaConfig, frozen=True):
    """Each layer is of one kind only, and their list decides how many there are."""

    vocab_size: Count = 131072
    intermediate_size: Count = 21504
    num_key_value_heads: Count = 8
    head_dim: Count = 128
    max_position_embeddings: Count = 4096
    rms_norm_eps: NotNegative = 1e-5
    layer_types: tuple[_LayerType, ...] = ()
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: KeyDim = 128
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: Any = None
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        values = renamed(values, **_OLD_KEYS)
        kinds = values.get("layers_block_type") or values.get("hybrid_override_pattern") or "ME*-"
        if isinstance(kinds, str):
            kinds = [_LETTERS.get(letter, letter) for letter in kinds]
        values = with_layer_types(values, kinds) | {"rms_norm_eps": values.get("layer_norm_epsilon")}
        return super().upgraded(values | {"num_hidden_layers": len(kinds) if isinstance(kinds, list) else None})

    def check(self) -> None:
        super().check()
        self.require_multiple("mamba_num_heads", of="n_groups")
        require_no_step_limit(self, self.time_step_limit)
        self.require_multiple("n_routed_experts", of="n_group")
        self.require_at_most("topk_group", "n_group")
        num_candidates = self.n_routed_experts // self.n_group * self.topk_group
        self.require(self.num_experts_per_tok <= num_candidates, "num_experts_per_tok", "is more than there are")

    @property
    def mamba(self) -> Mamba2Shape:
        heads = self.mamba_num_heads, self.mamba_head_dim, self.n_groups
        return Mamba2Shape(*heads, self.ssm_state_size, self.conv_kernel, self.use_conv_bias, self.use_bias)
