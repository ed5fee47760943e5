"""The projectors of Mistral 3 and LightOnOCR."""

from dataclasses import replace

from whimbrel.checkpoints.gguf.architectures.decoder import Conversion, Decoder
from whimbrel.checkpoints.gguf.architectures.projector import ForeignProjectorError, Projector
from whimbrel.checkpoints.gguf.tensors import within

_LAYER_NAMES = {
    "ln1": "attention_norm",
    "attn_q": "attention.q_proj",
    "attn_k": "attention.k_proj",
    "attn_v": "attention.v_proj",
    "attn_out": "attention.o_proj",
    "ln2": "ffn_norm",
    "ffn_gate": "feed_forward.gate_proj",
    "ffn_up": "feed_forward.up_proj",
    "ffn_down": "feed_forward.down_proj",
}
_TOWER_NAMES = {
    "patch_embd": "patch_conv",
    "pre_ln": "ln_pre",
    **within("blk.{}.", "transformer.layers.{}.", _LAYER_NAMES),
}
_PROJECTOR_NAMES = {
    "input_norm": "norm",
    "patch_merger": "patch_merger.merging_layer",
    "1": "linear_1",
    "2": "linear_2",
}


def with_mistral3_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    if text.config["model_type"] == "llama":  # as Mistral Small 3.1 and 3.2 were first converted
        text = replace(text, config=text.config | {"model_type": "mistral", "sliding_window": None})
    return _with_tower(text, projector, "mistral3", "vision_tower.", "multi_modal_projector.")


def with_lighton_tower(decoder: Decoder, text: Conversion, projector: Projector) -> Conversion:
    return _with_tower(text, projector, "lighton_ocr", "vision_encoder.", "vision_projection.")


def _with_tower(text: Conversion, projector: Projector, model_type: str, tower: str, head: str) -> Conversion:
    """`tower` and `head` are the family's names for the two modules, under which its adapters know them."""
    tensors = projector.tensors
    if "mm.patch_merger.weight" not in tensors:
        raise ForeignProjectorError(f"{projector.path} merges no patches, as Pixtral 12B's, which is not supported")
    activation = "silu" if projector.keys.flag("use_silu", False) else "gelu"
    sizes = projector.encoder_config()
    merge_size = projector.vision.integer("spatial_merge_size", 2, highest=16)
    config = {
        "model_type": model_type,
        "text_config": text.config,
        "vision_config": sizes | {"hidden_act": activation},
        "spatial_merge_size": merge_size,
        "multimodal_projector_bias": "mm.1.bias" in tensors,
        "tie_word_embeddings": text.config["tie_word_embeddings"],
    }
    settings = projector.normalization() | {
        "size": {"longest_edge": projector.image_size},
        "patch_size": merge_size * projector.patch_size,
    }
    tensors.drop(r"v\.token_embd\.img_break")  # a copy of the decoder's row
    for name in tensors.matching(r"v\.blk\.\d+\.attn_[qk]\.weight"):
        tensors.part_pairs(name, projector.width // sizes["num_attention_heads"])
    names = within("v.", tower, _TOWER_NAMES) | within("mm.", head, _PROJECTOR_NAMES)
    return Conversion(config, text.tensors | tensors.renamed(names), {"preprocessor_config.json": settings})
