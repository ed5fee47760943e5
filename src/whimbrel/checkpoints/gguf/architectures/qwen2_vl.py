"""The projectors of Qwen2-VL and Qwen2.5-VL."""

from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import Projector
from whimbrel.checkpoints.gguf.tensors import Tensor, Tensors, within

BLOCK_NAMES = {
    **within("v.blk.{}.", "visual.blocks.{}.", {"ln1": "norm1", "ln2": "norm2"}),
    **within("v.blk.{}.", "visual.blocks.{}.attn.", {"attn_qkv": "qkv", "attn_out": "proj"}),
}
_NAMES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.post_ln": "visual.merger.ln_q",
    "mm.0": "visual.merger.mlp.0",
    "mm.2": "visual.merger.mlp.2",
    **BLOCK_NAMES,
}
_QWEN2_MLP = {"ffn_up": "fc1", "ffn_down": "fc2"}
_QWEN25_MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
# As the models are published. Converters do not write these.
_MIN_PIXELS, _MAX_PIXELS = 4 * 28**2, 16384 * 28**2
_WINDOW_PIXELS = 112
_POSITIONS_PER_SECOND = 2


def with_qwen2_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    sizes = projector.encoder_config()
    ratio = sizes["intermediate_size"] / projector.width
    vision = sizes | {"embed_dim": projector.width, "mlp_ratio": ratio}
    return _with_tower(decoder, text, projector, "qwen2_vl", vision, _QWEN2_MLP)


def with_qwen25_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    period = projector.vision.integer("n_wa_pattern")
    vision = projector.encoder_config() | {
        "hidden_act": "silu",
        "fullatt_block_indexes": list(range(period - 1, projector.num_layers(), period)),
        "window_size": projector.vision.integer("window_size", _WINDOW_PIXELS, lowest=2 * projector.patch_size),
        "tokens_per_second": _POSITIONS_PER_SECOND,
    }
    return _with_tower(decoder, text, projector, "qwen2_5_vl", vision, _QWEN25_MLP)


def _with_tower(
    decoder: Decoder,
    text: Conversion,
    projector: Projector,
    model_type: str,
    vision: dict[str, Any],
    mlp_names: dict[str, str],
) -> Conversion:
    sections = decoder.keys.numbers("rope.dimension_sections")[:3].tolist()
    rope = text.config["rope_parameters"] | {"mrope_section": sections}
    config = {
        "model_type": model_type,
        "text_config": text.config | {"model_type": f"{model_type}_text", "rope_parameters": rope},
        "vision_config": vision | {"depth": vision["num_hidden_layers"], "num_heads": vision["num_attention_heads"]},
        "tie_word_embeddings": text.config["tie_word_embeddings"],
    }
    settings = projector.normalization() | {
        "patch_size": projector.patch_size,
        "min_pixels": projector.vision.integer("image_min_pixels", _MIN_PIXELS, highest=_MAX_PIXELS),
        "max_pixels": projector.vision.integer("image_max_pixels", _MAX_PIXELS, highest=_MAX_PIXELS),
    }
    join_qkv(projector.tensors)
    join_frames(projector.tensors)
    names = _NAMES | within("v.blk.{}.", "visual.blocks.{}.mlp.", mlp_names)
    return Conversion(config, text.tensors | projector.tensors.renamed(names), {"preprocessor_config.json": settings})


def join_qkv(tensors: Tensors) -> None:
    """Where a converter cut apart the queries, keys and values."""
    for query in tensors.matching(r"v\.blk\.\d+\.attn_q\.\w+"):
        parts = [query.replace("attn_q", f"attn_{part}") for part in "qkv"]
        tensors.join(query.replace("attn_q", "attn_qkv"), parts)


def join_frames(tensors: Tensors) -> None:
    """The converter cut apart the two frames of the patch convolution."""
    first, second = tensors.pop("v.patch_embd.weight", 4), tensors.pop("v.patch_embd.weight.1", 4)
    if second.shape != first.shape:
        raise tensors.misshapen(second)
    shape = *first.shape[:2], 2, *first.shape[2:]
    tensors["v.patch_embd.weight"] = Tensor.computed(shape, lambda *frames: np.stack(frames, axis=2), first, second)
