"""A tiny Mllama in the published layout."""

from tests.models.image_families import VOCAB_SIZE, write_json, write_model, write_tokenizer

START, END, IMAGE = SPECIAL = ["<|begin_of_text|>", "<|eot_id|>", "<|image|>"]
IMAGE_ID = VOCAB_SIZE + 2  # the first id that the head lacks, as in the published model
TEXT = {
    "model_type": "mllama_text_model",
    "vocab_size": IMAGE_ID,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 5,
    "cross_attention_layers": [1, 3],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rope_theta": 500.0,
    "bos_token_id": VOCAB_SIZE,
    "eos_token_id": [VOCAB_SIZE + 1],
    "pad_token_id": 0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
VISION = {
    "model_type": "mllama_vision_model",
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_global_layers": 2,
    "attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
    "max_num_tiles": 4,
    "intermediate_layers_indices": [0, 1],
    "vision_output_dim": 144,
}
PUBLISHED_NAMES = [
    (r"^model\.language_model", "language_model.model"),
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.", ""),
]
ROWS_PER_TILE = 17


def write(folder, names=PUBLISHED_NAMES):
    config = {"model_type": "mllama", "text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE_ID}
    # Tables of tile positions are so wide that their seeded values would be too small to show.
    write_model(
        folder, config, names, lambda name, weight: weight * (8 if "positional" in name and weight.ndim > 1 else 1)
    )
    write_tokenizer(folder, SPECIAL, start=START, end=END, image=IMAGE, bos_token=START)
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": "MllamaImageProcessor",
            "processor_class": "MllamaProcessor",
            "max_image_tiles": 4,
            "size": {"height": 56, "width": 56},
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "resample": 2,
            "image_std": [0.26862954, 0.26130258, 0.27577711],
        },
    )
    return folder
