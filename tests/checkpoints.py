"""Checkpoints for tests: real ones from the hub, and seeded tiny ones of real architectures."""

import shutil
from pathlib import Path

from tests.models.hybrids import HYBRIDS, seed_recurrence

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Widths that no kernel tile divides, so that every edge is met.
TEXT = dict(vocab_size=49152, hidden_size=96, intermediate_size=200, num_hidden_layers=2, num_attention_heads=6,
            num_key_value_heads=2, head_dim=32, max_position_embeddings=2048, bos_token_id=1,
            eos_token_id=2)  # fmt: skip
LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
                   original_max_position_embeddings=64)  # fmt: skip
YARN_ROPE = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=512)
VISION = dict(hidden_size=48, intermediate_size=100, num_hidden_layers=2, num_attention_heads=2, image_size=512,
              patch_size=16)  # fmt: skip
TINY = {
    "llama": ("llama", TEXT | dict(rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True)),
    "qwen2": ("qwen2", TEXT),
    "qwen2_sliding": ("qwen2", TEXT | dict(use_sliding_window=True, sliding_window=40, max_window_layers=1)),
    "qwen3": ("qwen3", TEXT | dict(tie_word_embeddings=True)),
    "qwen3_yarn": ("qwen3", TEXT | dict(rope_parameters=YARN_ROPE)),
    "qwen3_moe": ("qwen3_moe", TEXT | dict(num_hidden_layers=3, mlp_only_layers=[1], num_experts=8,
                                           num_experts_per_tok=3, moe_intermediate_size=72, norm_topk_prob=True)),
    "qwen3_5": ("qwen3_5_text", HYBRIDS["qwen3_5"][1] | dict(vocab_size=49152)),
    "idefics3": ("idefics3", dict(text_config=TEXT | dict(model_type="llama", vocab_size=49280, pad_token_id=2),
                                  vision_config=VISION, scale_factor=4, image_token_id=49190, pad_token_id=2)),
}  # fmt: skip


def download(name):
    from whimbrel.checkpoints.checkpoint import open_checkpoint

    return Path(open_checkpoint(name).folder)


def seed_weights(model, seed=0):
    """Weights large enough that a wrong mask, position, bias or norm shows in the logprobs."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.copy_(1.5 * noise / (weight[0].numel() if weight.ndim > 3 else weight.shape[-1]) ** 0.5)
            else:
                weight.copy_(0.2 * noise + (0 if name.endswith("bias") else 1))
    return model


def copy_preprocessing(source, folder):
    for file in source.iterdir():
        if file.suffix in (".json", ".jinja", ".txt") and file.name not in ("config.json", "generation_config.json"):
            shutil.copyfile(file, folder / file.name)


def write_tiny(name, folder, dtype="bfloat16", **save_options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model_type, values = TINY[name]
    has_vision = "vision_config" in values
    maker = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    model = seed_recurrence(seed_weights(maker.from_config(AutoConfig.for_model(model_type, **values))))
    model.to(getattr(torch, dtype)).save_pretrained(folder, **save_options)
    copy_preprocessing(download(SMOLVLM if has_vision else SMOLLM2), folder)
    return folder
