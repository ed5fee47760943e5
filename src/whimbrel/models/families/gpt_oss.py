"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

import numpy as np

from whimbrel.checkpoints.configs.gpt_oss import GptOssConfig
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import FeedForward, SelfAttention
from whimbrel.models.layers.moe import SoftmaxRouter, SparseMLP
from whimbrel.models.layers.names import ExpertMatrices, TransposedExperts, find_experts
from whimbrel.ops.interface import ClampedGate


class GptOss(Llama[GptOssConfig]):
    def __init__(self, builder: LayerBuilder, config: GptOssConfig) -> None:
        self.float_experts = TransposedExperts()
        super().__init__(builder, config)
        del self.float_experts  # so that what it holds is freed when loading ends

    def make_attention(self, builder: LayerBuilder, config: GptOssConfig, index: int) -> SelfAttention:
        bias, window = config.attention_bias, config.window(index)
        return SelfAttention(
            builder, config, qkv_bias=bias, out_bias=bias, qk_norm=False, window=window, has_sinks=True
        )

    def make_mlp(self, builder: LayerBuilder, config: GptOssConfig, index: int) -> FeedForward:
        width, count = config.hidden_size, config.num_local_experts
        router = SoftmaxRouter(builder, "router", width, count, config.num_experts_per_tok, bias=True)
        matrices = self.expert_matrices(builder, count, width, config.intermediate_size)
        clamped = ClampedGate(
            config.swiglu_limit, *_biases(builder / "experts", count, width, config.intermediate_size)
        )
        return SparseMLP(router, builder.experts(*matrices, "quick_gelu", clamped))

    def expert_matrices(self, builder: LayerBuilder, count: int, width: int, inner_width: int) -> ExpertMatrices:
        """The gate has the even outputs of `gate_up_proj`, and up has the odd ones. A GGUF has them apart."""
        if builder.has("experts.gate_proj.weight"):
            return find_experts(builder, count, width, inner_width)
        even, odd = range(0, 2 * inner_width, 2), range(1, 2 * inner_width, 2)
        if not builder.has("experts.gate_up_proj_blocks"):
            return self.float_experts.matrices(builder, count, width, even, odd)
        fused = builder.expert_matrices("experts.gate_up_proj", count, 2 * inner_width, width)  # MXFP4, outputs first
        gates, ups = ([matrix.take_rows(np.array(rows)) for matrix in fused] for rows in (even, odd))
        return ExpertMatrices(gates, ups, builder.expert_matrices("experts.down_proj", count, width, inner_width))


def _biases(builder: LayerBuilder, count: int, width: int, inner_width: int) -> tuple[np.ndarray, np.ndarray]:
    if builder.has("gate_proj.bias"):
        gates, ups = (builder.array(f"{name}.bias", count, inner_width) for name in ("gate_proj", "up_proj"))
        return np.hstack([gates, ups]), builder.array("down_proj.bias", count, width)
    fused = builder.array("gate_up_proj_bias", count, 2 * inner_width)
    return np.hstack([fused[:, 0::2], fused[:, 1::2]]), builder.array("down_proj_bias", count, width)
