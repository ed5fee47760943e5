"""Tiny checkpoints of the families with Pixtral's tower, in the published layout."""

from tests.models.image_families import VOCAB_SIZE, write_json, write_model, write_tokenizer

TEXT = {
    "vocab_size": 272,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "eos_token_id": VOCAB_SIZE,
}
VISION = {
    "model_type": "pixtral",
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,  # llama.cpp's converter needs a layer 2 to name linear_2
    "num_attention_heads": 2,
    "head_dim": 24,
    "image_size": 224,
    "patch_size": 14,
    "hidden_act": "silu",
    "rope_theta": 10000.0,
}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 64.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
CONFIGS = {
    "mistral3": {
        "model_type": "mistral3",
        "text_config": TEXT | {"model_type": "mistral", "rope_theta": 100.0, "sliding_window": None},
        "vision_config": VISION | {"hidden_act": "gelu"},
        "multimodal_projector_bias": True,
        "tie_word_embeddings": False,
    },
    "ministral3_vision": {
        "model_type": "mistral3",
        "text_config": TEXT | {"model_type": "ministral3", "rope_parameters": MINISTRAL3_ROPE},
    },
    "lighton_ocr": {"model_type": "lighton_ocr", "text_config": TEXT | {"model_type": "qwen3", "rope_theta": 100.0}},
}
_IMAGES = {
    "image_processor_type": "PixtralImageProcessorFast",
    "patch_size": 14,
    "size": {"longest_edge": 224},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_LIGHTON_MARKS = {
    "image_token": "<|image_pad|>",
    "image_break_token": "<|vision_pad|>",
    "image_end_token": "<|vision_end|>",
}
_MISTRAL_NAMES = [
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.language_model", "language_model.model"),
    (r"^model\.", ""),
]


def write(name, folder):
    config = {"vision_config": VISION, "image_token_id": VOCAB_SIZE + 1} | CONFIGS[name]
    if name == "lighton_ocr":
        write_model(folder, config)
        special = ["<|im_end|>", *_LIGHTON_MARKS.values(), "<|endoftext|>"]
        write_tokenizer(folder, special, end="<|im_end|>", image="<|image_pad|>", extra_special_tokens=_LIGHTON_MARKS)
    else:
        write_model(folder, config, _MISTRAL_NAMES)
        write_tokenizer(folder, ["</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"], end="</s>", image="[IMG]")
    processor_class = "LightOnOcrProcessor" if name == "lighton_ocr" else "PixtralProcessor"
    settings = {"processor_class": processor_class, "patch_size": 14, "spatial_merge_size": 2}
    write_json(folder / "processor_config.json", settings | {"image_processor": _IMAGES})
    return folder
