"""The projector of MiniCPM-V and MiniCPM-o, whose decoders are plain ones. It has no audio tower."""

import math

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import SIGLIP_NAMES, ForeignProjectorError, Projector
from whimbrel.checkpoints.gguf.tensors import Tensor, within

# By llama.cpp's number: the model type, the version, and the architecture of the decoder.
_VERSIONS = {
    3: ("minicpmv", "2.6", "qwen2"),
    4: ("minicpmo", "2.6", "qwen2"),
    5: ("minicpmv", "4.0", "llama"),
    6: ("minicpmv", "4.5", "qwen3"),
    100045: ("minicpmo", "4.5", "qwen3"),
}
# The resampler's other tensors have kept their names.
_NAMES = within("v.", "vpm.", SIGLIP_NAMES) | within(
    "resampler.", "resampler.", {"kv": "kv_proj", "attn.out": "attn.out_proj"}
)


def with_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    number = projector.keys.integer("minicpmv_version")
    if number not in _VERSIONS:
        raise ForeignProjectorError(f"{projector.path} is for an unsupported MiniCPM (llama.cpp's version {number})")
    model_type, version, architecture = _VERSIONS[number]
    if decoder.architecture != architecture:
        raise ForeignProjectorError(f"{projector.path} is for MiniCPM {version}, whose decoder is a {architecture}")
    tensors = projector.tensors
    side = math.isqrt(tensors.shape("v.position_embd.weight", 2)[0]) * projector.patch_size
    config = text.config | {
        "model_type": model_type,
        "version": version,
        "vision_config": projector.encoder_config() | {"image_size": side, "layer_norm_eps": projector.eps},
        "drop_vision_last_layer": False,
        "query_num": tensors.shape("resampler.query", 2)[0],
        "init_audio": False,
    }
    normalization = projector.normalization()
    settings = {
        "scale_resolution": projector.image_size,
        "patch_size": projector.patch_size,
        "use_image_id": True,
        "norm_mean": normalization["image_mean"],
        "norm_std": normalization["image_std"],
    }
    tensors.drop(r"resampler\.pos_embed(_k)?")  # a table of sines
    for suffix in ("weight", "bias"):
        tensors.join(f"resampler.attn.in_proj_{suffix}", [f"resampler.attn.{part}.{suffix}" for part in "qkv"])
    transposed = tensors.pop("resampler.proj.weight", 2)
    tensors["resampler.proj"] = Tensor.computed(transposed.shape[::-1], np.transpose, transposed)
    moved = text.moved({"model.": "llm.model.", "lm_head.": "llm.lm_head."})
    return Conversion(config, moved | tensors.renamed(_NAMES), {"preprocessor_config.json": settings})
