"""MiniCPM-V and MiniCPM-o, which transformers lacks. The decoder's keys stand at the top."""

from typing import Any, Literal

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.section import Activation, Count, Depth, Number, Section, Values
from whimbrel.checkpoints.configs.siglip import SiglipConfig


class WhisperConfig(Section, frozen=True):
    d_model: Count = 384
    encoder_ffn_dim: Count = 1536
    encoder_layers: Depth = 4
    encoder_attention_heads: Count = 6
    num_mel_bins: Count = 80
    max_source_positions: Count = 1500
    activation_function: Activation = "gelu"

    def check(self) -> None:
        self.require_multiple("d_model", of="encoder_attention_heads")


class MiniCPMConfig(LlamaConfig, frozen=True, kw_only=True):
    """The decoder is a Qwen2 in version 2.6, a Llama in 4.0 and a Qwen3 in 4.5."""

    version: Literal["2.6", "4.0", "4.5"]
    max_position_embeddings: Count = 32768
    eos_token_id: Any = None
    scale_emb: Number = 1.0
    use_sliding_window: bool = False
    init_vision: bool = True
    vision_config: SiglipConfig | None = None
    drop_vision_last_layer: bool = True
    query_num: Count = 64
    init_audio: bool = True
    audio_config: WhisperConfig | None = None
    audio_pool_step: Count | None = None
    audio_chunk_length: Number = 1.0  # in seconds; 0 or less for a whole piece

    @property
    def has_audio(self) -> bool:
        return self.model_type == "minicpmo" and self.init_audio

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        if isinstance(version := values.get("version"), float | int):
            values = values | {"version": "4.0" if version == 4 else str(version)}
        return super().upgraded(values)

    def derived(self) -> Values:
        if self.version == "4.5":
            return {"num_key_value_heads": self.num_attention_heads, "head_dim": 128}
        return super().derived()

    def check(self) -> None:
        super().check()
        self.require(self.scale_emb == 1, "scale_emb", "only the unsupported MiniCPM-V 2.0 and older use")
        self.require(not self.use_sliding_window, "use_sliding_window", "this architecture is not published with")
        self.require(self.vision_config or not self.init_vision, "vision_config", "this architecture needs")
        if self.has_audio:
            self.require(self.audio_config, "audio_config", "MiniCPM-o needs")
            self.require(self.audio_pool_step, "audio_pool_step", "MiniCPM-o needs")
            self.require(not 0 < self.audio_chunk_length < 0.02, "audio_chunk_length", "is less than one frame")
