from random import Random

import pytest

from tests.driving import answer, make_engine
from tests.models.oracle import EXACT, errors, reference_logprobs

FAMILIES = ["llama", "qwen2", "qwen2_sliding", "qwen3", "qwen3_yarn", "qwen3_moe"]
PROMPT = Random(0).choices(range(100, 49000), k=150)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", FAMILIES)
def test_float32_logprobs_match_transformers(tiny_checkpoint, name, device):
    folder = tiny_checkpoint(name)
    engine = make_engine(folder, device=device, dtype="float32", max_num_batched_tokens=48, threads=1)
    got = answer(engine, PROMPT, prompt_logprobs=5)
    assert errors(got, PROMPT, reference_logprobs(folder, PROMPT + got.token_ids)).max() < EXACT
