"""Nomic's encoder: BERT's order of norms, with rotary positions and a gated MLP."""

from whimbrel.checkpoints.configs.encoder import NomicBertConfig
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.rope import Rope
from whimbrel.models.text_encoder import EncoderBatch, TextEncoder
from whimbrel.ops.interface import Tensor


class NomicBert(TextEncoder):
    def __init__(self, builder: LayerBuilder, config: NomicBertConfig, has_classifier: bool) -> None:
        super().__init__(builder, config)
        probe, width = "emb_ln.weight", config.hidden_size
        body = builder if builder.has(probe) else find_module(builder, probe, "bert", "nomic_bert")
        self.word_embeddings = body.embedding("embeddings.word_embeddings", config.vocab_size, width)
        types = body.array("embeddings.token_type_embeddings.weight", config.type_vocab_size, width)
        self.first_type = self.ops.upload(types[:1])
        self.emb_ln = body.layer_norm("emb_ln", width, config.layer_norm_eps)
        self.rope = Rope.from_config(self.ops, config.rope_parameters, config.head_dim)
        self.layers = [NomicLayer(body / "encoder.layers" / i, config) for i in range(config.num_hidden_layers)]
        for unused in ("cls.", f"{body.prefix}pooler."):
            builder.weights.ignore(prefix=unused)

    def forward(self, batch: EncoderBatch) -> Tensor:
        hidden = self.emb_ln(self.word_embeddings(batch.token_ids) + self.first_type)
        rotate = self.rope(batch.positions)
        for layer in self.layers:
            queries, keys, values = self.ops.split(layer.Wqkv(hidden), [self.num_heads * self.head_dim] * 3)
            mixed = self.attend(rotate(queries), rotate(keys), values, batch, batch.key_ranges)
            hidden = layer.norm1(hidden + layer.out_proj(mixed))
            hidden = layer.norm2(hidden + layer.fc2(layer.fc1(hidden)))
        return self.ops.take_rows(hidden, batch.wanted_rows)


class NomicLayer:
    def __init__(self, builder: LayerBuilder, config: NomicBertConfig) -> None:
        width, inner_width = config.hidden_size, config.intermediate_size
        self.Wqkv = builder.linear("attn.Wqkv", width, 3 * width)
        self.out_proj = builder.linear("attn.out_proj", width, width)
        self.norm1 = builder.layer_norm("norm1", width, config.layer_norm_eps)
        self.fc1 = builder.gated_linear("mlp.fc12", "mlp.fc11", width, inner_width, config.hidden_act)
        self.fc2 = builder.linear("mlp.fc2", inner_width, width)
        self.norm2 = builder.layer_norm("norm2", width, config.layer_norm_eps)
