"""Tiny Llama 4 checkpoints in the published layout."""

from tests.models.image_families import VOCAB_SIZE, write_json, write_model, write_tokenizer

SPECIAL = [
    "<|begin_of_text|>",
    "<|eot|>",
    "<|image_start|>",
    "<|image_end|>",
    "<|tile_x_separator|>",
    "<|tile_y_separator|>",
    "<|image|>",
    "<|patch|>",
]
ID = {token: VOCAB_SIZE + at for at, token in enumerate(SPECIAL)}
# The fourth layer has no RoPE, and the fifth shows what it did to every token. Chunks end inside KV blocks.
TEXT = {
    "model_type": "llama4_text",
    "vocab_size": 272,
    "hidden_size": 96,
    "intermediate_size": 72,
    "intermediate_size_mlp": 200,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 40,
    "floor_scale": 24,
    "attn_scale": 0.3,
    "no_rope_layers": [],
    "max_position_embeddings": 2048,
    "rope_theta": 500.0,
    "bos_token_id": ID["<|begin_of_text|>"],
    "eos_token_id": [ID["<|eot|>"]],
}
VARIANTS = {
    "scout": {
        "use_qk_norm": True,
        "interleave_moe_layer_step": 1,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 16.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 64,
        },
    },
    "maverick": {"use_qk_norm": False, "interleave_moe_layer_step": 2, "rope_scaling": None},
}
VISION = {
    "model_type": "llama4_vision_model",
    "hidden_size": 48,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 84,
    "patch_size": 14,
    "pixel_shuffle_ratio": 0.5,
    "projector_input_dim": 80,
    "projector_output_dim": 80,
    "vision_output_dim": 80,
    "rope_theta": 10000,
}
ROWS_PER_TILE = 9


def write(variant, folder):
    config = {"model_type": "llama4", "text_config": TEXT | VARIANTS[variant], "vision_config": VISION}
    # Without the norm on queries and keys, seeded weights would make scores twice as large as with it.
    factor = 1 if VARIANTS[variant]["use_qk_norm"] else 0.5
    write_model(
        folder,
        config | {"image_token_index": ID["<|patch|>"]},
        adjust=lambda name, weight: weight * (factor if "language_model" in name and "k_proj" in name else 1),
    )
    start = "<|begin_of_text|>"
    write_tokenizer(folder, SPECIAL, start=start, end="<|eot|>", image="<|image|>", bos_token=start)
    write_json(folder / "processor_config.json", {"processor_class": "Llama4Processor", "patch_size": 14})
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": "Llama4ImageProcessorFast",
            "processor_class": "Llama4Processor",
            "max_patches": 16,
            "size": {"height": 84, "width": 84},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "resize_to_max_canvas": False,
        },
    )
    return folder
