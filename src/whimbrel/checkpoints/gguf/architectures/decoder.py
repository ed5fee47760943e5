"""The keys and tensors that all decoders have."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.reader import GgufFile
from whimbrel.checkpoints.gguf.tensors import MAX_EXPERTS, Tensor, Tensors, within
from whimbrel.checkpoints.gguf.tokenizer import GgufVocabulary
from whimbrel.core.errors import StartupError

MAX_LAYERS = 2**10
MAX_HEAD_DIM = 2**12
MAX_POSITIONS = 2**25

ATTENTION_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
}
MLP_NAMES = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
EXPERT_NAMES = {f"{name}_exps": f"experts.{original}" for name, original in MLP_NAMES.items()}
DECODER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **within("blk.{}.", "model.layers.{}.", ATTENTION_NAMES | {"ffn_norm": "post_attention_layernorm"}),
    **within("blk.{}.", "model.layers.{}.mlp.", MLP_NAMES | EXPERT_NAMES | {"ffn_gate_inp": "gate"}),
}
SHARED_EXPERT_NAMES = {f"{name}_shexp": original for name, original in MLP_NAMES.items()}
TOWER_TENSORS = r"(v|a|mm)\..*"  # which Ollama keeps in the model's own file, in a form of its own
_PARTIAL_ROPE = ("phi3", "deepseek2")
_YARN_OPTIONS = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


@dataclass(frozen=True)
class Conversion:
    config: dict[str, Any]  # as config.json would have it
    tensors: dict[str, Tensor]
    side_files: dict[str, dict[str, Any]] = field(default_factory=dict)  # the processor's settings, by file name

    def moved(self, prefixes: dict[str, str]) -> dict[str, Tensor]:
        """The tensors of a decoder that becomes part of a larger model."""

        def moved_name(name: str) -> str:
            old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
            return prefixes[old] + name.removeprefix(old) if old else name

        return {moved_name(name): tensor for name, tensor in self.tensors.items()}


class Decoder:
    """A model's file, with its tensors still under GGUF's names."""

    def __init__(self, file: GgufFile, vocabulary: GgufVocabulary) -> None:
        self.path = file.path
        self.metadata = file.metadata
        self.vocabulary = vocabulary
        self.architecture = file.metadata.text("general.architecture")
        self.keys = file.metadata / self.architecture
        self.tensors = Tensors(file)
        self.tensors.drop(TOWER_TENSORS)
        self.num_layers = self.keys.integer("block_count", highest=MAX_LAYERS)
        self.width = self.keys.integer("embedding_length")
        self.num_heads = self.same_in_all_layers("attention.head_count")
        self.head_dim = self.keys.integer("attention.key_length", self.width // self.num_heads, highest=MAX_HEAD_DIM)
        self.num_experts = self.keys.integer("expert_count", 0, lowest=0, highest=MAX_EXPERTS)
        if not self.keys.flag("attention.causal", True) and not vocabulary.is_of_encoder:
            raise StartupError(f"{self.path} is an encoder, whose tokens see those after them; it cannot generate.")
        is_hybrid = "ssm.conv_kernel" in self.keys  # these rotate a part of each head, or none
        may_turn_part = self.architecture in _PARTIAL_ROPE
        self.rotary_dim = self.keys.integer("rope.dimension_count", self.head_dim, lowest=0)
        if (
            not is_hybrid
            and self.rotary_dim != self.head_dim
            and not (may_turn_part and self.rotary_dim < self.head_dim)
        ):
            raise self.keys.wrong("rope.dimension_count", f"the size of a head, {self.head_dim}")

    def same_in_all_layers(self, key: str, default: int | None = None) -> int:
        values = set(self.keys.per_layer(key, self.num_layers, default))
        if len(values) > 1:
            raise self.keys.wrong(key, "the same in every layer")
        return values.pop()

    def vocab_size(self) -> int:
        size = self.tensors.shape("token_embd.weight", 2)[0]
        num_spare = int(self.architecture == "gemma3")  # Ollama's also lists the token of an image, which has no row
        if self.vocabulary.size > size + num_spare:
            raise StartupError(f"{self.path} has {self.vocabulary.size:,} tokens, but embeddings for {size:,}.")
        return size

    def sizes(self) -> dict[str, Any]:
        """The part of the config that every family spells alike."""
        usual_eps = 1e-6 if self.architecture == "gemma3" else None  # Ollama's may leave it out
        return {
            "vocab_size": self.vocab_size(),
            "hidden_size": self.width,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "max_position_embeddings": self.keys.integer("context_length", highest=MAX_POSITIONS),
            "rms_norm_eps": self.keys.positive("attention.layer_norm_rms_epsilon", usual_eps),
            "tie_word_embeddings": "output.weight" not in self.tensors,
        }

    def uniform_config(self) -> dict[str, Any]:
        """For a decoder whose layers are alike. It also parts the tensors that a converter may have fused."""
        config = self.uniform_sizes()
        for layer in range(self.num_layers):
            self.split_qkv(layer, config["num_key_value_heads"], self.head_dim)
        return config

    def uniform_sizes(self) -> dict[str, Any]:
        return self.sizes() | {
            "intermediate_size": self.same_in_all_layers("feed_forward_length"),
            "num_key_value_heads": self.same_in_all_layers("attention.head_count_kv", self.num_heads),
            "head_dim": self.head_dim,
            "rope_parameters": self.rope_parameters(),
        }

    def expert_counts(self) -> dict[str, Any]:
        return {
            "num_local_experts": self.keys.integer("expert_count"),
            "num_experts_per_tok": self.keys.integer("expert_used_count", highest=self.num_experts),
        }

    def layer_types(self, period: int) -> list[str]:
        """Unless the file says otherwise, the last layer of each `period` sees everything and the others a window."""
        key = "attention.sliding_window_pattern"
        if self.keys.is_array(key):
            slides = self.keys.numbers(key, self.num_layers).tolist()
        else:
            period = self.keys.integer(key, period)
            slides = [(layer + 1) % period for layer in range(self.num_layers)]
        return ["sliding_attention" if each else "full_attention" for each in slides]

    def rope_parameters(self) -> dict[str, Any]:
        rope = self._rope(self.keys.integer("context_length", highest=MAX_POSITIONS))
        return rope | {"rope_theta": self.keys.positive("rope.freq_base", 1e4)}

    def split_qkv(self, layer: int, num_kv_heads: int, head_dim: int) -> None:
        heads = {"q": self.num_heads, "k": num_kv_heads, "v": num_kv_heads}
        for suffix in ("weight", "bias"):
            if (fused := f"blk.{layer}.attn_qkv.{suffix}") in self.tensors:
                sizes = {f"blk.{layer}.attn_{part}.{suffix}": count * head_dim for part, count in heads.items()}
                self.tensors.split(fused, sizes)

    def rope_divisors(self, name: str) -> list[float]:
        """A tensor with one divisor for each frequency."""
        tensor = self.tensors.pop(name, 1)
        if 2 * tensor.shape[0] != self.rotary_dim:
            raise self.tensors.misshapen(tensor)
        divisors = tensor.values().astype(np.float32)
        if not (np.isfinite(divisors) & (divisors > 0)).all():
            raise StartupError(f"The tensor {name} in {self.path} holds a value that is not a positive number.")
        return divisors.tolist()

    def _rope(self, max_positions: int) -> dict[str, Any]:
        scaling = self.keys / "rope.scaling"
        factor = scaling.number("factor", self.keys.number("rope.scale_linear", 0)) or 1.0
        kind = scaling.text("type", "none" if factor == 1 else "linear")
        if kind == "none" and "rope_freqs.weight" in self.tensors:
            return {"rope_type": "divisors", "divisors": self.rope_divisors("rope_freqs.weight")}
        if kind in ("none", "longrope") and "rope_factors_short.weight" in self.tensors:
            return self._longrope(max_positions)
        if kind == "yarn":
            return self._yarn(factor, max_positions)
        if kind == "linear":
            return {"rope_type": "linear", "factor": factor}
        if kind != "none":
            raise scaling.wrong("type", "none, linear, yarn, or longrope with its two tensors of factors")
        return {"rope_type": "default"}

    def _longrope(self, max_positions: int) -> dict[str, Any]:
        scaling = self.keys / "rope.scaling"
        return {
            "rope_type": "longrope",
            "short_factor": self.rope_divisors("rope_factors_short.weight"),
            "long_factor": self.rope_divisors("rope_factors_long.weight"),
            "original_max_position_embeddings": scaling.integer("original_context_length", max_positions, lowest=2),
            "attention_factor": scaling.positive("attn_factor", 1),
        }

    def _yarn(self, factor: float, max_positions: int) -> dict[str, Any]:
        scaling = self.keys / "rope.scaling"
        original = scaling.integer("original_context_length", max_positions)
        if not 0 < factor * original <= MAX_POSITIONS:
            raise scaling.wrong("factor", f"above zero, and stretch the context to {MAX_POSITIONS:,} at most")
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "truncate": scaling.flag("yarn_truncate", True),
            **{name: scaling.positive(key) for key, name in _YARN_OPTIONS.items() if key in scaling},
        }
