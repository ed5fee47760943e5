"""What every family's config tells of its decoder."""

from abc import abstractmethod
from typing import Any, Literal, TypeAlias

from whimbrel.checkpoints.configs.section import DERIVED, Count, Depth, NotNegative, Section, Values

LayerType: TypeAlias = Literal["full_attention", "sliding_attention"]


class ModelConfig(Section, frozen=True):
    """A whole config.json."""

    model_type: str = ""
    tie_word_embeddings: bool = False

    @property
    @abstractmethod
    def decoder(self) -> "DecoderConfig": ...


class DecoderConfig(ModelConfig, frozen=True):
    """The defaults are Llama's."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count = DERIVED
    head_dim: Count = DERIVED
    max_position_embeddings: Count = 2048
    rms_norm_eps: NotNegative = 1e-6
    attention_bias: bool = False
    eos_token_id: Any = 2  # `Checkpoint` checks it, as it does generation_config.json's

    @property
    def decoder(self) -> "DecoderConfig":
        return self

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        if values.get("num_key_value_heads", 0) is None:  # one for each head, whatever the family's default
            return values | {"num_key_value_heads": values.get("num_attention_heads")}
        return values

    def derived(self) -> Values:
        if self.head_dim is DERIVED:
            self.require_multiple("hidden_size", of="num_attention_heads")
        head_dim = self.hidden_size // self.num_attention_heads
        return {"num_key_value_heads": self.num_attention_heads, "head_dim": head_dim}

    def check(self) -> None:
        self.require_multiple("num_attention_heads", of="num_key_value_heads")
        self.require(self.head_dim % 2 == 0, "head_dim", "must be even")

    def require_each_layer(self, key: str) -> None:
        count = self.num_hidden_layers
        self.require(len(getattr(self, key)) >= count, key, f"must have an entry for each of the {count} layers")


class MultimodalConfig(ModelConfig, frozen=True):
    """A decoder and its towers. A tower that the file does not describe is None, and its media are not taken."""

    text_config: DecoderConfig = DecoderConfig()

    @property
    def decoder(self) -> DecoderConfig:
        return self.text_config

    @property
    def is_tied(self) -> bool:
        """Releases of transformers differ in which of the two they write."""
        return self.tie_word_embeddings or self.text_config.tie_word_embeddings

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """Older files, and those of the decoder alone, have its keys at the top."""
        if values.get("text_config") is None:
            return values | {"text_config": values | {"model_type": None}}
        return values
