"""Text encoders, whose tokens see each other in both directions: BERT, RoBERTa, Nomic and ModernBERT."""

from typing import Any, Literal

from whimbrel.checkpoints.configs.decoder import DecoderConfig
from whimbrel.checkpoints.configs.rope import RopeConfig, with_rope_parameters
from whimbrel.checkpoints.configs.section import (
    DERIVED,
    Activation,
    Count,
    Depth,
    Index,
    NotNegative,
    Section,
    Values,
    renamed,
)


class EncoderConfig(DecoderConfig, frozen=True):
    """The sizes have a decoder's names. The defaults are BERT's."""

    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    tie_word_embeddings: bool = True
    eos_token_id: Any = None
    classifier_pooling: Literal["cls", "mean"] = "cls"

    def check(self) -> None:
        self.require(self.head_dim * self.num_attention_heads == self.hidden_size, "head_dim", "does not fill a token")


class BertConfig(EncoderConfig, frozen=True):
    hidden_act: Activation = "gelu"
    layer_norm_eps: NotNegative = 1e-12
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    @property
    def first_position(self) -> int:
        return 0

    def check(self) -> None:
        super().check()
        self.require(not self.is_decoder, "is_decoder", "is not supported")


class RobertaConfig(BertConfig, frozen=True):
    vocab_size: Count = 50265
    pad_token_id: Index = 1
    eos_token_id: Any = 2

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    def check(self) -> None:
        super().check()
        self.require(self.first_position < self.max_position_embeddings, "pad_token_id", "leaves no position")


class NomicBertConfig(EncoderConfig, frozen=True):
    """Nomic's own files have GPT-2's keys, and switches for variants that its dense models do not use."""

    vocab_size: Count = 30528
    max_position_embeddings: Count = 2048
    hidden_act: Activation = "silu"
    layer_norm_eps: NotNegative = 1e-12
    type_vocab_size: Count = 2
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1000.0)
    activation_function: Literal["swiglu"] = "swiglu"
    moe_every_n_layers: Literal[0] = 0
    prenorm: Literal[False] = False
    causal: Literal[False] = False
    rotary_emb_fraction: Literal[1] = 1
    rotary_emb_interleaved: Literal[False] = False

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        values = renamed(
            values,
            hidden_size="n_embd",
            intermediate_size="n_inner",
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            layer_norm_eps="layer_norm_epsilon",
            rope_theta="rotary_emb_base",
            max_position_embeddings="max_trained_positions",  # n_positions is reached only by a dynamic RoPE
        )
        return with_rope_parameters(values, cls.default("rope_parameters"))

    def check(self) -> None:
        super().check()
        self.require(self.head_dim % 2 == 0, "head_dim", "must be even")
        self.rope_parameters.check_fits(self.head_dim)


class RopeOfLayers(Section, frozen=True):
    full_attention: RopeConfig = RopeConfig()
    sliding_attention: RopeConfig = RopeConfig()


class ModernBertConfig(EncoderConfig, frozen=True):
    vocab_size: Count = 50368
    intermediate_size: Count = 1152
    num_hidden_layers: Depth = 22
    max_position_embeddings: Count = 8192
    eos_token_id: Any = 50282
    hidden_activation: Activation = "gelu"
    norm_eps: NotNegative = 1e-5
    norm_bias: bool = False
    mlp_bias: bool = False
    local_attention: Count = 128
    global_attn_every_n_layers: Count = 3
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = DERIVED
    rope_parameters: RopeOfLayers = RopeOfLayers()
    classifier_bias: bool = False
    classifier_activation: Activation = "gelu"

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        given = values.get("rope_parameters") or {}
        if not isinstance(given, dict):
            return values
        global_theta = values.get("global_rope_theta") or 160000.0
        thetas = {"full_attention": global_theta, "sliding_attention": values.get("local_rope_theta", 1e4)}
        ropes = {}
        for kind, theta in thetas.items():
            own = values | {"rope_parameters": given.get(kind), "rope_theta": None}
            ropes[kind] = with_rope_parameters(own, RopeConfig(rope_theta=theta or global_theta))["rope_parameters"]
        return values | {"rope_parameters": ropes}

    def derived(self) -> Values:
        period = self.global_attn_every_n_layers
        kinds = ("sliding_attention" if layer % period else "full_attention" for layer in range(self.num_hidden_layers))
        return super().derived() | {"layer_types": tuple(kinds)}

    def check(self) -> None:
        super().check()
        self.require(self.head_dim % 2 == 0, "head_dim", "must be even")
        self.require_each_layer("layer_types")
        self.rope_parameters.full_attention.check_fits(self.head_dim)
        self.rope_parameters.sliding_attention.check_fits(self.head_dim)
