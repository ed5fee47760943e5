"""The hybrid families against transformers and PEFT, and against themselves in other batches and on several ranks."""

import shutil
from contextlib import closing
from random import Random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.driving import answer, make_engine, make_request, run
from tests.models.adapters import small_checkpoint
from tests.models.hybrids import HYBRIDS
from tests.models.oracle import EXACT, errors, reference_logprobs, reference_model
from tests.models.published import count_parameters
from tests.models.test_lora_reach import ask, distance_from_peft, scores, train
from tests.models.test_published_sizes import sized

PROMPT = Random(0).choices(range(20, 1000), k=150)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_float32_logprobs_match_transformers(tmp_path_factory, name, device):
    folder = small_checkpoint(tmp_path_factory, name)
    engine = make_engine(folder, device=device, dtype="float32", max_num_batched_tokens=48, threads=1)
    got = answer(engine, PROMPT, prompt_logprobs=5)
    assert errors(got, PROMPT, reference_logprobs(folder, PROMPT + got.token_ids)).max() < EXACT


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "nemotron_h_moe"])
def test_same_request_same_bits(tmp_path_factory, name):
    folder = small_checkpoint(tmp_path_factory, name)
    prompts = [PROMPT, PROMPT[:40] * 3, PROMPT[:130] + PROMPT[:7]]  # the second invites speculation
    requests = [make_request(prompt, str(at), max_tokens=12) for at, prompt in enumerate(prompts)]
    plain = make_engine(folder, quantization="int8", enable_prefix_caching=False, speculation="off", threads=1)
    alone = [run(plain, request)[0] for request in requests]
    busy = make_engine(folder, quantization="int8", max_num_batched_tokens=23, threads=2)
    assert run(busy, *requests) == alone
    again = run(busy, *requests)
    assert again == alone and again[0].num_cached_tokens > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "lfm2_moe", "granite_hybrid", "nemotron_h_latent"])
def test_two_ranks_with_an_adapter_match_peft(tmp_path_factory, tmp_path, name):
    """The adapter is on every linear layer that PEFT allows, and replaces the recurrent layers' norms."""
    folder = small_checkpoint(tmp_path_factory, name)
    modules = dict(reference_model(folder).named_modules())
    targets = [key for key, module in modules.items() if type(module) is torch.nn.Linear and key != "lm_head"]
    if "mamba" in str(HYBRIDS[name]):
        targets = [key for key in targets if not key.endswith("out_proj")]
    norms = [key for key, module in modules.items() if type(module).__name__.endswith("NormGated")]
    adapter = train(folder, tmp_path, target_modules=targets, modules_to_save=norms or None)
    with closing(make_engine(folder, lora=adapter, dtype="float32", tensor_parallel_size=2, threads=1)) as engine:
        adapted, base = run(engine, ask(PROMPT, adapter), ask(PROMPT))
    assert distance_from_peft(folder, adapter, adapted, PROMPT) < EXACT
    assert errors(base, PROMPT, reference_logprobs(folder, PROMPT + base.token_ids)).max() < EXACT
    assert np.abs(scores(adapted) - scores(base)).max() > 0.05


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_a_block_that_guesses_further_tokens_does_not_stop_the_start(tmp_path_factory, tmp_path):
    for name in ("qwen3_next", "nemotron_h_moe"):
        source = small_checkpoint(tmp_path_factory, name)
        folder = rewritten(
            source, tmp_path / name, lambda tensors: tensors | {"mtp.layers.0.norm.weight": torch.ones(3)}
        )
        assert answer(make_engine(folder), PROMPT[:9]) == answer(make_engine(source), PROMPT[:9])


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "lfm2", "nemotron_h"])
def test_a_folder_in_the_form_of_mlx_matches_transformers(tmp_path_factory, tmp_path, name):
    """mlx has a convolution's channels last, and Qwen's norms with their 1 added."""

    def as_mlx(key, values):
        is_shifted = name.startswith("qwen") and key.endswith("norm.weight") and ".linear_attn." not in key
        return values.mT.contiguous() if ".conv" in key and values.ndim == 3 else values.float() + is_shifted

    source = small_checkpoint(tmp_path_factory, name)
    folder = rewritten(source, tmp_path / "mlx", lambda tensors: {key: as_mlx(key, x) for key, x in tensors.items()})
    adapter = train(source, tmp_path / "adapter", target_modules=["v_proj"], modules_to_save=["norm"])
    adapted, base = run(make_engine(folder, lora=adapter, dtype="float32"), ask(PROMPT, adapter), ask(PROMPT))
    assert errors(base, PROMPT, reference_logprobs(source, PROMPT + base.token_ids)).max() < EXACT
    assert distance_from_peft(source, adapter, adapted, PROMPT) < EXACT


def lfm2_layers(count, attending):
    return ["full_attention" if layer in attending else "conv" for layer in range(count)]


QWEN = dict(head_dim=256, full_attention_interval=4, attn_output_gate=True, mtp_num_hidden_layers=1,
            rope_parameters=dict(rope_type="default", rope_theta=10000000, partial_rotary_factor=0.25,
                                 mrope_interleaved=True, mrope_section=[11, 11, 10]))  # fmt: skip
LFM2 = dict(norm_eps=1e-5, conv_L_cache=3, conv_bias=False, rope_theta=1e6)
NEMOTRON = dict(head_dim=128, n_groups=8, ssm_state_size=128, conv_kernel=4, time_step_limit=[0.0, float("inf")])
# Qwen's are without their towers and their blocks for further tokens. The routers' biases count.
PUBLISHED = {
    "Qwen3.5-0.8B": (752_393_024, sized(
        "qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True, **QWEN)),
    "Qwen3.6-27B": (26_895_998_464, sized(
        "qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, linear_num_value_heads=48, output_gate_type="swish", **QWEN)),
    "Qwen3.5-35B-A3B": (34_660_610_688, sized(
        "qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, num_experts=256, num_experts_per_tok=8,
        moe_intermediate_size=512, shared_expert_intermediate_size=512, **QWEN)),
    "Qwen3-Next-80B-A3B": (79_674_391_296, sized(
        "qwen3_next", 151936, 2048, 5120, 48, 16, 2, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512,
        partial_rotary_factor=0.25, rope_theta=10000000, rope_scaling=None, mlp_only_layers=[])),
    "LFM2-350M": (354_483_968, sized(
        "lfm2", 65536, 1024, None, 16, 16, 8, block_ff_dim=6656, block_auto_adjust_ff_dim=True,
        full_attn_idxs=[2, 5, 8, 10, 12, 14], **LFM2)),
    "LFM2-8B-A1B": (8_339_930_560, sized(
        "lfm2_moe", 65536, 2048, 7168, 24, 32, 8, num_experts=32, moe_intermediate_size=1792, num_dense_layers=2,
        layer_types=lfm2_layers(24, [2, 6, 10, 14, 18, 21]), **LFM2)),
    "granite-4.0-h-tiny": (6_939_037_248, sized(
        "granitemoehybrid", 100352, 1536, 512, 40, 12, 4, num_local_experts=64, num_experts_per_tok=6,
        shared_intermediate_size=1024, mamba_n_heads=48, mamba_d_head=64, mamba_d_state=128, tie_word_embeddings=True,
        position_embedding_type="nope", layer_types=[*["mamba"] * 5, "attention", *["mamba"] * 4] * 4)),
    "Nemotron-3-Nano-4B": (3_973_556_832, sized(
        "nemotron_h", 131072, 3136, 12544, 42, 40, 8, mamba_num_heads=96, mamba_head_dim=80,
        hybrid_override_pattern="M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-", **NEMOTRON)),
    "Nemotron-3-Nano-30B-A3B": (31_577_940_288, sized(
        "nemotron_h", 131072, 2688, 1856, 52, 32, 2, mamba_num_heads=64, mamba_head_dim=64, n_routed_experts=128,
        num_experts_per_tok=6, moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", **NEMOTRON)),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_model_has_its_published_size(name):
    count, config = PUBLISHED[name]
    assert count_parameters(config) == count
