"""A tiny Gemma 3 with its tower, in the published layout."""

from tests.models.image_families import VOCAB_SIZE, write_json, write_model, write_tokenizer

MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
SPECIAL = ["<pad>", "<end_of_turn>", *MARKS.values()]
TOKENS_PER_IMAGE = 9
CONFIG = {
    "model_type": "gemma3",
    "image_token_index": VOCAB_SIZE + SPECIAL.index("<image_soft_token>"),
    "eos_token_id": VOCAB_SIZE + 1,
    "mm_tokens_per_image": TOKENS_PER_IMAGE,
    "text_config": {
        "model_type": "gemma3_text",
        "vocab_size": VOCAB_SIZE + len(SPECIAL),  # llama.cpp's converter cuts off further rows
        "hidden_size": 96,
        "intermediate_size": 200,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "max_position_embeddings": 4096,
        "sliding_window": 7,  # less than an image
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 126,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
PUBLISHED_NAMES = [
    (r"^model\.vision_tower", "vision_tower.vision_model"),
    (r"^model\.multi_modal", "multi_modal"),
    (r"^model\.language_model", "language_model.model"),
]


def less_one(name, weight):
    """Gemma's own norms add it again."""
    return weight - 1 if name.endswith("norm.weight") and "vision_tower" not in name else weight


def write(folder, names=PUBLISHED_NAMES):
    write_model(folder, CONFIG, names, less_one)
    write_tokenizer(folder, SPECIAL, end="<end_of_turn>", image="<start_of_image>", extra_special_tokens=MARKS)
    images = {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 126, "width": 126},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_seq_length": TOKENS_PER_IMAGE,
        "do_pan_and_scan": None,
        "pan_and_scan_max_num_crops": None,
    }
    write_json(folder / "preprocessor_config.json", images)
    settings = {"processor_class": "Gemma3Processor", "image_seq_length": TOKENS_PER_IMAGE}
    write_json(folder / "processor_config.json", settings)
    return folder
