"""Granite 4."""

from typing import Any, Literal

from whimbrel.checkpoints.configs.granite import GraniteMoeConfig
from whimbrel.checkpoints.configs.recurrent import KeyDim, Mamba2Shape, Taps, require_no_step_limit, with_layer_types
from whimbrel.checkpoints.configs.section import DERIVED, Count, Index, Values


class GraniteHybridConfig(GraniteMoeConfig, frozen=True):
    """A dense model has no experts, and its MLP is the shared one."""

    num_local_experts: Index = 8
    num_experts_per_tok: Index = 2
    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = DERIVED
    mamba_n_heads: Count = 128
    mamba_d_head: Count = DERIVED
    mamba_expand: Count = 2
    mamba_n_groups: Count = 1
    mamba_d_state: KeyDim = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: Any = None

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        values = with_layer_types(values, values.get("layer_types") or values.get("layers_block_type"))
        if values.get("mamba_d_head") == "auto":
            values = values | {"mamba_d_head": None}
        if values.get("num_local_experts") == 0:
            values = values | {"num_experts_per_tok": 0}
        return super().upgraded(values)

    def derived(self) -> Values:
        head_dim = max(self.mamba_expand * self.hidden_size // self.mamba_n_heads, 1)
        kinds = ("linear_attention",) * self.num_hidden_layers
        return super().derived() | {"mamba_d_head": head_dim, "layer_types": kinds}

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")
        self.require(self.num_experts_per_tok or not self.num_local_experts, "num_experts_per_tok", "must be 1 or more")
        self.require_multiple("mamba_n_heads", of="mamba_n_groups")
        self.require(self.hidden_act == "silu", "hidden_act", "is not supported; it must be silu")
        require_no_step_limit(self, self.time_step_limit)

    @property
    def mamba(self) -> Mamba2Shape:
        heads = self.mamba_n_heads, self.mamba_d_head, self.mamba_n_groups
        return Mamba2Shape(*heads, self.mamba_d_state, self.mamba_d_conv, self.mamba_conv_bias, self.mamba_proj_bias)
