"""Whole tiny models, through the engine, the graphs and the kernels."""

from functools import cache
from random import Random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.checkpoints import seed_weights
from tests.cuda.devices import NARROW, hide_first_token, noise, stand_in_for_gpu
from tests.driving import answer, make_engine, make_request, opened, run
from tests.models.oracle import EXACT, errors, reference_logprobs
from whimbrel.checkpoints.draft import with_draft
from whimbrel.core.request import AdapterUse, MediaItem, Prompt, Request
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.engine.speculation.pacer import Pacer
from whimbrel.models.layers.pixels import leveled
from whimbrel.ops.cuda import backend

SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 61, "num_key_value_heads": 1, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
EXPERTS = {"mlp_only_layers": [1], "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
IMAGE_ID = 60
CONFIGS = {
    "qwen2": TEXT | WINDOW | {"tie_word_embeddings": True},
    "qwen3_moe": TEXT | EXPERTS,
    "idefics3": {
        "text_config": TEXT | {"model_type": "llama", "num_hidden_layers": 1, "pad_token_id": 2},
        "vision_config": SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4},
        "scale_factor": 2,
        "image_token_id": IMAGE_ID,
        "pad_token_id": 2,
    },
}
PROMPT = Random(0).choices(range(3, 60), k=7)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def write(name):
        maker = AutoModelForImageTextToText if name == "idefics3" else AutoModelForCausalLM
        folder = tmp_path_factory.mktemp(name)
        seed_weights(maker.from_config(AutoConfig.for_model(name, **CONFIGS[name]))).bfloat16().save_pretrained(folder)
        return folder

    return cache(write)


@pytest.fixture(autouse=True)
def tested_gpu(monkeypatch):
    stand_in_for_gpu(monkeypatch)


def gpu_engine(folder, **settings):
    usual = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 2, "speculation": "off"}
    return make_engine(folder, **usual | {"kv_cache_memory": "64KiB"} | settings)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe"])
def test_text_logprobs_match_transformers(folder_of, name):
    engine = gpu_engine(folder_of(name), kv_cache_memory=None, max_model_len=64)  # sized from a rehearsal
    got = answer(engine, PROMPT, max_tokens=3, prompt_logprobs=5)
    assert engine.info.device == "cuda"
    assert errors(got, PROMPT, reference_logprobs(folder_of(name), PROMPT + got.token_ids)).max() < EXACT


def test_tokens_that_stay_on_the_gpu_between_steps_are_those_of_transformers(folder_of):
    folder, prompts = folder_of("qwen2"), [PROMPT[:2], PROMPT[2:3]]
    requests = [make_request(prompt, str(at), max_tokens=3, logprobs=None) for at, prompt in enumerate(prompts)]
    for prompt, got in zip(prompts, run(gpu_engine(folder), *requests), strict=True):
        assert reference_logprobs(folder, prompt + got.token_ids)[-4:-1].argmax(1).tolist() == got.token_ids


def test_an_engine_whose_attention_misses_one_token_does_not_match_transformers(folder_of, monkeypatch):
    hide_first_token(monkeypatch)
    got = answer(gpu_engine(folder_of("qwen2"), enforce_eager=True), PROMPT[:3], max_tokens=1)
    assert errors(got, PROMPT[:3], reference_logprobs(folder_of("qwen2"), PROMPT[:3] + got.token_ids)).max() > EXACT


def test_logprobs_of_a_picture_match_transformers(folder_of):
    folder, token_ids = folder_of("idefics3"), [5, *[IMAGE_ID] * 4, 7, 9]
    tiles, levels = np.random.default_rng(0).integers(0, 256, (1, 3, 16, 16), np.uint8), noise(3, 256)
    prompt = Prompt(token_ids, (MediaItem("image", "picture", 1, 5, IMAGE_ID, 4),))
    tensors = {"picture": {"tiles": tiles, "levels": levels}}
    got = answer(gpu_engine(folder), prompt, tensors, max_tokens=1, prompt_logprobs=5)
    expected = reference_logprobs(folder, [*token_ids, 3], pixel_values=torch.from_numpy(leveled(tiles, levels)[None]))
    assert errors(got, token_ids, expected).max() < EXACT


def test_deterministic_bits_are_the_same_alone_and_eager_as_batched_in_graphs_or_offloaded(folder_of, monkeypatch):
    folder, settings = folder_of("qwen3_moe"), {"dtype": NARROW, "quantization": "int8", "deterministic": True}
    request = make_request(PROMPT[:3], max_tokens=2, temperature=1)
    (alone,) = run(gpu_engine(folder, enforce_eager=True, **settings), request)
    assert run(gpu_engine(folder, **settings), make_request(PROMPT[5:], "other", max_tokens=2), request)[1] == alone
    monkeypatch.setattr(backend, "choose_offloaded", lambda weights, *_: {w for w in weights if not w.is_table})
    assert run(gpu_engine(folder, **settings), request) == [alone]


def test_an_adapter_changes_only_the_requests_that_name_it(folder_of, tmp_path):
    peft = pytest.importorskip("peft")
    folder, config = folder_of("qwen2"), peft.LoraConfig(r=3, target_modules=["v_proj", "gate_proj"])
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), config)
    seed_weights(torch.nn.ParameterList(p for p in tuned.parameters() if p.requires_grad))
    tuned.save_pretrained(tmp_path)
    engine = gpu_engine(folder, lora=tmp_path, enforce_eager=True)
    prompt, plain = PROMPT[:2], make_request(PROMPT[:2], max_tokens=1)
    adapted = Request("adapted", plain.prompt, plain.sampling, (AdapterUse(engine.info.adapters[0].digest, 1.0),))
    got_plain, got_adapted = run(engine, plain, adapted)
    expected = tuned(input_ids=torch.tensor([[*prompt, 3]])).logits[0].log_softmax(-1).detach().numpy()
    assert errors(got_adapted, prompt, expected).max() < EXACT
    assert errors(got_plain, prompt, reference_logprobs(folder, [*prompt, 3])).max() < EXACT
    assert errors(got_plain, prompt, expected).max() > 10 * EXACT


def test_a_draft_models_guesses_are_checked_on_the_gpu(folder_of, monkeypatch):
    for method in ("may_guess", "is_worth_a_row", "is_worth_a_pass"):  # whatever the clock says
        monkeypatch.setattr(Pacer, method, lambda *_: True)
    folder = folder_of("qwen2")
    settings = EngineSettings(device="cuda", dtype="float32", max_num_batched_tokens=4, max_model_len=32)
    engine = Engine(with_draft(opened(str(folder)), str(folder)), settings)
    got = answer(engine, PROMPT[:3], max_tokens=4)
    assert got.token_ids == answer(make_engine(folder, device="reference"), PROMPT[:3], max_tokens=4).token_ids
    assert engine.load().num_model_accepted_tokens == 2
