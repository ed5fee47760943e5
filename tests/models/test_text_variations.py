"""The text families of text_families.py, against transformers and PEFT."""

import json
import shutil
from contextlib import closing
from random import Random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.driving import answer, make_engine, make_request, run
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.test_configs import assert_same, typed
from tests.models.test_lora_reach import ask, distance_from_peft, scores, train
from tests.models.text_families import FAMILIES, pack_experts, text_checkpoint, write
from whimbrel.checkpoints.stop_tokens import turn_end_ids
from whimbrel.checkpoints.tokenizer.folder import TokenizerSource
from whimbrel.core.errors import StartupError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on GPT-2's layout

PROMPT = Random(0).choices(range(10, 1000), k=150)
# Those that bring layers or ops of their own. For the others, the longer tests are marked as slow.
DISTINCT = ["gpt_oss", "gemma2", "phi4_mini", "glm4_moe_lite", "gpt2"]
NAMES = [pytest.param(name, marks=() if name in DISTINCT else pytest.mark.slow) for name in FAMILIES]


def errors_of(folder, reference=None, prompt=PROMPT, **settings):
    engine = make_engine(folder, **{"dtype": "float32", "max_num_batched_tokens": 48, "threads": 1} | settings)
    with closing(engine):
        got = answer(engine, prompt, prompt_logprobs=5)
    return errors(got, prompt, reference_logprobs(reference or folder, prompt + got.token_ids))


def changed(source, folder, config=(), tensors=lambda tensors: tensors):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | dict(config)))
    save_file(tensors(load_file(source / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_float32_logprobs_match_transformers(tmp_path_factory, name):
    assert errors_of(text_checkpoint(tmp_path_factory, name)).max() < EXACT


@pytest.mark.parametrize("name", DISTINCT)
def test_the_reference_ops_match_transformers(tmp_path_factory, name):
    assert errors_of(text_checkpoint(tmp_path_factory, name), device="reference").max() < EXACT


@pytest.mark.parametrize("is_tiny", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_config_reads_as_in_transformers(name, is_tiny):
    model_type, values = FAMILIES[name]
    config = json.loads(json.dumps(values if is_tiny else {})) | {"model_type": model_type}
    saved = json.loads(AutoConfig.for_model(**json.loads(json.dumps(config))).to_json_string(use_diff=False))
    for ours in (typed(config), typed(saved)):
        theirs = dict(saved)
        if model_type == "gpt2":
            theirs["n_inner"] = saved["n_inner"] or 4 * saved["n_embd"]
            assert ours.activation_function == theirs.pop("activation_function").replace("gelu_new", "gelu_tanh")
        theirs = {key: value for key, value in theirs.items() if value is not None or "softcapping" in key}
        assert assert_same(ours, theirs) > 10


@pytest.mark.parametrize("name", NAMES)
def test_same_request_same_bits(tmp_path_factory, name):
    folder = text_checkpoint(tmp_path_factory, name)
    prompts = [PROMPT + PROMPT[:90], PROMPT[:40] * 3, PROMPT[::-1][:7]]  # the second invites speculation
    requests = [make_request(prompt, str(at), max_tokens=12) for at, prompt in enumerate(prompts)]
    plain = make_engine(folder, quantization="int8", enable_prefix_caching=False, speculation="off", threads=1)
    alone = [run(plain, request)[0] for request in requests]
    busy = make_engine(folder, quantization="int8", max_num_batched_tokens=23, threads=2)
    assert run(busy, *requests) == alone
    again = run(busy, *requests)
    assert again == alone and again[0].num_cached_tokens > 0


@pytest.mark.parametrize("name", NAMES)
def test_two_ranks_match_transformers_and_with_an_adapter_peft(tmp_path_factory, tmp_path, name):
    folder, prompt = text_checkpoint(tmp_path_factory, name), PROMPT[:70]
    modules = r"(?!.*\.experts\.).*\.(\w+_proj|kv_a_proj_with_mqa|c_attn|c_fc)|.*shared_mlp\.\w+_linear"
    if name.startswith(("glm", "mixtral")):  # PEFT takes the name of an MLP's projection for that of the experts
        modules = r".*self_attn\.\w*_proj\w*"
    adapter = train(folder, tmp_path, target_modules=modules, modules_to_save=["input_layernorm", "ln_1"])
    with closing(make_engine(folder, lora=adapter, dtype="float32", tensor_parallel_size=2)) as engine:
        base, adapted = run(engine, ask(prompt), ask(prompt, adapter))
    assert errors(base, prompt, reference_logprobs(folder, prompt + base.token_ids)).max() < EXACT
    assert distance_from_peft(folder, adapter, adapted, prompt) < EXACT
    assert np.abs(scores(base) - scores(adapted)).max() > 0.1


def test_mxfp4_experts_match_transformers_and_stay_packed(tmp_path, capfd):
    folder = write("gpt_oss", tmp_path / "model")
    held = pack_experts(folder)
    assert errors_of(folder, held).max() < EXACT
    assert make_engine(folder).info.precision == "MXFP4"
    # The packed kernels round their inputs. Half of the experts' width is no whole number of blocks.
    assert np.median(errors_of(folder, held, dtype="auto", tensor_parallel_size=2)) < 0.05
    assert "held as floats" not in capfd.readouterr().err


def test_longropes_long_factors_serve_a_context_past_the_original(tmp_path_factory):
    folder = text_checkpoint(tmp_path_factory, "phi4_mini")
    assert make_engine(folder).info.max_model_len == 256
    assert errors_of(folder, prompt=2 * PROMPT, max_model_len=400).max() < EXACT


def test_the_latent_cache_holds_one_latent_a_token(tmp_path_factory):
    engine = make_engine(text_checkpoint(tmp_path_factory, "glm4_moe_lite"), kv_cache_memory=3 * 2 * 80 * 1024)
    assert engine.info.kv_capacity_tokens == 1024  # 3 layers of 56 + 12 numbers of 2 bytes, padded to 80


def test_glms_layer_for_a_second_token_is_passed_over(tmp_path_factory, tmp_path):
    source = text_checkpoint(tmp_path_factory, "glm4_moe_lite")
    extra = {"model.layers.3.eh_proj.weight": torch.ones(96, 192)}
    folder = changed(source, tmp_path / "model", {"num_nextn_predict_layers": 1}, lambda tensors: tensors | extra)
    assert answer(make_engine(folder), PROMPT) == answer(make_engine(source), PROMPT)


def test_gpt2_as_it_was_published_gives_the_same_bits(tmp_path_factory, tmp_path):
    def without_prefix_and_with_masks(tensors):
        masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 301, 301).tril() for layer in range(2)}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks

    source = text_checkpoint(tmp_path_factory, "gpt2")
    folder = changed(source, tmp_path / "model", tensors=without_prefix_and_with_masks)
    assert answer(make_engine(folder), PROMPT) == answer(make_engine(source), PROMPT)


@pytest.mark.parametrize(
    ("template", "ends"),
    [("<|assistant|> <|end|>", (0,)), ("<|start|>assistant<|channel|> <|end|> <|call|> <|return|>", (1, 2))],
    ids=["phi", "harmony"],
)
def test_end_ends_phis_answer_but_not_harmonys(template, ends):
    tokenizer = TokenizerSource(b"", {}, {"<|end|>": 0, "<|return|>": 1, "<|call|>": 2})
    assert turn_end_ids(tokenizer, template) == ends


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha 1.0, which is not supported"),
        ("gpt_oss", {"num_experts_per_tok": 7}, "more than num_local_experts"),
        ("gemma3", {"use_bidirectional_attention": True}, "cannot generate"),
        ("gemma2", {"layer_types": ["full_attention"]}, "an entry for each of the 3 layers"),
        ("phi4_mini", {"rope_scaling": {"type": "su", "short_factor": [1] * 12}}, "long_factor .* must have 12"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.3}}, "an even part of 24"),
        ("mistral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "must be 1"),
        ("glm4_moe_lite", {"n_group": 3}, "multiple of n_group"),
        ("glm4_moe_lite", {"n_group": 4}, "num_experts_per_tok 3, which must be 2 at most"),
        ("gpt2", {"n_head": 7}, "multiple of n_head"),
        ("gpt2", {"add_cross_attention": True}, "not supported"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(name, config, cause):
    model_type, values = FAMILIES[name]
    with pytest.raises(StartupError, match=cause):
        typed(values | config | {"model_type": model_type})
