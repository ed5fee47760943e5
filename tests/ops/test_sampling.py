import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.ops.factories import every_instruction_set
from whimbrel.ops.cpu.backend import CpuOps
from whimbrel.ops.interface import LOGPROB_FLOOR, SamplingRow
from whimbrel.ops.reference import ReferenceOps

pytestmark = every_instruction_set
LOGITS = 3 * np.random.default_rng(0).standard_normal((1, 1003), np.float32)
BEST = int(LOGITS.argmax())


def draw_all(ops, logits, draws):
    return ops.sample(ops.upload(logits), [0] * len(draws), draws)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.6, 20, 0.95, 0), (2, 0, 0.7, 0), (1.5, 0, 1, 0.1), (3, 500, 0.5, 0.05), (1, 5000, 1, 0)],
)
def test_tokens_come_as_often_as_transformers_says(isa, temperature, top_k, top_p, min_p):
    scores = torch.from_numpy(LOGITS)
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 9999),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected, count = scores.softmax(-1)[0].numpy(), 4000
    draws = [SamplingRow(temperature, top_k, top_p, min_p, (i + 0.5) / count) for i in range(count)]
    shares = np.bincount(draw_all(CpuOps(2, instruction_set=isa), LOGITS, draws), minlength=len(expected)) / count
    assert np.abs(shares - expected).max() < 1.1 / count  # evenly spaced draws miss a share by one at most
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "settings",
    [(0, 0, 1, 0), (1e-4, 0, 1, 0), (1e-40, 0, 1, 0), (1e-320, 7, 0.5, 0), (1, 0, 0, 0), (1, 1, 1, 0), (1, 0, 1, 1)],
)
def test_extreme_settings_keep_the_best_token(isa, settings):
    draws = [SamplingRow(*settings, uniform) for uniform in (0.0, 0.5, 1 - 2**-53)]
    assert draw_all(CpuOps(1, instruction_set=isa), LOGITS, draws) == [BEST] * 3


def test_penalties_biases_and_masks_match_the_reference(isa):
    rng = np.random.default_rng(1)
    draws = [
        SamplingRow(0.8, 10 * (i % 2), 0.9, 0, rng.random(), 1.7, rng.permutation(1003)[:400].astype(np.int32),
             rng.integers(0, 1003, 900, np.int32), rng.standard_normal(900, np.float32),
             rng.integers(-(2**31), 2**31, 32, np.int32) * rng.integers(0, 2, 32, np.int32))
        for i in range(60)
    ]  # fmt: skip
    assert draw_all(CpuOps(2, instruction_set=isa), LOGITS, draws) == draw_all(ReferenceOps(), LOGITS, draws)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_with_no_finite_logit_gives_no_token_and_finite_logprobs(isa, value):
    ops, logits = CpuOps(1, instruction_set=isa), np.full((1, 50), value, np.float32)
    assert (
        draw_all(
            ops, logits, [SamplingRow(0, 0, 1, 0, 0.5), SamplingRow(1, 0, 0.9, 0, 0.5), SamplingRow(1, 5, 1, 0, 0.5)]
        )
        == [-1] * 3
    )
    scores = ops.score(ops.upload(logits), [0], [3], 2)
    assert {*scores.chosen, *scores.top[0]} == {LOGPROB_FLOOR}


def test_logprobs_match_the_reference(isa):
    got, wanted = (
        ops.score(ops.upload(LOGITS), [0, 0], [5, BEST], 20) for ops in (CpuOps(2, instruction_set=isa), ReferenceOps())
    )
    assert np.array_equal(got.top_ids, wanted.top_ids)
    assert np.allclose(got.top, wanted.top, atol=1e-5) and np.allclose(got.chosen, wanted.chosen, atol=1e-5)
