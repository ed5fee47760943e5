"""What the soak serves: a tiny seeded Qwen2-VL with one token a byte, and seeded adapters for any model."""

import json
import math
import re
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Large enough that requests pile up in the workers and not in the front end.
WIDTH, HEAD, INNER, VOCABULARY, LAYERS, TOWER, RANK = 128, 32, 384, 272, 4, 32, 4
SPECIAL = ["<|endoftext|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
ROLES = ["bos", "eos", "vision_start", "vision_end", "image", "video"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
FILES = {
    "config.json": {
        "model_type": "qwen2_vl",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": WIDTH // HEAD,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "tie_word_embeddings": False,
        "vision_config": {"depth": LAYERS, "num_heads": 1, "embed_dim": TOWER, "mlp_ratio": 2, "hidden_size": WIDTH},
        **{f"{role}_token_id": 256 + index for index, role in enumerate(ROLES)},
    },
    "preprocessor_config.json": {
        "min_pixels": 3136,
        "max_pixels": 12845056,
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2VLProcessor",
    },
    "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "eos_token": SPECIAL[1], "chat_template": TEMPLATE},
}
# module: (the shape of its weight, whether it has a bias)
DECODER_LAYER = {
    "input_layernorm": ((WIDTH,), False),
    "self_attn.q_proj": ((WIDTH, WIDTH), True),
    "self_attn.k_proj": ((HEAD, WIDTH), True),
    "self_attn.v_proj": ((HEAD, WIDTH), True),
    "self_attn.o_proj": ((WIDTH, WIDTH), False),
    "post_attention_layernorm": ((WIDTH,), False),
    "mlp.gate_proj": ((INNER, WIDTH), False),
    "mlp.up_proj": ((INNER, WIDTH), False),
    "mlp.down_proj": ((WIDTH, INNER), False),
}
TOWER_LAYER = {
    "norm1": ((TOWER,), True),
    "attn.qkv": ((3 * TOWER, TOWER), True),
    "attn.proj": ((TOWER, TOWER), True),
    "norm2": ((TOWER,), True),
    "mlp.fc1": ((2 * TOWER, TOWER), True),
    "mlp.fc2": ((TOWER, 2 * TOWER), True),
}
MODULES = {
    "model.embed_tokens": ((VOCABULARY, WIDTH), False),
    **{f"model.layers.{at}.{name}": each for at in range(LAYERS) for name, each in DECODER_LAYER.items()},
    "model.norm": ((WIDTH,), False),
    "lm_head": ((VOCABULARY, WIDTH), False),
    "visual.patch_embed.proj": ((TOWER, 3, 2, 14, 14), False),
    **{f"visual.blocks.{at}.{name}": each for at in range(LAYERS) for name, each in TOWER_LAYER.items()},
    "visual.merger.ln_q": ((TOWER,), True),
    "visual.merger.mlp.0": ((4 * TOWER, 4 * TOWER), True),
    "visual.merger.mlp.2": ((WIDTH, 4 * TOWER), True),
}


def write_checkpoint(folder: Path) -> Path:
    folder.mkdir()
    rng, weights = np.random.default_rng(0), {}
    for name, (shape, has_bias) in MODULES.items():
        weights[f"{name}.weight"] = _matrix(rng, *shape) if len(shape) > 1 else np.ones(shape, np.float32)
        if has_bias:
            weights[f"{name}.bias"] = _matrix(rng, 1, shape[0])[0]
    save_file(weights, folder / "model.safetensors")
    for name, content in FILES.items():
        (folder / name).write_text(json.dumps(content))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_adapter(checkpoint: Path, folder: Path, seed: int) -> Path:
    """A LoRA on the decoder's output projections of attention, with the keys that PEFT gives a text model."""
    folder.mkdir()
    rng, tensors = np.random.default_rng(seed), {}
    for file in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(file, "numpy") as weights:
            names = weights.keys()
            for name in names:
                if found := re.fullmatch(r"(?:(?:\w*model|llm)\.)+(layers\.\d+\.self_attn\.o_proj)\.weight", name):
                    num_outputs, num_inputs = weights.get_slice(name).get_shape()
                    tensors[f"base_model.model.model.{found[1]}.lora_A.weight"] = _matrix(rng, RANK, num_inputs)
                    tensors[f"base_model.model.model.{found[1]}.lora_B.weight"] = _matrix(rng, num_outputs, RANK) / 8
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


def _matrix(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * (1.5 / math.sqrt(math.prod(shape[1:])))
