"""Tiny Qwen2-VL and Qwen2.5-VL checkpoints in the published layout."""

from tests.models.image_families import VOCAB_SIZE, write_json, write_model, write_tokenizer

SPECIAL = ["<|endoftext|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
ID = {token: VOCAB_SIZE + at for at, token in enumerate(SPECIAL)}
# Flat, with the older RoPE keys, as the published files are.
TEXT = {
    "vocab_size": 272,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
    "sliding_window": 32768,
    "use_sliding_window": False,
    "bos_token_id": ID["<|endoftext|>"],
    "eos_token_id": ID["<|im_end|>"],
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}
VISION = {
    "depth": 3,
    "num_heads": 2,
    "in_chans": 3,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
CONFIGS = {
    "qwen2_vl": {
        "tie_word_embeddings": True,
        "vision_config": VISION | {"embed_dim": 48, "mlp_ratio": 2, "hidden_size": 96},
    },
    "qwen2_5_vl": {
        "vision_config": VISION
        | {
            "hidden_size": 48,
            "intermediate_size": 100,
            "out_hidden_size": 96,
            "hidden_act": "silu",
            "window_size": 112,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        }
    },
}
PUBLISHED_NAMES = [(r"^model\.visual", "visual"), (r"^model\.language_model", "model")]


def write(model_type, folder, names=PUBLISHED_NAMES):
    write_model(folder, TEXT | CONFIGS[model_type] | {"model_type": model_type}, names)
    image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    write_tokenizer(folder, SPECIAL, end="<|im_end|>", image=image, video=video, tokenizer_class="Qwen2Tokenizer")
    write_json(
        folder / "preprocessor_config.json",
        {
            "min_pixels": 3136,
            "max_pixels": 12845056,
            "patch_size": 14,
            "temporal_patch_size": 2,
            "merge_size": 2,
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": "Qwen2VLProcessor" if model_type == "qwen2_vl" else "Qwen2_5_VLProcessor",
        },
    )
    return folder
