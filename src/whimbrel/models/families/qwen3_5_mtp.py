"""Qwen3.5's block for multi-token prediction: one attention layer, between the model's own embedding and head."""

from msgspec.structs import replace

from whimbrel.checkpoints.configs.qwen3_5 import Qwen35TextConfig
from whimbrel.models.batch import Batch
from whimbrel.models.families.qwen3_5 import Qwen35
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.model import Model
from whimbrel.ops.interface import Tensor


class Qwen35Mtp(Model):
    """A row is a token, and in `batch.media_rows` the final hidden state that it was chosen from."""

    def __init__(self, builder: LayerBuilder, config: Qwen35TextConfig, model: Qwen35) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.ops, self.model = builder.ops, model
        self.vocab_size, self.hidden_size, self.max_positions = model.vocab_size, width, model.max_positions
        self.num_position_axes = model.num_position_axes
        self.pre_fc_norm_embedding = builder.rms_norm("pre_fc_norm_embedding", width, eps)
        self.pre_fc_norm_hidden = builder.rms_norm("pre_fc_norm_hidden", width, eps)
        self.fc = builder.linear("fc", 2 * width, width)
        attending = replace(config, layer_types=("full_attention",) * config.num_hidden_layers)
        self.layer = model.make_layer(builder / "layers" / 0, attending, config.num_hidden_layers - 1)
        self.norm = builder.rms_norm("norm", width, eps)

    def forward(self, batch: Batch) -> Tensor:
        embedded = self.pre_fc_norm_embedding(self.model.embed_tokens(batch.token_ids))
        hidden = self.fc(self.ops.join([embedded, self.pre_fc_norm_hidden(batch.media_rows)]))
        hidden = self.layer.attend(hidden, self.model.rope(batch.positions), batch)
        return self.norm(self.layer.feed_forward(self.ops.take_rows(hidden, batch.wanted_rows)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)
