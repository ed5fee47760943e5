"""Tiny checkpoints whose rows every block divides, and one GGUF that is made without torch."""

import numpy as np

from tests.checkpoints import LLAMA3_ROPE, YARN_ROPE, seed_weights
from tests.gguf.files import (
    converted_tensors,
    decoder_keys,
    prefixed,
    quantized,
    text_config,
    vocabulary_keys,
    write_gguf,
)

TEXT = dict(vocab_size=320, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, head_dim=64, max_position_embeddings=2048)  # fmt: skip
MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256, norm_topk_prob=True)
FACTORS = [1 + index / 8 for index in range(32)]
LONGROPE = dict(rope_type="longrope", rope_theta=1e4, factor=1.0, short_factor=FACTORS, long_factor=FACTORS,
                original_max_position_embeddings=2048)  # fmt: skip
CONFIGS = {
    "llama": dict(model_type="llama", rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True),
    "llama_biased": dict(
        model_type="llama", attention_bias=True, rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=2.0)
    ),
    "llama_longrope": dict(model_type="llama", rope_parameters=LONGROPE),
    "qwen2": dict(model_type="qwen2"),
    "qwen3": dict(model_type="qwen3", rope_parameters=YARN_ROPE),
    "qwen3_moe": dict(model_type="qwen3_moe", **MOE),
}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call></tool_call>.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT = np.random.default_rng(0).integers(256, size=90).tolist()


def write_checkpoint(name, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.models.recorded import write_json, write_tokenizer

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TEXT | CONFIGS[name]))
    seed_weights(model).bfloat16().save_pretrained(folder)
    write_tokenizer(folder, [], TEMPLATE)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    write_json(folder, tokenizer_config=settings)
    return folder


def contents(folder, *type_names):
    """The keys and tensors of a text checkpoint's GGUF."""
    return decoder_keys(text_config(folder)) | vocabulary_keys(folder), quantized(converted_tensors(folder), type_names)


def smallest_contents():
    """A llama of 30 kB, with a tokenizer."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = [*sorted(ByteLevel.alphabet()), "ab", "abc", "<|im_start|>", "<|im_end|>"]
    sizes = dict(num_hidden_layers=1, hidden_size=32, intermediate_size=64, num_attention_heads=2, head_dim=16)
    rope = dict(rope_type="default", rope_theta=1e4)
    config = TEXT | sizes | dict(model_type="llama", num_key_value_heads=1, rms_norm_eps=1e-5, rope_parameters=rope)
    vocabulary = dict(model="gpt2", pre="gpt-2", tokens=tokens, token_type=[1] * 258 + [3, 3], merges=["a b", "ab c"])
    keys = decoder_keys(config) | prefixed("tokenizer.ggml", vocabulary | {"eos_token_id": 259})
    layer = dict(attn_norm=(32,), attn_q=(32, 32), attn_k=(16, 32), attn_v=(16, 32), attn_output=(32, 32))
    layer |= dict(ffn_norm=(32,), ffn_gate=(64, 32), ffn_up=(64, 32), ffn_down=(32, 64))
    shapes = {"token_embd": (260, 32), "output_norm": (32,)} | prefixed("blk.0", layer)
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return keys | {"tokenizer.chat_template": TEMPLATE}, quantized(tensors, ["Q8_0", "F16", "Q4_0"])


def write_smallest(path, keys=(), tensors=(), **options):
    """With these keys and tensors changed. None removes one."""
    own_keys, own_tensors = smallest_contents()
    kept = {name: tensor for name, tensor in (own_tensors | dict(tensors)).items() if tensor is not None}
    return write_gguf(path, own_keys | dict(keys), kept, **options)
