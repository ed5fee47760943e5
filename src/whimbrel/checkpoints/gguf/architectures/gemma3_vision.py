"""The projector of Gemma 3."""

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import SIGLIP_NAMES, Projector
from whimbrel.checkpoints.gguf.tensors import Tensor, within

_NAMES = {
    **within("v.", "vision_tower.", SIGLIP_NAMES),
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
}


def with_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    tensors, side = projector.tensors, projector.image_size
    pool_size = projector.vision.integer("projector.scale_factor", 4)
    config = {
        "model_type": "gemma3",
        "text_config": text.config,
        "vision_config": projector.encoder_config() | {"image_size": side, "layer_norm_eps": projector.eps},
        "mm_tokens_per_image": (side // projector.patch_size // pool_size) ** 2,
        "tie_word_embeddings": text.config["tie_word_embeddings"],
    }
    norm = tensors.get("mm.soft_emb_norm.weight", 1)  # converters add 1 to it
    tensors["mm.soft_emb_norm.weight"] = Tensor.computed(norm.shape, lambda weight: weight.astype(np.float32) - 1, norm)
    side_files = {"preprocessor_config.json": projector.normalization()}
    return Conversion(config, text.tensors | tensors.renamed(_NAMES), side_files)
