"""The projector of Idefics3, SmolVLM and SmolVLM2."""

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import MAX_IMAGE_SIDE, SIGLIP_NAMES, Projector
from whimbrel.checkpoints.gguf.tensors import within

_NAMES = within("v.", "model.vision_model.", SIGLIP_NAMES) | {"mm.model.fc": "model.connector.modality_projection.proj"}
_TILES_PER_EDGE = 4  # of all the published models, for files from before the key


def with_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    side = projector.image_size
    config = {
        "model_type": "smolvlm" if _takes_video(decoder) else "idefics3",
        "text_config": text.config,
        "vision_config": projector.encoder_config() | {"image_size": side, "layer_norm_eps": projector.eps},
        "scale_factor": projector.vision.integer("projector.scale_factor"),
        "tie_word_embeddings": text.config["tie_word_embeddings"],
    }
    edge = projector.vision.integer("preproc_image_size", _TILES_PER_EDGE * side, highest=4 * MAX_IMAGE_SIDE)
    settings = projector.normalization() | {
        "size": {"longest_edge": edge},
        "max_image_size": {"longest_edge": side},
        "video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": side}},
    }
    tensors = text.moved({"model.": "model.text_model."}) | projector.tensors.renamed(_NAMES)
    return Conversion(config, tensors, {"preprocessor_config.json": settings})


def _takes_video(decoder: Decoder) -> bool:
    """SmolVLM2 differs from SmolVLM only in its training, and so only in its name."""
    names = (decoder.metadata.text(f"general.{key}", "") for key in ("name", "basename"))
    return any("smolvlm2" in name.lower() for name in names)
