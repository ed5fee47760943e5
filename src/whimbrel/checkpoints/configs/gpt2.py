"""GPT-2."""

from typing import Any

from whimbrel.checkpoints.configs.decoder import DecoderConfig
from whimbrel.checkpoints.configs.section import DERIVED, Activation, Count, Depth, NotNegative, Values


class GPT2Config(DecoderConfig, frozen=True):
    """It has names of its own for the sizes, from which the usual ones follow."""

    vocab_size: Count = 50257
    n_embd: Count = 768
    n_layer: Depth = 12
    n_head: Count = 12
    n_positions: Count = 1024
    n_inner: Count = DERIVED
    activation_function: Activation = "gelu_tanh"
    layer_norm_epsilon: NotNegative = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True
    eos_token_id: Any = 50256
    inputs_first: bool = True  # how linear layers are stored. A GGUF has them the usual way

    hidden_size: Count = DERIVED
    intermediate_size: Count = DERIVED
    num_hidden_layers: Depth = DERIVED
    num_attention_heads: Count = DERIVED
    max_position_embeddings: Count = DERIVED

    def derived(self) -> Values:
        self.require_multiple("n_embd", of="n_head")
        return {
            "n_inner": 4 * self.n_embd,
            "hidden_size": self.n_embd,
            "intermediate_size": self.n_inner or 4 * self.n_embd,
            "num_hidden_layers": self.n_layer,
            "num_attention_heads": self.n_head,
            "num_key_value_heads": self.n_head,
            "head_dim": self.n_embd // self.n_head,
            "max_position_embeddings": self.n_positions,
        }

    def check(self) -> None:
        self.require(not self.add_cross_attention, "add_cross_attention", "is not supported")
