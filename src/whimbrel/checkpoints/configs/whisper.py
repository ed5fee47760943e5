"""Whisper. The defaults are those of the smallest."""

from typing import Any

from whimbrel.checkpoints.configs.decoder import DecoderConfig, ModelConfig
from whimbrel.checkpoints.configs.section import Activation, Count, Depth


class WhisperConfig(ModelConfig, frozen=True):
    tie_word_embeddings: bool = True
    vocab_size: Count = 51865
    d_model: Count = 384
    encoder_layers: Depth = 4
    encoder_attention_heads: Count = 6
    encoder_ffn_dim: Count = 1536
    decoder_layers: Depth = 4
    decoder_attention_heads: Count = 6
    decoder_ffn_dim: Count = 1536
    num_mel_bins: Count = 80
    max_source_positions: Count = 1500
    max_target_positions: Count = 448
    activation_function: Activation = "gelu"
    eos_token_id: Any = 50256

    @property
    def decoder(self) -> DecoderConfig:
        return DecoderConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.d_model,
            intermediate_size=self.decoder_ffn_dim,
            num_hidden_layers=self.decoder_layers,
            num_attention_heads=self.decoder_attention_heads,
            num_key_value_heads=self.decoder_attention_heads,
            head_dim=self.d_model // self.decoder_attention_heads,
            max_position_embeddings=self.max_target_positions,
            eos_token_id=self.eos_token_id,
        )

    def check(self) -> None:
        self.require_multiple("d_model", of="encoder_attention_heads")
        self.require_multiple("d_model", of="decoder_attention_heads")
        self.require(self.max_source_positions == 1500, "max_source_positions", "must be 1500, for 30 seconds")
