"""For each architecture and projector that a GGUF can name: its config, and its tensors under their original names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from whimbrel.checkpoints.gguf.architectures import (
    deepseek2,
    encoders,
    gemma,
    gemma3_vision,
    gemma4,
    gemma4_towers,
    gpt2,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    lfm2_vl,
    llama,
    llama4,
    mamba2,
    minicpm,
    phi3,
    pixtral,
    qwen2_vl,
    qwen3_5,
    qwen3_vl,
)
from whimbrel.checkpoints.gguf.architectures.decoder import DECODER_NAMES, Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import ForeignProjectorError, Projector
from whimbrel.checkpoints.gguf.metadata import Metadata
from whimbrel.core.errors import StartupError


@dataclass(frozen=True)
class Architecture:
    convert: Callable[[Decoder], Conversion]
    names: Mapping[str, str]  # which its adapters use too
    pairs_neighbours: bool = False  # whether the converter reordered the rows of queries and keys
    moves_value_heads: bool = False  # whether it put them in the order of `ValueHeads`
    shifted_norms: str = ""  # a pattern for the tensors to which it added 1


@dataclass(frozen=True)
class ProjectorType:
    convert: Callable[[Decoder, Conversion, Projector], Conversion]
    architectures: tuple[str, ...]  # of the decoders that it goes with


_QWEN3_NEXT = Architecture(qwen3_5.text, qwen3_5.NAMES, shifted_norms=qwen3_5.SHIFTED_NORMS)
ARCHITECTURES = {
    "llama": Architecture(llama.llama, DECODER_NAMES, pairs_neighbours=True),
    "mistral3": Architecture(llama.mistral3, DECODER_NAMES, pairs_neighbours=True),
    "smollm3": Architecture(llama.smollm3, DECODER_NAMES, pairs_neighbours=True),
    "granite": Architecture(granite.text, granite.NAMES, pairs_neighbours=True),
    "granitemoe": Architecture(granite.text, granite.NAMES, pairs_neighbours=True),
    "gemma2": Architecture(gemma.gemma2, gemma.NAMES, shifted_norms=gemma.SHIFTED_NORMS),
    "gemma3": Architecture(gemma.gemma3, gemma.NAMES, shifted_norms=gemma.SHIFTED_NORMS),
    "phi3": Architecture(phi3.text, phi3.NAMES),
    "gpt-oss": Architecture(gpt_oss.text, gpt_oss.NAMES),
    "gpt2": Architecture(gpt2.text, gpt2.NAMES),
    "deepseek2": Architecture(deepseek2.text, deepseek2.NAMES),
    "qwen2": Architecture(llama.qwen2, DECODER_NAMES),
    "qwen3": Architecture(llama.qwen3, DECODER_NAMES),
    "qwen3moe": Architecture(llama.qwen3_moe, DECODER_NAMES),
    **dict.fromkeys(("qwen35", "qwen35moe"), replace(_QWEN3_NEXT, moves_value_heads=True)),
    "qwen3next": _QWEN3_NEXT,
    **dict.fromkeys(("lfm2", "lfm2moe"), Architecture(lfm2.text, lfm2.NAMES)),
    "granitehybrid": Architecture(mamba2.granite, mamba2.GRANITE_NAMES, pairs_neighbours=True),
    **dict.fromkeys(
        ("nemotron_h", "nemotron_h_moe"), Architecture(mamba2.nemotron, mamba2.NEMOTRON_NAMES, pairs_neighbours=True)
    ),
    "qwen2vl": Architecture(llama.qwen2, DECODER_NAMES),  # on text, its three axes of position are one
    "qwen3vl": Architecture(llama.qwen3, DECODER_NAMES),
    "qwen3vlmoe": Architecture(llama.qwen3_moe, DECODER_NAMES),
    "gemma4": Architecture(gemma4.text, gemma4.NAMES),
    "llama4": Architecture(llama4.text, llama4.NAMES),
    "bert": Architecture(encoders.bert, encoders.BERT_NAMES),
    "nomic-bert": Architecture(encoders.nomic_bert, encoders.NOMIC_NAMES),
    "modern-bert": Architecture(encoders.modernbert, encoders.MODERNBERT_NAMES),
}
PROJECTOR_TYPES = {
    "idefics3": ProjectorType(idefics3.with_tower, ("llama",)),
    "qwen2vl_merger": ProjectorType(qwen2_vl.with_qwen2_tower, ("qwen2vl",)),
    "qwen2.5vl_merger": ProjectorType(qwen2_vl.with_qwen25_tower, ("qwen2vl",)),
    "qwen3vl_merger": ProjectorType(qwen3_vl.with_tower, tuple(qwen3_vl.MODEL_TYPES)),
    "gemma4v": ProjectorType(gemma4_towers.with_towers, ("gemma4",)),
    "gemma4uv": ProjectorType(gemma4_towers.with_embedders, ("gemma4",)),
    "llama4": ProjectorType(llama4.with_tower, ("llama4",)),
    "gemma3": ProjectorType(gemma3_vision.with_tower, ("gemma3",)),
    "lfm2": ProjectorType(lfm2_vl.with_tower, ("lfm2",)),
    "pixtral": ProjectorType(pixtral.with_mistral3_tower, ("mistral3", "llama")),
    "lightonocr": ProjectorType(pixtral.with_lighton_tower, ("qwen3",)),
    "resampler": ProjectorType(minicpm.with_tower, ("qwen2", "llama", "qwen3")),
}
# Ollama keeps a model's towers in its own file. These are read, by the file's architecture.
OWN_TOWERS = dict.fromkeys(qwen3_vl.MODEL_TYPES, qwen3_vl.with_ollama_tower)


def architecture_of(metadata: Metadata) -> Architecture:
    name = metadata.text("general.architecture")
    if name not in ARCHITECTURES:
        raise StartupError(
            f"{metadata.path} has the architecture {name!r:.80}, which is not supported. "
            f"Choose a GGUF of {', '.join(sorted(ARCHITECTURES))}."
        )
    return ARCHITECTURES[name]


def with_projector(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    if projector.type not in PROJECTOR_TYPES:
        raise ForeignProjectorError(f"{projector.path} is a projector of the unsupported type {projector.type!r:.80}")
    kind = PROJECTOR_TYPES[projector.type]
    if decoder.architecture not in kind.architectures:
        raise ForeignProjectorError(
            f"{projector.path} is a projector of type {projector.type}, which does not go with {decoder.architecture}"
        )
    width = projector.vision.integer("projection_dim", 0, lowest=0)
    if width not in (0, decoder.width):
        raise ForeignProjectorError(f"{projector.path} is for a model of width {width}, not {decoder.width}")
    return kind.convert(decoder, text, projector)
