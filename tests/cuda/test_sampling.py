"""Sampling and logprobs against the reference."""

import numpy as np
import pytest

from tests.cuda.devices import HAS_GPU, ints, make_ops, noise
from whimbrel.ops.cuda.kernels import sampling
from whimbrel.ops.interface import LOGPROB_FLOOR, SamplingRow
from whimbrel.ops.reference import ReferenceOps

SIZE = 75
LOGITS = np.concatenate([2 * noise(1, SIZE), noise(1, SIZE).round()])  # the second row is full of ties
GREEDY = SamplingRow(0, 0, 1, 0, 0.5)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sampling, "_TILE", 64)
    monkeypatch.setattr(sampling, "_RUN", 8)


def sampled(ops, logits, rows, draws):
    return ops.sample(ops.upload(logits), rows, draws)


def assert_same_tokens(logits, rows, draws):
    assert sampled(make_ops(), logits, rows, draws) == sampled(ReferenceOps(), logits, rows, draws)


@pytest.mark.parametrize(
    "settings",
    [(0, 0, 1, 0), (1e-40, 0, 1, 0), (0.8, 0, 1, 0.1), (1, 1, 1, 0), (3, 9, 1, 0), (2, 0, 0.6, 0), (1, 0, 0, 0),
     (2, 12, 0.9, 0.05), (1, SIZE + 5, 1, 0)],
)  # fmt: skip
def test_a_draw_picks_the_references_token(settings):
    # A draw near 1 picks the last token that is kept, so it shows exactly where the cut was made.
    assert_same_tokens(LOGITS, [0, 1, 1], [SamplingRow(*settings, uniform) for uniform in (0.43, 0.37, 0.9999)])


def test_a_vocabulary_of_several_real_tiles(monkeypatch):
    monkeypatch.undo()
    logits = 2 * noise(1, 151936 if HAS_GPU else sampling._TILE + 9)
    logits[0, -1] = logits.max()
    assert_same_tokens(logits, [0, 0], [SamplingRow(0.9, 20, 1, 0, 0.99), GREEDY])


def test_queued_tokens_of_every_kind_of_draw_keep_their_order_and_can_be_read_by_ops():
    biased = dict(bias_ids=np.array([7], np.int32), biases=np.array([50], np.float32))
    filtered = SamplingRow(1, 3, 1, 0, 0.9)
    draws = [filtered, GREEDY._replace(**biased), SamplingRow(1, 0, 1, 0, 0.1), filtered._replace(**biased), GREEDY]
    ops, rows = make_ops(), [0, 1, 1, 0, 0]
    queued, expected = ops.queue_sample(ops.upload(LOGITS), rows, draws), sampled(ReferenceOps(), LOGITS, rows, draws)
    assert ops.download(ops.take_rows(queued.ids, ops.upload(ints([4, 0])))).tolist() == [expected[4:], expected[:1]]
    assert queued.wait() == expected
    assert sampled(ops, LOGITS, [], []) == []


def test_penalties_biases_and_masks_reach_their_own_row_only():
    best = LOGITS[0].argsort()[::-1].astype(np.int32)
    allowed = np.zeros(96, bool)
    allowed[[31, 74]] = True
    draws = [
        GREEDY._replace(repetition_penalty=9.0, repeated_ids=best[:2]),
        GREEDY,
        GREEDY._replace(bias_ids=best[[0, 9, 9]], biases=np.array([-np.inf, 1.5, 1.5], np.float32)),
        GREEDY._replace(mask=np.packbits(allowed, bitorder="little").view(np.int32)),
        GREEDY._replace(mask=np.zeros(3, np.int32)),
    ]
    assert_same_tokens(LOGITS, [0] * len(draws), draws)
    assert len(set(sampled(ReferenceOps(), LOGITS, [0] * len(draws), draws))) == len(draws)


def test_a_row_without_a_finite_choice_gives_minus_one():
    logits = noise(3, SIZE)
    logits[0, 70], logits[1, 3], logits[2] = np.nan, np.inf, -np.inf
    assert sampled(make_ops(), logits, [0, 1, 2], [SamplingRow(1, 0, 1, 0, 0.5)] * 3) == [-1, -1, -1]


def test_the_extreme_draws_stay_among_the_finite_logits():
    logits = np.full((1, SIZE), -np.inf, np.float32)
    logits[0, [5, 66]] = 1
    assert sampled(make_ops(), logits, [0, 0], [SamplingRow(1, 0, 1, 0, u) for u in (0, 1 - 2**-53)]) == [5, 66]


def test_logprobs_are_finite_and_ties_go_by_id():
    logits = LOGITS.copy()
    logits[0, 4] = -np.inf
    got, expected = (ops.score(ops.upload(logits), [1, 0], [7, 4], 6) for ops in (make_ops(), ReferenceOps()))
    np.testing.assert_allclose(got.chosen, expected.chosen, atol=1e-5)
    np.testing.assert_allclose(got.top, expected.top, atol=1e-5)
    assert got.chosen[1] == LOGPROB_FLOOR
    assert np.array_equal(got.top_ids, np.argsort(-logits[[1, 0]], kind="stable")[:, :6])
