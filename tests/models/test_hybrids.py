"""The hybrid families against transformers and PEFT, and against themselves in other batches and on several ranks."""

from random import Random

import pytest

from tests.driving import answer, make_engine, make_request, run
from tests.models.adapters import small_checkpoint
from tests.models.oracle import EXACT, errors, reference_logprobs

PROMPT = Random(0).choices(range(20, 1000), k=150)
NAMES = ["qwen3_5"]


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_float32_logprobs_match_transformers(tmp_path_factory, name, device):
    folder = small_checkpoint(tmp_path_factory, name)
    engine = make_engine(folder, device=device, dtype="float32", max_num_batched_tokens=48, threads=1)
    got = answer(engine, PROMPT, prompt_logprobs=5)
    assert errors(got, PROMPT, reference_logprobs(folder, PROMPT + got.token_ids)).max() < EXACT


@pytest.mark.parametrize("name", NAMES)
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
