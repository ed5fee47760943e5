"""ModernBERT: norms first, rotary positions, a gated MLP, and a window in two layers of three."""

import numpy as np

from whimbrel.checkpoints.configs.encoder import ModernBertConfig
from whimbrel.models.layers.basic import LayerNorm
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.rope import Rope
from whimbrel.models.text_encoder import EncoderBatch, TextEncoder
from whimbrel.ops.interface import Tensor


class ModernBert(TextEncoder):
    def __init__(self, builder: LayerBuilder, config: ModernBertConfig, has_classifier: bool) -> None:
        super().__init__(builder, config)
        width, ropes = config.hidden_size, config.rope_parameters
        body = builder if builder.has("final_norm.weight") else builder / "model"
        self.reach = config.local_attention // 2
        self.tok_embeddings = body.embedding("embeddings.tok_embeddings", config.vocab_size, width)
        self.norm = _layer_norm(body, "embeddings.norm", config)
        self.full_rope = Rope.from_config(self.ops, ropes.full_attention, config.head_dim)
        self.sliding_rope = Rope.from_config(self.ops, ropes.sliding_attention, config.head_dim)
        self.layers = [ModernBertLayer(body / "layers" / i, config, i) for i in range(config.num_hidden_layers)]
        self.final_norm = _layer_norm(body, "final_norm", config)
        if has_classifier:
            head = builder.unquantized()
            self.dense = head.linear("head.dense", width, width, config.classifier_bias, config.classifier_activation)
            self.head_norm = _layer_norm(head, "head.norm", config)
            self.classifier = head.linear("classifier", width, 1, bias=True)
        for unused in ("head.", "decoder.", "classifier."):
            builder.weights.ignore(prefix=unused)

    def forward(self, batch: EncoderBatch) -> Tensor:
        ops = self.ops
        hidden = self.norm(self.tok_embeddings(batch.token_ids))
        full = self.full_rope(batch.positions), batch.key_ranges
        sliding = self.sliding_rope(batch.positions), batch.near_ranges
        for layer in self.layers:
            rotate, ranges = sliding if layer.is_sliding else full
            normed = layer.attn_norm(hidden) if layer.attn_norm else hidden
            queries, keys, values = ops.split(layer.Wqkv(normed), [self.num_heads * self.head_dim] * 3)
            hidden = hidden + layer.attn_Wo(self.attend(rotate(queries), rotate(keys), values, batch, ranges))
            if layer is self.layers[-1]:  # past the last attention, no token matters to another
                hidden = ops.take_rows(hidden, batch.wanted_rows)
            hidden = hidden + layer.mlp_Wo(layer.Wi(layer.mlp_norm(hidden)))
        return self.final_norm(hidden)

    def classify(self, pooled: Tensor) -> Tensor:
        return self.classifier(self.head_norm(self.dense(pooled)))


class ModernBertLayer:
    def __init__(self, builder: LayerBuilder, config: ModernBertConfig, index: int) -> None:
        width, inner_width = config.hidden_size, config.intermediate_size
        self.is_sliding = config.layer_types[index] == "sliding_attention"
        self.attn_norm = _layer_norm(builder, "attn_norm", config) if index else None
        self.Wqkv = builder.linear("attn.Wqkv", width, 3 * width, config.attention_bias)
        self.attn_Wo = builder.linear("attn.Wo", width, width, config.attention_bias)
        self.mlp_norm = _layer_norm(builder, "mlp_norm", config)
        gate, up = builder.matrix("mlp.Wi.weight", 2 * inner_width, width).split_rows(2)
        bias = builder.array("mlp.Wi.bias", 2 * inner_width) if config.mlp_bias else None
        self.Wi = builder.linear_of(up, bias, config.hidden_activation, gate)
        self.mlp_Wo = builder.linear("mlp.Wo", inner_width, width, config.mlp_bias)


def _layer_norm(builder: LayerBuilder, name: str, config: ModernBertConfig) -> LayerNorm:
    width, eps = config.hidden_size, config.norm_eps
    if config.norm_bias:
        return builder.layer_norm(name, width, eps)
    no_bias = builder.ops.upload(np.zeros((1, width), np.float32))
    return LayerNorm(builder.ops, builder.row(f"{name}.weight", width), no_bias, eps)
