"""Tiny checkpoints of Qwen3-VL, and of Qwen3.5 with its tower, in the published layout."""

import torch

from tests.models.hybrids import HYBRIDS
from tests.models.image_families import write_json, write_model, write_tokenizer
from tests.models.tiny_qwen2_vl import ID, SPECIAL

TEXT = {
    "vocab_size": 272,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [7, 5, 4]},
    "eos_token_id": ID["<|im_end|>"],
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "mlp_only_layers": []}
VISION = {
    "depth": 4,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_heads": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "out_hidden_size": 96,
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [0, 1, 2],
}
IDS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}


def hybrid(name):
    model_type, text = HYBRIDS[name]
    rope = text["rope_parameters"] | {"rope_theta": 10.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    own = {"model_type": model_type, "rope_parameters": rope, "vocab_size": 272, "eos_token_id": TEXT["eos_token_id"]}
    return {
        "model_type": name,
        "text_config": text | own,
        "vision_config": VISION | {"depth": 2, "deepstack_visual_indexes": []},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


CONFIGS = {
    "qwen3_vl": {"text_config": TEXT, "vision_config": VISION, "tie_word_embeddings": True},
    "qwen3_vl_moe": {"text_config": TEXT | EXPERTS, "vision_config": VISION | {"deepstack_visual_indexes": [1, 3]}},
    "qwen3_5_vision": hybrid("qwen3_5"),
    "qwen3_5_moe_vision": hybrid("qwen3_5_moe"),
}
PIXELS = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_AREAS = {"shortest_edge": 4096, "longest_edge": 25165824}


def inputs_first(name, weight):
    return weight.transpose(1, 2) if ".experts." in name else weight


def lasting(name, weight):
    """As `seed_recurrence` does: states that do not fade at once, and norms that are stored less 1."""
    if name.endswith("A_log"):
        return torch.linspace(-4.5, 1, len(weight))
    is_offset = "language_model" in name and name.endswith("norm.weight") and "linear_attn" not in name
    return weight - 1 if is_offset else weight


def write(name, folder, adjust=None):
    adjust = adjust or (lasting if name.startswith("qwen3_5") else inputs_first)
    write_model(folder, {"model_type": name} | CONFIGS[name] | IDS, adjust=adjust)
    write_processor(folder)
    return folder


def write_processor(folder):
    image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    write_tokenizer(folder, SPECIAL, end="<|im_end|>", image=image, video=video, tokenizer_class="Qwen2Tokenizer")
    shared = PIXELS | {"processor_class": "Qwen3VLProcessor"}
    areas = {"shortest_edge": 4096, "longest_edge": 16777216}  # the published least would make every picture large
    images = {"size": areas, "image_processor_type": "Qwen2VLImageProcessorFast"}
    write_json(folder / "preprocessor_config.json", shared | images)
    clips = {"size": CLIP_AREAS, "video_processor_type": "Qwen3VLVideoProcessor"}
    write_json(folder / "video_preprocessor_config.json", shared | clips)
