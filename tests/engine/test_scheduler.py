from unittest import mock

import pytest

from tests.engine.toy import BLOCK, FULL, MEDIA, WINDOW, AsynchronousToyOps, Toy, ToyOps, with_images
from whimbrel.core.errors import StartupError
from whimbrel.engine.cache import scores
from whimbrel.engine.cache.sizing import longest_sequence, size_pools


def run(toy, **prompts):
    for request_id, prompt in prompts.items():
        toy.add(request_id, prompt)
    return toy.finish()


def test_decodes_come_first_and_prefill_takes_the_rest_of_the_budget():
    toy = Toy(num_tokens=8)
    run(toy, short=[1, 2], long=range(100, 120))
    assert toy.plans[:3] == [
        [("short", 0, 2), ("long", 0, 6)],
        [("short", 2, 3), ("long", 6, 13)],
        [("short", 3, 4), ("long", 13, 20)],
    ]


def test_a_short_prompt_passes_long_ones_which_keep_half_of_each_step_and_their_order():
    toy = Toy(num_tokens=8)
    toy.add("long", range(100, 200))
    toy.add("long too", range(200, 300))
    toy.step()
    run(toy, short=range(6))
    assert toy.plans[1:4] == [
        [("long", 8, 12), ("short", 0, 4)],
        [("long", 12, 18), ("short", 4, 6)],
        [("long", 18, 25), ("short", 6, 7)],
    ]
    assert list(toy.cached) == ["short", "long", "long too"]


def test_a_prompt_that_is_mostly_cached_is_short():
    toy = Toy(num_tokens=8)
    run(toy, chat=range(300, 400))
    toy.add("long", range(100, 200))
    toy.step()
    toy.add("next turn", range(300, 403))
    toy.step()
    assert toy.plans[-1] == [("long", 8, 13), ("next turn", 100, 103)]


def test_a_short_prompt_passes_a_clip_whose_every_span_overdraws_the_budget():
    toy = Toy(num_tokens=2)
    toy.add("clip", with_images(range(100), *((5 * n, "1") for n in range(20)), spans=True))
    run(toy, short=[1, 2])
    assert any([request_id for request_id, *_ in plan] == ["clip", "short"] for plan in toy.plans)
    assert list(toy.cached) == ["short", "clip"]


@pytest.mark.parametrize(("company", "lengths"), [({}, [16, 16, 16, 16]), ({"stream": [1]}, [15, 15, 8, 8, 5])])
def test_chunks_shrink_deep_in_a_prompt_while_someone_waits_for_each_step(company, lengths):
    toy = Toy(num_tokens=16, doubling_position=20)
    run(toy, **company, long=range(100, 164))
    chunks = [end - start for plan in toy.plans for request_id, start, end in plan if request_id == "long"]
    assert chunks[: len(lengths)] == lengths


def test_an_answer_from_a_lost_worker_does_not_queue_again():
    toy = Toy(max_num_seqs=1)
    toy.add("new", [1, 2])
    toy.add("begun", [3, 4], output_token_ids=(0, 1))
    toy.finish()
    assert list(toy.cached) == ["begun", "new"]


def test_a_request_that_does_not_fit_is_not_looked_up_again_until_a_block_comes_free():
    toy = Toy((FULL,), num_blocks=30)
    toy.add("stream", range(100, 160), max_tokens=20)
    toy.add("blocked", range(200, 300))
    with mock.patch.object(toy.kv_cache, "can_hold", wraps=toy.kv_cache.can_hold) as asked:
        assert [len(tokens) for tokens in toy.finish().values()] == [20, 6]
    assert asked.call_count == 4


def test_an_abort_makes_the_towers_ask_again_for_its_own_media_alone():
    toy = Toy()
    for request_id, digest in [("gone", "1"), ("same image", "1"), ("other image", "2")]:
        toy.add(request_id, with_images(range(9), (0, digest)))
    toy.engine.step()
    assert toy.engine.take_wanted_media() == ["1", "2"]
    toy.engine.abort("gone")
    toy.engine.step()
    assert toy.engine.take_wanted_media() == ["1"]


@pytest.mark.parametrize("budget", [7, 1000])
def test_requests_that_arrive_together_compute_their_common_prefix_once(budget):
    toy = Toy(num_tokens=budget)
    run(toy, **{name: [*range(100, 140), ord(name)] for name in "abc"})
    assert toy.cached == {"a": 0, "b": 40, "c": 40}


def test_a_window_holds_only_its_window_and_a_hit_needs_no_more():
    toy = Toy(num_tokens=4)
    toy.add("first", range(100, 200))
    while toy.scheduler.sequences:
        toy.step()
        assert len(toy.kv_cache.groups[1].pool.ref_counts) <= 3
    window = toy.kv_cache.groups[1].pool
    window.num_blocks = window.num_touched
    for block in [window.allocate() for _ in range(20)]:  # evicts its oldest blocks
        window.release(block)
    run(toy, again=range(100, 200), shorter=range(100, 150))
    assert toy.cached == {"first": 0, "again": 96, "shorter": 0}


def test_the_least_recently_used_prefix_goes_first_and_its_tail_before_its_head():
    toy = Toy((FULL,), num_blocks=9)
    for request_id, first in [
        ("a", 100),
        ("b", 200),
        ("a again", 100),
        ("c", 300),
        ("a once more", 100),
        ("b again", 200),
    ]:
        toy.add(request_id, range(first, first + 13), max_tokens=1)
        toy.finish()
    assert (toy.cached["a once more"], toy.cached["b again"]) == (12, 8)


def test_two_requests_that_each_hold_part_of_the_pool_both_finish():
    toy = Toy((FULL,), num_blocks=4)
    assert [len(tokens) for tokens in run(toy, a=range(100, 107), b=range(200, 207)).values()] == [6, 6]
    assert toy.scheduler.totals["preemptions"] > 0 and toy.cached == {"a": 0, "b": 0}


def test_a_span_runs_whole_even_past_the_budget():
    toy = Toy(num_tokens=3)
    run(toy, a=with_images(range(9), (1, "1"), spans=True))
    assert ("a", 1, 6) in [chunk for plan in toy.plans for chunk in plan]


def test_an_image_is_encoded_once_and_no_other_image_hits_past_it():
    toy = Toy(num_blocks=10**4, encoder_bytes=10**6)
    # They differ only at their start, in their middle or at their end, so that no part of a digest would do.
    digests = [str(n + 1).zfill([4, 32, 64][n % 3]).ljust(64, "0") for n in range(1000)]
    run(toy, **{digest: with_images(range(20), (5, digest)) for digest in digests})
    assert max(toy.cached.values()) == BLOCK
    run(toy, same=with_images(range(20), (5, digests[7])), moved=with_images(range(30, 50), (9, digests[8])))
    assert toy.cached["same"] == 16 and len(toy.encoded) == 1000


def test_requests_wait_for_blocks_for_their_images_and_none_is_encoded_twice():
    toy = Toy((MEDIA, FULL), encoder_bytes=0)
    toy.kv_cache.groups[0].pool.num_blocks = 8
    run(toy, **{str(n): with_images(range(9), (1, str(n))) for n in range(5)})
    assert sorted(toy.encoded) == list("01234") and toy.scheduler.totals["preemptions"] == 0


def test_a_request_with_many_images_leaves_the_towers_to_others_too():
    toy = Toy()
    toy.add("album", with_images(range(160), *((5 * n, str(n)) for n in range(32))))
    toy.add("photo", with_images(range(9), (1, "99")))
    assert list(toy.scheduler.plan().to_encode) == ["0", "1", "99"]


@pytest.mark.parametrize("kinds", [(FULL,), (MEDIA, FULL)])
def test_an_encoding_that_has_been_read_is_not_held_past_the_caches_size(kinds):
    toy = Toy(kinds, encoder_bytes=0)
    toy.add("a", with_images(range(12), (1, "1"), (6, "2")), max_tokens=20)
    while len(toy.outputs["a"]) < 2:
        toy.step()
    assert toy.encoder_cache.num_bytes == 0 and toy.encoded == ["1", "2"]


def test_windows_give_way_to_a_long_context_and_pools_stop_at_what_can_be_used():
    def sizes(memory_bytes):
        return size_pools(
            {FULL: 10, WINDOW: 50}, memory_bytes, block_size=4, max_model_len=4000, max_num_seqs=100, max_step_tokens=10
        )

    assert longest_sequence(sizes(15000), 4) == 4000
    assert [size.num_blocks for size in sizes(10**9)] == [100 * 1000, 100 * 5]
    with pytest.raises(StartupError, match="--kv-cache-memory"):
        sizes(59)


def steps_until_done(toy, request_id):
    for count in range(1, 1000):
        toy.step()
        if request_id not in toy.scheduler.sequences:
            return count
    raise AssertionError(f"{request_id} never ends")


@pytest.mark.parametrize("limit", [{"max_num_seqs": 8}, {"num_blocks": 24}], ids=["slots", "blocks"])
def test_a_call_with_many_answers_makes_way_for_a_small_request_and_loses_nothing(limit):
    toy, alone = Toy((FULL,), **limit), Toy((FULL,))
    for each in (toy, alone):
        for number in range(40):
            each.add(str(number), [number] * 7, max_tokens=20, parent_id="many")
        each.step()
    toy.add("small", range(100, 110), max_tokens=2)
    assert steps_until_done(toy, "small") <= 3
    assert toy.finish().items() > alone.finish().items()


def test_two_calls_end_up_with_equal_shares_of_the_slots():
    toy = Toy(max_num_seqs=8)
    for parent_id in "ab":
        for number in range(20):
            toy.add(f"{parent_id}{number}", [number], max_tokens=30, parent_id=parent_id)
        for _ in range(5):
            toy.step()
    assert sorted(each.parent_id for each in toy.scheduler.running) == [*"aaaabbbb"]
    toy.finish()
    assert toy.scheduler.totals["preemptions"] == 4


def test_separate_requests_never_displace_each_other():
    toy = Toy(max_num_seqs=2)
    run(toy, **{name: [ord(name)] for name in "abcde"})
    assert list(toy.cached) == [*"abcde"] and toy.scheduler.totals["preemptions"] == 0


@pytest.mark.parametrize("parent_id", ["one call", None])
@pytest.mark.parametrize("length", [30, 32, 8])
def test_a_small_request_passes_a_backlog_of_prompts_that_are_not_long_themselves(parent_id, length):
    toy = Toy(num_tokens=8)
    for number in range(40):
        toy.add(str(number), [number + 10] * length, max_tokens=1, parent_id=parent_id)
    toy.step()
    toy.add("small", [1, 2, 3], max_tokens=1)
    assert steps_until_done(toy, "small") == 1
    toy.finish()
    assert [name for name in toy.cached if name != "small"] == [*map(str, range(40))]
    assert all(sum(end - start for _, start, end in plan) == 8 for plan in toy.plans[:-1])


def test_a_call_with_many_prompts_leaves_the_towers_to_others_too():
    toy = Toy()
    for number in range(9):
        toy.add(str(number), with_images(range(9), (1, str(number))), parent_id="album")
    toy.add("photo", with_images(range(9), (1, "99")))
    assert sorted(toy.scheduler.plan().to_encode) == ["0", "1", "99"]


@pytest.mark.parametrize("budget", [7, 1000])
def test_prompts_that_are_scored_together_compute_their_common_prefix_once(budget):
    toy, uncached = Toy(num_tokens=budget), Toy(caching=False)
    for each in (toy, uncached):
        for name in "abcd":
            each.add(name, [*range(100, 140), ord(name), 1], max_tokens=0, prompt_logprobs=0)
        each.finish()
    assert toy.scores == uncached.scores
    assert toy.cached == {"a": 0, "b": 36, "c": 36, "d": 36}  # the logits of token 39 are needed again


def test_the_scores_that_are_kept_are_bounded_and_a_tail_goes_before_its_head(monkeypatch):
    monkeypatch.setattr(scores, "_CAPACITY", 5 * BLOCK * 4)
    toy = Toy()
    for name in ("first", "again"):
        toy.add(name, range(100, 141), max_tokens=0, prompt_logprobs=0)
        toy.finish()
    assert len(toy.kv_cache.scores.entries) == 5 and toy.cached["again"] == 16
    assert toy.scores["again"] == toy.scores["first"]


def test_the_next_step_is_queued_before_the_host_waits_for_this_one():
    toy, plain = Toy(ops=AsynchronousToyOps), Toy()
    prompts = {name: [ord(name)] * 5 for name in "abc"}
    assert run(toy, **prompts) == run(plain, **prompts)
    assert toy.ops.log == ["feed", "wait"] * 5 + ["wait"]
    assert toy.plans[:-1] == plain.plans  # an answer that ends by its length costs no row


@pytest.mark.parametrize("ops", [ToyOps, AsynchronousToyOps])
@pytest.mark.parametrize("num_good_steps", [0, 2])
def test_a_request_without_a_token_to_choose_fails_alone(ops, num_good_steps):
    toy, plain = Toy(ops=ops), Toy()
    good = toy.ops.sample

    def sample(logits, rows, draws):
        is_late = len(toy.plans) > num_good_steps
        pairs = zip(good(logits, rows, draws), draws, strict=True)
        return [-1 if is_late and draw.temperature else token_id for token_id, draw in pairs]

    toy.ops.sample = sample
    toy.add("bad", [1, 2, 3], temperature=1)
    assert run(toy, good=[4, 5, 6])["good"] == run(plain, good=[4, 5, 6])["good"]
    assert [request_id for request_id, _ in toy.engine.take_failures()] == ["bad"]
    assert len(toy.outputs["bad"]) == num_good_steps
