from array import array
from collections import Counter
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from tests.driving import answer, drain, make_engine, make_request, run
from tests.engine.toy import Toy
from whimbrel.core.errors import RequestError
from whimbrel.core.request import MediaItem, Prompt
from whimbrel.engine.sampling.penalties import Tally
from whimbrel.engine.speculation.lookup import Drafter

PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def engine(tiny_checkpoint):
    return make_engine(tiny_checkpoint("qwen2"), max_model_len=64)


def test_eos_and_stop_ids_end_an_answer_unless_ignored_or_too_early(engine):
    eager_to_stop = dict(logit_bias={2: 100}, max_tokens=5)
    stopped = answer(engine, PROMPT, ignore_eos=False, **eager_to_stop)
    assert (stopped.token_ids, stopped.finish_reason) == ([2], "stop")
    assert answer(engine, PROMPT, **eager_to_stop).token_ids == [2] * 5
    assert answer(engine, PROMPT, ignore_eos=False, min_tokens=3, **eager_to_stop).token_ids.index(2) == 3
    free = answer(engine, PROMPT).token_ids
    assert answer(engine, PROMPT, stop_token_ids=[free[2]]).token_ids == free[:3]


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 0.7}, {"repetition_penalty": 1.5}])
def test_penalties_follow_their_formulas_and_leave_logprobs_alone(engine, penalty):
    favoured = [5, 6, 100, 200]
    got = answer(engine, PROMPT, logit_bias=dict.fromkeys(favoured, 30), max_tokens=12, **penalty)
    logits = []
    sample = engine.runner.ops.sample
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            engine.runner.ops, "sample", lambda x, *rest: logits.append(x.array[0].copy()) or sample(x, *rest)
        )
        for count in range(12):
            answer(engine, PROMPT + got.token_ids[:count], max_tokens=1)
    for count, (token_id, entry, row) in enumerate(zip(got.token_ids, got.logprobs, logits, strict=True)):
        assert entry.logprob == pytest.approx(row[token_id] - np.log(np.exp(row).sum()), abs=1e-4)
        said, factor = np.bincount(got.token_ids[:count], minlength=len(row)), penalty.get("repetition_penalty", 1)
        seen = list({*PROMPT, *got.token_ids[:count]})
        row[seen] = np.where(row[seen] > 0, row[seen] / factor, row[seen] * factor)
        row = row - penalty.get("frequency_penalty", 0) * said - penalty.get("presence_penalty", 0) * (said > 0)
        assert token_id == favoured[row[favoured].argmax()]


def test_a_tally_counts_guesses_without_keeping_them():
    rng, tally, history = Random(0), Tally(3), array("i", [7, 7, 7])
    for _ in range(50):
        guesses = rng.choices(range(30), k=rng.randrange(4))
        ids, counts = tally.count(history, guesses)
        assert sorted(zip(ids, counts, strict=True)) == sorted(Counter([*history[3:], *guesses]).items())
        history.extend(rng.choices(range(30), k=rng.randrange(3)))


def test_seeds_differ(engine):
    assert len({tuple(answer(engine, PROMPT, temperature=1, seed=seed).token_ids) for seed in (-2, 0, 1, 2**63)}) == 4


def test_output_ends_with_the_context_and_a_prompt_that_fills_it_is_refused(engine):
    last = answer(engine, range(63))
    assert (len(last.token_ids), last.finish_reason) == (1, "length")
    for length in (64, 65):
        with pytest.raises(RequestError, match=f"{length} tokens.* 64 tokens"):
            engine.add(make_request(range(length)))


def test_an_answer_from_a_roomier_worker_is_refused_if_it_cannot_go_on(engine):
    with pytest.raises(RequestError, match="only 64 tokens"):
        engine.add(replace(make_request(PROMPT, max_tokens=200), output_token_ids=(9,) * 60))
    assert not engine.has_work


def test_a_request_larger_than_the_pool_is_refused_and_the_rest_finish(tiny_checkpoint):
    small = make_engine(tiny_checkpoint("qwen2"), kv_cache_memory=4 * 32 * 512)
    with pytest.raises(RequestError, match=r"150 tokens.* holds 128"):
        small.add(make_request(range(150)))
    answers = run(
        small, make_request(range(80), "a"), make_request(range(1, 81), "b"), make_request([1], "c", max_tokens=None)
    )
    assert [len(each.token_ids) for each in answers] == [8, 8, 127]


@pytest.mark.parametrize("num_steps", [0, 1, 5], ids=["queued", "in prefill", "in decode"])
def test_an_abort_frees_the_blocks_at_once(tiny_checkpoint, num_steps):
    engine = make_engine(tiny_checkpoint("qwen2"), max_num_batched_tokens=16)
    engine.add(make_request(range(40), max_tokens=100))
    for _ in range(num_steps):
        engine.step()
    assert (engine.load().kv_cache_usage > 0) == (num_steps > 0)
    engine.abort("r")
    assert not engine.has_work and engine.load().kv_cache_usage == 0 and engine.step() == []


def picture(digest, lead=(1,), tiles=1):
    item = MediaItem("image", digest, len(lead), len(lead) + 64 * tiles, 49190, 64 * tiles)
    pixels = np.random.default_rng(len(digest)).integers(0, 256, (tiles, 3, 512, 512), np.uint8)
    tensors = {"tiles": pixels, "levels": np.tile(np.arange(256, dtype=np.float32) / 128 - 1, (3, 1))}
    return Prompt([*lead, *[49190] * item.num_rows, 9], (item,)), {digest: tensors}


def test_streams_go_on_while_a_tower_works_and_an_image_is_encoded_once(tiny_checkpoint):
    engine = make_engine(tiny_checkpoint("idefics3"), max_num_batched_tokens=40, speculation="off")
    prompt, tensors = picture("a", tiles=3)
    engine.add(make_request(prompt, "image"))
    engine.add(make_request(PROMPT, "text", max_tokens=5))
    engine.step()
    assert engine.take_wanted_media() == ["a"]
    engine.supply_media("a", tensors["a"])
    assert [[new.request_id for new in engine.step()] for _ in range(4)] == [["text"]] * 4
    chunked = drain(engine)["image"]
    assert chunked == answer(make_engine(tiny_checkpoint("idefics3")), prompt, tensors)
    assert answer(engine, picture("a", lead=(3, 4), tiles=3)[0], tensors=None).finish_reason == "length"


def test_an_image_that_breaks_the_tower_fails_only_its_own_request(tiny_checkpoint):
    engine = make_engine(tiny_checkpoint("idefics3"))
    (bad, _), (good, tensors) = picture("bad"), picture("good")
    engine.add(make_request(bad, "bad"))
    engine.add(make_request(good, "good"))
    assert list(drain(engine, tensors | {"bad": picture("bad", tiles=2)[1]["bad"]})) == ["good"]
    [(request_id, cause)] = engine.take_failures()
    assert request_id == "bad" and "128 rows for 64" in cause


def test_guesses_grow_while_they_hit_and_rest_while_they_miss():
    drafter, history = Drafter(), array("i", [*range(100, 140), *range(100, 115)])
    assert drafter.propose(history, 99) == [115, 116, 117]
    drafter.learn(3, 3)
    assert drafter.propose(history, 99) == [*range(115, 121)]
    num_tries = 0
    for _ in range(160):
        if draft := drafter.propose(array("i", [1, 2, 3, 1, 2]), 99):
            drafter.learn(len(draft), 0)
            num_tries += 1
    assert num_tries < 15


@pytest.mark.parametrize(("num_requests", "guesses"), [(2, True), (8, False)])
def test_a_busy_batch_gets_no_guesses(num_requests, guesses):
    toy = Toy(speculative_rows=8)
    for number in range(num_requests):
        toy.add(str(number), [0, 1, 2, number], max_tokens=60)
    toy.finish()
    assert ("accepted_draft_tokens" in toy.scheduler.totals) == guesses
