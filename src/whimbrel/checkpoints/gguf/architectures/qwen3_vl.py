"""The projector of Qwen3-VL and Qwen3.5."""

import re
from typing import Any

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import Projector
from whimbrel.checkpoints.gguf.architectures.qwen2_vl import BLOCK_NAMES, join_frames, join_qkv
from whimbrel.checkpoints.gguf.tensors import Tensor, within

MODEL_TYPES = {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
_NAMES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    **BLOCK_NAMES,
    **within("v.blk.{}.", "visual.blocks.{}.mlp.", {"ffn_up": "linear_fc1", "ffn_down": "linear_fc2"}),
}
_MERGER_NAMES = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_OLLAMA_NAMES = {
    "v.patch_embed": "v.patch_embd",
    "v.pos_embed": "v.position_embd",
    **within("v.merger.", "", {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}),
    **within("v.blk.{}.", "v.blk.{}.", {"norm1": "ln1", "norm2": "ln2"}),
    **within("v.blk.{}.mlp.", "v.blk.{}.", {"linear_fc1": "ffn_up", "linear_fc2": "ffn_down"}),
}
# As the models are published. Converters do not always write these.
_IMAGE_PIXELS = 64 * 32**2, 16384 * 32**2
_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP_PIXELS = {"shortest_edge": 4 * 32**2, "longest_edge": 24576 * 32**2}


def with_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    join_frames(projector.tensors)
    numbers = (
        re.findall(r"\d+", name)[0] for name in projector.tensors.matching(r"v\.deepstack\.\d{1,5}\.fc1\.weight")
    )
    blocks = sorted(map(int, numbers))
    names = dict(_NAMES)
    for index, block in enumerate(blocks):
        names |= within(f"v.deepstack.{block}.", f"visual.deepstack_merger_list.{index}.", _MERGER_NAMES)
    return _with_tower(decoder, text, projector, names, blocks, ("image_min_pixels", "image_max_pixels"))


def with_ollama_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    """Ollama keeps most of the checkpoint's names, and folds the convolution's first two axes into one."""
    tensors = projector.tensors
    tensors.by_name = tensors.renamed(_OLLAMA_NAMES)
    kernel = tensors.get("v.patch_embd.weight", 4)
    if kernel.shape[0] != 3 * projector.width:
        raise tensors.misshapen(kernel)
    tensors["v.patch_embd.weight"] = Tensor((projector.width, 3, *kernel.shape[1:]), kernel.matrix)
    has_deepstack = "v.deepstack_merger.0.norm.weight" in tensors
    blocks = projector.vision.numbers("deepstack_visual_indexes").tolist() if has_deepstack else []
    names = dict(_NAMES)
    for index in range(min(len(blocks), projector.num_layers())):
        own = {name: name for name in _MERGER_NAMES.values()}
        names |= within(f"v.deepstack_merger.{index}.", f"visual.deepstack_merger_list.{index}.", own)
    return _with_tower(decoder, text, projector, names, blocks, ("shortest_edge", "longest_edge"))


def _with_tower(
    decoder: Decoder,
    text: Conversion,
    projector: Projector,
    names: dict[str, str],
    deepstack_blocks: list[int],
    area_keys: tuple[str, str],
) -> Conversion:
    join_qkv(projector.tensors)
    sizes = projector.encoder_config()
    vision = sizes | {
        "depth": sizes["num_hidden_layers"],
        "num_heads": sizes["num_attention_heads"],
        "spatial_merge_size": projector.vision.integer("spatial_merge_size", 2, highest=16),
        "num_position_embeddings": projector.tensors.shape("v.position_embd.weight", 2)[0],
        "deepstack_visual_indexes": deepstack_blocks,
    }
    rope = dict(text.config["rope_parameters"])
    for key in ("rope.dimension_sections", "rope.mrope_section"):  # the second is Ollama's
        if key in decoder.keys:
            rope["mrope_section"] = decoder.keys.numbers(key)[:3].tolist()
    model_type = MODEL_TYPES[decoder.architecture]
    config = {
        "model_type": model_type,
        "text_config": text.config | {"model_type": f"{model_type}_text", "rope_parameters": rope},
        "vision_config": vision,
        "tie_word_embeddings": text.config["tie_word_embeddings"],
    }
    least, most = (
        projector.vision.integer(key, usual, lowest=0, highest=_IMAGE_PIXELS[1]) or usual
        for key, usual in zip(area_keys, _IMAGE_PIXELS, strict=True)
    )
    colours = projector.normalization() if "image_mean" in projector.vision else _COLOURS
    side_files: dict[str, dict[str, Any]] = {
        "preprocessor_config.json": colours | {"min_pixels": least, "max_pixels": most},
        "video_preprocessor_config.json": colours | {"size": _CLIP_PIXELS},
    }
    return Conversion(config, text.tensors | projector.tensors.renamed(names), side_files)
