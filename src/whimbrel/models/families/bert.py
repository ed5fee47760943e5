"""BERT, and RoBERTa and XLM-RoBERTa, which count positions from 2 and name their classifier otherwise."""

from whimbrel.checkpoints.configs.encoder import BertConfig
from whimbrel.models.layers.basic import LayerNorm, Linear
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.names import find_module
from whimbrel.models.text_encoder import EncoderBatch, TextEncoder
from whimbrel.ops.interface import Tensor


class Bert(TextEncoder):
    def __init__(self, builder: LayerBuilder, config: BertConfig, has_classifier: bool) -> None:
        super().__init__(builder, config)
        probe, width = "embeddings.word_embeddings.weight", config.hidden_size
        body = builder if builder.has(probe) else find_module(builder, probe, "bert", "roberta")
        embeddings = body / "embeddings"
        self.word_embeddings = embeddings.embedding("word_embeddings", config.vocab_size, width)
        positions = embeddings.array("position_embeddings.weight", config.max_position_embeddings, width)
        self.position_embeddings = self.ops.upload(positions[config.first_position :])
        self.max_positions -= config.first_position
        self.num_token_types = config.type_vocab_size
        types = embeddings.array("token_type_embeddings.weight", config.type_vocab_size, width)
        self.token_type_embeddings = self.ops.upload(types)
        self.norm = _layer_norm(embeddings, config)
        self.layers = [BertLayer(body / "encoder.layer" / i, config) for i in range(config.num_hidden_layers)]
        if has_classifier:
            self.pooler, self.classifier = _classifier(builder.unquantized(), body.unquantized(), width)
        for unused in (
            "cls.",
            "lm_head.",
            "classifier.",
            f"{body.prefix}pooler.",
            f"{embeddings.prefix}token_type_ids",
        ):
            builder.weights.ignore(prefix=unused)

    def forward(self, batch: EncoderBatch) -> Tensor:
        ops = self.ops
        hidden = self.word_embeddings(batch.token_ids) + ops.take_rows(self.token_type_embeddings, batch.type_ids)
        hidden = self.norm(hidden + ops.take_rows(self.position_embeddings, batch.positions))
        for layer in self.layers:
            queries, keys, values = layer.qkv(hidden)
            mixed = self.attend(queries, keys, values, batch, batch.key_ranges)
            if layer is self.layers[-1]:  # past the last attention, no token matters to another
                hidden, mixed = ops.take_rows(hidden, batch.wanted_rows), ops.take_rows(mixed, batch.wanted_rows)
            hidden = layer.attention_norm(hidden + layer.attention_output(mixed))
            hidden = layer.output_norm(hidden + layer.output(layer.intermediate(hidden)))
        return hidden

    def classify(self, pooled: Tensor) -> Tensor:
        return self.classifier(self.pooler(pooled))


class BertLayer:
    def __init__(self, builder: LayerBuilder, config: BertConfig) -> None:
        width, inner_width = config.hidden_size, config.intermediate_size
        self.qkv = (builder / "attention.self").fused_linear(width, True, query=width, key=width, value=width)
        self.attention_output = builder.linear("attention.output.dense", width, width, bias=True)
        self.attention_norm = _layer_norm(builder / "attention.output", config)
        self.intermediate = builder.linear("intermediate.dense", width, inner_width, True, config.hidden_act)
        self.output = builder.linear("output.dense", inner_width, width, bias=True)
        self.output_norm = _layer_norm(builder / "output", config)


def _layer_norm(builder: LayerBuilder, config: BertConfig) -> LayerNorm:
    width, eps = config.hidden_size, config.layer_norm_eps
    if not builder.has("LayerNorm.gamma"):  # as Google's first checkpoints call the weight
        return builder.layer_norm("LayerNorm", width, eps)
    return LayerNorm(builder.ops, builder.row("LayerNorm.gamma", width), builder.row("LayerNorm.beta", width), eps)


def _classifier(builder: LayerBuilder, body: LayerBuilder, width: int) -> tuple[Linear, Linear]:
    if builder.has("classifier.out_proj.weight"):
        dense = builder.linear("classifier.dense", width, width, bias=True, activation="tanh")
        return dense, builder.linear("classifier.out_proj", width, 1, bias=True)
    pooler = body.linear("pooler.dense", width, width, bias=True, activation="tanh")
    return pooler, builder.linear("classifier", width, 1, bias=True)
