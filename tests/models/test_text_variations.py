"""The text families of text_families.py, against transformers and PEFT."""

from random import Random

import pytest

from tests.driving import answer, make_engine
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.text_families import FAMILIES, text_checkpoint

PROMPT = Random(0).choices(range(10, 1000), k=150)


@pytest.fixture(params=FAMILIES)
def folder(request, tmp_path_factory):
    return text_checkpoint(tmp_path_factory, request.param)


def test_float32_logprobs_match_transformers(folder):
    engine = make_engine(folder, dtype="float32", max_num_batched_tokens=48, threads=1)
    got = answer(engine, PROMPT, prompt_logprobs=5)
    assert errors(got, PROMPT, reference_logprobs(folder, PROMPT + got.token_ids)).max() < EXACT
