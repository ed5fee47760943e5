"""GPT-2: learnt positions, layer norms and a plain MLP."""

from dataclasses import replace

from whimbrel.checkpoints.configs.gpt2 import GPT2Config
from whimbrel.models.batch import Batch
from whimbrel.models.caches import FullSpec
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.model import Model
from whimbrel.ops.interface import Tensor


class Block:
    def __init__(self, builder: LayerBuilder, config: GPT2Config, index: int) -> None:
        width, head_dim, eps = config.hidden_size, config.head_dim, config.layer_norm_epsilon
        heads, _ = builder.shard_heads(config.n_head, config.n_head, head_dim)
        inner = builder.shard(config.intermediate_size)
        self.ln_1 = builder.layer_norm("ln_1", width, eps)
        self.c_attn = builder.fused_linear(width, True, "attn.c_attn", q_proj=heads, k_proj=heads, v_proj=heads)
        self.attn_proj = builder.linear("attn.c_proj", heads, width, True)
        self.ln_2 = builder.layer_norm("ln_2", width, eps)
        self.c_fc = builder.linear("mlp.c_fc", width, inner, True, config.activation_function)
        self.mlp_proj = builder.linear("mlp.c_proj", inner, width, True)
        self.cache = builder.kv_cache(FullSpec(len(heads) // head_dim, head_dim))
        self.scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= index + 1

    def attend(self, hidden: Tensor, batch: Batch) -> Tensor:
        queries, keys, values = self.c_attn(self.ln_1(hidden))
        self.cache.write(keys, values, batch)
        return hidden + self.attn_proj(self.cache.attend(queries, batch, self.scale))

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp_proj(self.c_fc(self.ln_2(hidden)))


class GPT2(Model):
    def __init__(self, builder: LayerBuilder, config: GPT2Config) -> None:
        self.ops, self.hidden_size, self.max_positions = builder.ops, config.hidden_size, config.n_positions
        body = builder if builder.has("ln_f.weight") else builder / "transformer"
        self.vocab_size = builder.weights.num_rows(f"{body.prefix}wte.weight") or config.vocab_size
        self.wte = body.embedding("wte", self.vocab_size, self.hidden_size)
        self.wpe = body.embedding("wpe", self.max_positions, self.hidden_size)
        blocks = replace(body, inputs_first=config.inputs_first) / "h"
        self.blocks = [Block(blocks / index, config, index) for index in range(config.n_layer)]
        self.ln_f = body.layer_norm("ln_f", self.hidden_size, config.layer_norm_epsilon)
        is_tied = config.tie_word_embeddings and not builder.has("lm_head.weight")
        self.lm_head = builder.head(f"{body.prefix}wte" if is_tied else "lm_head", self.hidden_size, self.vocab_size)
        for mask in (".attn.bias", ".attn.masked_bias"):  # older checkpoints store the causal mask
            builder.weights.ignore(mask)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.wte(batch.token_ids) + self.wpe(batch.positions)
        for block in self.blocks:
            hidden = block.attend(hidden, batch)
            if block is self.blocks[-1]:  # past the last attention, no token matters to another
                hidden = self.ops.take_rows(hidden, batch.wanted_rows)
            hidden = block.feed_forward(hidden)
        return self.ln_f(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
