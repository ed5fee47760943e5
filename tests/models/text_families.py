"""Tiny checkpoints of the text families, with uneven shapes and the options that published configs use."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import TEXT, seed_weights

# Two ranks divide its heads, but neither its vocabulary nor its MLP.
BASE = TEXT | dict(vocab_size=1003, intermediate_size=201, pad_token_id=0)
WIDE_HEADS = {key: value for key, value in BASE.items() if key != "head_dim"} | dict(hidden_size=144)  # of 24
MULTIPLIERS = dict(embedding_multiplier=12.0, attention_multiplier=0.1, residual_multiplier=0.3, logits_scaling=0.5)
GEMMA = BASE | dict(num_hidden_layers=3, sliding_window=40, query_pre_attn_scalar=20)
YARN = dict(rope_type="yarn", rope_theta=1e5, factor=32.0, original_max_position_embeddings=64)
LONGROPE = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75,
                short_factor=[1 + i / 9 for i in range(9)], long_factor=[1.0 + 3 * i for i in range(9)])  # fmt: skip
GLM = {key: value for key, value in BASE.items() if key != "head_dim"} | dict(
    num_hidden_layers=3, num_key_value_heads=6, q_lora_rank=40, kv_lora_rank=56, qk_nope_head_dim=20,
    qk_rope_head_dim=12, v_head_dim=28, n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=36,
)  # fmt: skip

FAMILIES = {
    "gpt_oss": ("gpt_oss", BASE | dict(intermediate_size=160, num_local_experts=6, num_experts_per_tok=3,
                                       sliding_window=40, swiglu_limit=1.5,
                                       rope_parameters=YARN | dict(truncate=False))),
    "gemma2": ("gemma2", GEMMA | dict(attn_logit_softcapping=3.0, final_logit_softcapping=4.0)),
    "gemma3": ("gemma3_text", GEMMA | dict(sliding_window_pattern=3, rope_local_base_freq=500.0, rope_theta=1e5,
                                           rope_scaling=dict(rope_type="linear", factor=8.0))),
    "mistral": ("mistral", BASE | dict(sliding_window=None, rope_theta=1e6)),
    "mistral_sliding": ("mistral", BASE | dict(sliding_window=40)),
    "ministral": ("ministral", BASE | dict(sliding_window=40, layer_types=["full_attention", "sliding_attention"])),
    "ministral3": ("ministral3", BASE | dict(tie_word_embeddings=True, rope_parameters=YARN | dict(
        mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3))),
    "mixtral": ("mixtral", BASE | dict(intermediate_size=76, num_local_experts=5)),
    "phi3": ("phi3", WIDE_HEADS | dict(num_key_value_heads=6, sliding_window=40)),
    "phi4_mini": ("phi3", WIDE_HEADS | dict(rope_parameters=LONGROPE, original_max_position_embeddings=256,
                                            sliding_window=4096, tie_word_embeddings=True)),
    "smollm3": ("smollm3", WIDE_HEADS | dict(num_hidden_layers=4, rope_theta=5e6)),
    "granite": ("granite", WIDE_HEADS | MULTIPLIERS | dict(attention_bias=True)),
    "granitemoe": ("granitemoe", WIDE_HEADS | MULTIPLIERS | dict(intermediate_size=36, num_local_experts=7,
                                                                 num_experts_per_tok=3, tie_word_embeddings=True)),
    "granitemoeshared": ("granitemoeshared", WIDE_HEADS | MULTIPLIERS | dict(intermediate_size=36,
                                                                             shared_intermediate_size=51)),
    "glm4_moe_lite": ("glm4_moe_lite", GLM | dict(rope_theta=1e6)),
    "glm4_moe_lite_grouped": ("glm4_moe_lite", GLM | dict(
        q_lora_rank=None, n_group=4, topk_group=2, n_shared_experts=2, norm_topk_prob=False, rope_interleave=False,
        attention_bias=True, rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=0.7))),
    "gpt2": ("gpt2", dict(vocab_size=1003, n_embd=90, n_head=6, n_layer=2, n_positions=301, bos_token_id=1,
                          eos_token_id=2)),
    "gpt2_rescaled": ("gpt2", dict(vocab_size=1003, n_embd=90, n_head=6, n_layer=2, n_inner=77, bos_token_id=1,
                                   eos_token_id=2, scale_attn_by_inverse_layer_idx=True, activation_function="relu",
                                   tie_word_embeddings=False)),
}  # fmt: skip
_written = {}


def seeded(name, **changes):
    model_type, values = FAMILIES[name]
    model = seed_weights(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values | changes)))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("e_score_correction_bias"):  # which is no parameter
                tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator))
            elif model_type.startswith("gemma") and "norm" in key:  # to which the model adds 1
                tensor -= 1
    return model


def write(name, folder, **changes):
    """Without a tokenizer."""
    seeded(name, **changes).bfloat16().save_pretrained(folder)
    return folder


def pack_experts(folder):
    """Give a gpt-oss random experts in MXFP4. Returns a copy with their values, as transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    packed = dict(floats)
    for name in [name for name in floats if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, num_inputs, num_outputs = packed.pop(name).shape
        shape = count, num_outputs, num_inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    config, held = json.loads((folder / "config.json").read_text()), folder.with_name(f"{folder.name} as floats")
    held.mkdir()
    (held / "config.json").write_text(json.dumps(config))
    save_file(floats, held / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    return held


def text_checkpoint(tmp_path_factory, name):
    """Written once, and then shared by tests, which must not change it."""
    if name not in _written:
        _written[name] = write(name, tmp_path_factory.mktemp(name))
    return _written[name]
