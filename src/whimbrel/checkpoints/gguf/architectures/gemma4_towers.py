"""Gemma 4's projectors: the vision and audio towers, or the unified model's bare embedders."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import Projector
from whimbrel.checkpoints.gguf.tensors import Tensor, Tensors, within


def _clipped(names: Mapping[str, str]) -> dict[str, str]:
    """Such a module holds its bounds, and its weight one level down."""
    return {**names, **{f"{name}.weight": f"{original}.linear.weight" for name, original in names.items()}}


_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_VISION_LAYER = {
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **_clipped(_QKV | {"attn_out": "self_attn.o_proj"}),
    **_clipped({f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}),
}
_AUDIO_LAYER = {
    "ffn_norm": "feed_forward1.pre_layer_norm",
    "ffn_post_norm": "feed_forward1.post_layer_norm",
    "attn_pre_norm": "norm_pre_attn",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_post_norm": "norm_post_attn",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
    "ffn_norm_1": "feed_forward2.pre_layer_norm",
    "ffn_post_norm_1": "feed_forward2.post_layer_norm",
    "ln2": "norm_out",
    **_clipped({"ffn_up": "feed_forward1.ffw_layer_1", "ffn_down": "feed_forward1.ffw_layer_2"}),
    **_clipped(_QKV | {"attn_out": "self_attn.post"}),
    **_clipped({"conv_pw1": "lconv1d.linear_start", "conv_pw2": "lconv1d.linear_end"}),
    **_clipped({"ffn_up_1": "feed_forward2.ffw_layer_1", "ffn_down_1": "feed_forward2.ffw_layer_2"}),
}
_SUBSAMPLING = {
    "conv1d.0": "layer0.conv",
    "conv1d.0.norm": "layer0.norm",
    "conv1d.1": "layer1.conv",
    "conv1d.1.norm": "layer1.norm",
    "input_projection": "input_proj_linear",
}
_PROJECTIONS = {
    "mm.input_projection": "model.embed_vision.embedding_projection",
    "mm.a.input_projection": "model.embed_audio.embedding_projection",
}
_TOWER_NAMES = {
    "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "model.vision_tower.std_bias",
    "v.std_scale": "model.vision_tower.std_scale",
    "a.pre_encode.out": "model.audio_tower.output_proj",
    **within("v.blk.{}.", "model.vision_tower.encoder.layers.{}.", _VISION_LAYER),
    **within("a.", "model.audio_tower.subsample_conv_projection.", _SUBSAMPLING),
    **within("a.blk.{}.", "model.audio_tower.layers.{}.", _AUDIO_LAYER),
    **_PROJECTIONS,
}
_EMBEDDER = {
    "patch_norm.1": "patch_ln1",
    "patch_embd": "patch_dense",
    "patch_norm.2": "patch_ln2",
    "position_embd.weight": "pos_embedding",
    "patch_norm.3": "pos_norm",
}
_EMBEDDER_NAMES = within("v.", "model.vision_embedder.", _EMBEDDER) | _PROJECTIONS
_POOLING_SIDE = 3


def with_towers(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    tensors = projector.tensors
    head_dim = tensors.shape("v.blk.0.attn_q_norm.weight", 1)[0]
    vision = projector.encoder_config() | {
        "head_dim": head_dim,
        "num_key_value_heads": tensors.shape("v.blk.0.attn_k.weight", 2)[0] // head_dim,
        "rms_norm_eps": projector.eps,
        "pooling_kernel_size": projector.vision.integer("projector.scale_factor", _POOLING_SIDE, highest=16),
        "position_embedding_size": tensors.shape("v.position_embd.weight", 3)[1],
        "standardize": "v.std_bias" in tensors,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
    }
    kernel = tensors.pop("v.patch_embd.weight", 4)
    shape = kernel.shape[0], math.prod(kernel.shape[1:])
    tensors["v.patch_embd.weight"] = Tensor.computed(shape, lambda values: values.transpose(0, 2, 3, 1), kernel)
    settings = _pixel_settings(vision)
    audio = _audio_tower(projector) if "mm.a.input_projection.weight" in tensors else None
    if audio:
        settings["feature_extractor"] = {"feature_size": audio["subsampling_conv_channels"][0]}
    config = text.config | {"vision_config": vision, "audio_config": audio}
    return Conversion(config, text.tensors | tensors.renamed(_TOWER_NAMES), {"processor_config.json": settings})


def with_embedders(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    tensors = projector.tensors
    width, num_inputs = tensors.shape("v.patch_embd.weight", 2)
    table = tensors.pop("v.position_embd.weight", 3)
    num_axes, num_positions, table_width = table.shape
    shape = num_positions, num_axes, table_width
    tensors["v.position_embd.weight"] = Tensor.computed(shape, lambda values: values.swapaxes(0, 1), table)
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        _put_channels_last(tensors, name)
    vision = {
        "patch_size": projector.patch_size,
        "pooling_kernel_size": math.isqrt(num_inputs // 3) // projector.patch_size,
        "mm_embed_dim": width,
        "mm_posemb_size": num_positions,
    }
    audio = None
    if "mm.a.input_projection.weight" in tensors:
        audio = {"audio_embed_dim": tensors.shape("mm.a.input_projection.weight", 2)[1]}
    config = text.config | {"model_type": "gemma4_unified", "vision_config": vision, "audio_config": audio}
    side_files = {"processor_config.json": _pixel_settings(vision)}
    return Conversion(config, text.tensors | tensors.renamed(_EMBEDDER_NAMES), side_files)


def _pixel_settings(vision: dict[str, Any]) -> dict[str, Any]:
    patches = {key: vision[key] for key in ("patch_size", "pooling_kernel_size")}
    return {"image_processor": patches, "video_processor": patches}


def _put_channels_last(tensors: Tensors, name: str) -> None:
    """Along the last axis the file has all of a patch's red values first, and the original has pixel after pixel."""
    tensor = tensors.get(name)
    if tensor.shape[-1] % 3:
        raise tensors.misshapen(tensor)
    by_channel = *tensor.shape[:-1], 3, -1
    tensors[name] = Tensor.computed(tensor.shape, lambda values: values.reshape(by_channel).swapaxes(-1, -2), tensor)


def _audio_tower(projector: Projector) -> dict[str, Any]:
    tensors, keys = projector.tensors, projector.keys / "audio"
    for name in tensors.matching(r"a\.blk\.\d+\.per_dim_scale\.weight"):
        tensors[name] = Tensor.computed(tensors.get(name).shape, _undo_softplus, tensors.get(name))
    return {
        "hidden_size": keys.integer("embedding_length"),
        "num_hidden_layers": projector.num_layers("a"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "subsampling_conv_channels": [tensors.shape(f"a.conv1d.{index}.weight", 4)[0] for index in (0, 1)],
        "conv_kernel_size": tensors.shape("a.blk.0.conv_dw.weight", 2)[1],
        "output_proj_dims": tensors.shape("a.pre_encode.out.weight", 2)[0],
        "use_clipped_linears": "a.blk.0.attn_q.input_min" in tensors,
    }


def _undo_softplus(values: np.ndarray) -> np.ndarray:
    positive = values.astype(np.float64).clip(min=1e-30)
    return (positive + np.log(-np.expm1(-positive))).astype(np.float32)
