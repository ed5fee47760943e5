"""Two layers of each benchmark shape in bfloat16, with seeded weights, through the engine and against transformers."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.cuda.devices import hide_first_token, needs_gpu
from tests.driving import make_engine, make_request, run
from tests.models.oracle import errors

pytestmark = needs_gpu

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
# The first step is too large for a graph, and the later ones are padded.
PROMPTS = [Random(length).choices(range(8000), k=length) for length in (700, 300, 65, 33, 1, *range(2, 20))]


def write_model(shape, folder):
    values = json.loads((SHAPES / shape / "config.json").read_text()) | {"num_hidden_layers": 2, "vocab_size": 8192}
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**values), dtype=torch.bfloat16)
        for weight in model.parameters():
            weight.normal_(*((0, 1.5 / weight.shape[-1] ** 0.5) if weight.ndim > 1 else (1, 0.2)))
    model.save_pretrained(folder)
    return folder


def gpu_engine(folder, **settings):
    return make_engine(folder, **{"device": "cuda", "max_num_batched_tokens": 1024, "max_model_len": 1024} | settings)


def assert_as_accurate_as_transformers(folder):
    """Both are held to transformers in float32, and we may be a quarter further from it than its own bfloat16 is."""
    requests = [make_request(prompt, str(index), prompt_logprobs=1) for index, prompt in enumerate(PROMPTS)]
    answers = run(gpu_engine(folder), *requests)
    model, ours, theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda(), [], []
    sequences = [torch.tensor([prompt + got.token_ids]).cuda() for prompt, got in zip(PROMPTS, answers, strict=True)]

    def logprobs(model):
        with torch.no_grad():
            return [model(ids).logits[0].float().log_softmax(-1).cpu().numpy() for ids in sequences]

    narrow, exact = logprobs(model), logprobs(model.float())
    for prompt, got, narrow_rows, exact_rows in zip(PROMPTS, answers, narrow, exact, strict=True):
        ours.append(errors(got, prompt, exact_rows))
        theirs.append(np.abs(narrow_rows - exact_rows).mean(axis=1))
    our_error, their_error = np.concatenate(ours).mean(), np.concatenate(theirs).mean()
    print(f"Mean logprob error: {our_error:.4f}; that of transformers in bfloat16: {their_error:.4f}")
    assert our_error < 1.25 * their_error, "further from float32 than rounding explains"
    assert max(each.mean() for each in ours) < 5 * their_error  # no request is wrong among many right ones


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "qwen3-30b-a3b"])
def test_bfloat16_is_as_accurate_as_in_transformers(shape, tmp_path):
    assert_as_accurate_as_transformers(write_model(shape, tmp_path))


def test_attention_that_misses_one_token_fails_that_check(tmp_path, monkeypatch):
    hide_first_token(monkeypatch)
    with pytest.raises(AssertionError, match="further from"):
        assert_as_accurate_as_transformers(write_model("qwen3-0.6b", tmp_path))


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "qwen3-30b-a3b"])
def test_deterministic_bits_are_the_same_alone_as_batched(shape, tmp_path):
    folder = write_model(shape, tmp_path)
    requests = [
        make_request(prompt, str(index), temperature=1, top_k=20 * (index % 2), logprobs=5 if index < 2 else None)
        for index, prompt in enumerate(PROMPTS)
    ]
    engine = gpu_engine(folder, deterministic=True, enforce_eager=True, max_num_batched_tokens=100)
    alone = [run(engine, request)[0] for request in requests[:6]]
    assert run(gpu_engine(folder, deterministic=True), *requests)[:6] == alone


def test_sampled_tokens_are_the_same_whether_or_not_the_host_waits_for_logprobs(tmp_path):
    engine = gpu_engine(write_model("qwen3-0.6b", tmp_path), deterministic=True, speculation="off")

    def token_ids(logprobs):
        sampling = dict(temperature=1, max_tokens=40, logprobs=logprobs)
        requests = [make_request(prompt, str(index), **sampling) for index, prompt in enumerate(PROMPTS)]
        return [got.token_ids for got in run(engine, *requests)]

    assert token_ids(None) == token_ids(1)
