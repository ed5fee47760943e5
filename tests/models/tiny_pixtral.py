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
CONFIGS = {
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


def write(name, folder):
    write_model(folder, {"vision_config": VISION, "image_token_id": VOCAB_SIZE + 1} | CONFIGS[name])
    special = ["<|im_end|>", *_LIGHTON_MARKS.values(), "<|endoftext|>"]
    write_tokenizer(folder, special, end="<|im_end|>", image="<|image_pad|>", extra_special_tokens=_LIGHTON_MARKS)
    settings = {"processor_class": "LightOnOcrProcessor", "patch_size": 14, "spatial_merge_size": 2}
    write_json(folder / "processor_config.json", settings | {"image_processor": _IMAGES})
    return folder
