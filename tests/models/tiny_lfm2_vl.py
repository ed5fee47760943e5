"""Tiny LFM2-VL checkpoints in the published layout."""

from tests.models.hybrids import HYBRIDS
from tests.models.image_families import VOCAB_SIZE, write_json, write_model, write_tokenizer

PLACES = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 7) for column in range(1, 7)]
SPECIAL = ["<|im_end|>", "<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *PLACES]
TEXT = HYBRIDS["lfm2"][1] | {"model_type": "lfm2", "vocab_size": 304, "eos_token_id": VOCAB_SIZE, "conv_bias": False}
VISION = {
    "model_type": "siglip2_vision_model",
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_patches": 49,
    "patch_size": 16,
    "vision_use_head": False,
}
CONFIGS = {
    "lfm2_vl": {"projector_hidden_size": 72},
    "lfm2_5_vl": {"projector_hidden_size": 56, "projector_use_layernorm": False, "projector_bias": False},
}
IMAGES = {
    "image_processor_type": "Lfm2VlImageProcessorFast",
    "tile_size": 96,
    "max_tiles": 6,
    "min_image_tokens": 4,
    "max_image_tokens": 12,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
PUBLISHED_NAMES = [(r"^model\.vision_tower", "model.vision_tower.vision_model")]


def write(name, folder):
    config = {"model_type": "lfm2_vl", "text_config": TEXT, "vision_config": VISION, "image_token_id": VOCAB_SIZE + 1}
    write_model(folder, config | CONFIGS[name], PUBLISHED_NAMES)
    write_tokenizer(folder, SPECIAL, end="<|im_end|>", image="<image>")
    own = {"use_thumbnail": False} if name == "lfm2_vl" else {"resample": 3, "max_pixels_tolerance": 1.5}
    write_json(
        folder / "processor_config.json", {"processor_class": "Lfm2VlProcessor", "image_processor": IMAGES | own}
    )
    return folder
