"""The projector of LFM2-VL."""

import math
from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import MAX_IMAGE_SIDE, SIGLIP_NAMES, Projector
from whimbrel.checkpoints.gguf.tensors import Tensor, within

_NAMES = {
    **within("v.", "vision_tower.", SIGLIP_NAMES),
    **within("mm.", "multi_modal_projector.", {"input_norm": "layer_norm", "1": "linear_1", "2": "linear_2"}),
}
_RESAMPLES = {"lanczos": 1, "bilinear": 2, "bicubic": 3}


def with_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    tensors = projector.tensors
    num_used_layers = projector.vision.integer("block_count")  # a file may hold further ones
    for layer in range(num_used_layers, projector.num_layers()):
        tensors.drop(rf"v\.blk\.{layer}\..*")
    kernel = tensors.get("v.patch_embd.weight", 4)  # the converter made it a convolution, with its channels first
    shape = kernel.shape[0], math.prod(kernel.shape[1:])
    tensors["v.patch_embd.weight"] = Tensor.computed(shape, lambda values: np.moveaxis(values, 1, -1), kernel)
    vision = {"num_patches": tensors.shape("v.position_embd.weight", 2)[0], "layer_norm_eps": projector.eps}
    config = {
        "model_type": "lfm2_vl",
        "text_config": text.config,
        "vision_config": projector.encoder_config() | vision,
        "downsample_factor": projector.vision.integer("projector.scale_factor", 2, highest=16),
        "projector_hidden_size": tensors.shape("mm.1.weight", 2)[0],
        "projector_bias": "mm.1.bias" in tensors,
        "projector_use_layernorm": "mm.input_norm.weight" in tensors,
        "tie_word_embeddings": text.config["tie_word_embeddings"],
    }
    side_files = {"preprocessor_config.json": _image_settings(projector)}
    return Conversion(config, text.tensors | tensors.renamed(_NAMES), side_files)


def _image_settings(projector: Projector) -> dict[str, Any]:
    """Older files lack these keys, and get the published values."""
    keys = projector.vision
    if (resample := keys.text("image_resize_algo", "bilinear")) not in _RESAMPLES:
        raise keys.wrong("image_resize_algo", " or ".join(_RESAMPLES))
    return projector.normalization() | {
        "resample": _RESAMPLES[resample],
        "min_tiles": keys.integer("preproc_min_tiles", 2),
        "max_tiles": keys.integer("preproc_max_tiles", 10),
        "tile_size": keys.integer("preproc_tile_size", 512, highest=MAX_IMAGE_SIDE),
        "max_pixels_tolerance": keys.positive("preproc_max_pixels_tolerance", 2),
    }
