from random import Random

import pytest

from tests.engine.toy import BLOCK, CHUNK, FULL, MEDIA, WINDOW, Toy, with_images
from whimbrel.core.errors import StartupError
from whimbrel.core.events import BlockRemoved, BlockStored
from whimbrel.engine.pool_sizes import longest_sequence, size_pools


def run(toy, **prompts):
    for request_id, prompt in prompts.items():
        toy.add(request_id, prompt)
    return toy.finish()


@pytest.mark.parametrize(
    "kinds",
    [(FULL,), (FULL, WINDOW), (WINDOW,), (CHUNK, FULL), (MEDIA, FULL)],
    ids=lambda kinds: "+".join(k.keeps for k in kinds),
)
@pytest.mark.parametrize("seed", range(25))
def test_any_traffic_gives_each_request_its_solo_answer(kinds, seed):
    rng = Random(seed)
    toy = Toy(
        kinds,
        rng.choice([15, 25, 1000]),
        rng.choice([1, 3, 16, 64]),
        rng.random() < 0.8,
        rng.choice([0, 16]),
        rng.choice([0, 1000]),
    )
    stems, jobs, aborted = [rng.choices(range(3), k=30) for _ in range(2)], {}, set()
    for number in range(12):
        ids = rng.choice(stems)[: rng.randint(0, 30)] + rng.choices(range(3), k=rng.randint(1, 9))
        images = [(at, rng.choice("12")) for at in (2, 7, 19) if at + 5 <= len(ids) and rng.random() < 0.5]
        jobs[str(number)] = with_images(ids, *images, spans=WINDOW in kinds), rng.randint(1, 20)
        toy.add(str(number), *jobs[str(number)])
        for _ in range(rng.choice([0, 0, 1, 5])):
            toy.step()
        if rng.random() < 0.2:
            aborted.add(victim := rng.choice(list(jobs)))
            toy.scheduler.remove(victim)
    for request_id, got in toy.finish().items():
        solo = Toy(kinds, caching=False)
        solo.add("solo", *jobs[request_id])
        expected = solo.finish()["solo"]
        assert got == (expected[: len(got)] if request_id in aborted else expected)


def test_decodes_come_first_and_prefill_takes_the_rest_of_the_budget():
    toy = Toy(budget=8)
    run(toy, short=[1, 2], long=range(100, 120))
    assert toy.plans[:3] == [
        [("short", 0, 2), ("long", 0, 6)],
        [("short", 2, 3), ("long", 6, 13)],
        [("short", 3, 4), ("long", 13, 20)],
    ]


@pytest.mark.parametrize("budget", [7, 1000])
def test_requests_that_arrive_together_compute_their_common_prefix_once(budget):
    toy = Toy(budget=budget)
    run(toy, **{name: [*range(100, 140), ord(name)] for name in "abc"})
    assert toy.cached == {"a": 0, "b": 40, "c": 40}


def test_a_window_holds_only_its_window_and_a_hit_needs_no_more():
    toy = Toy(budget=4)
    toy.add("first", range(100, 200))
    while toy.scheduler.sequences:
        toy.step()
        assert len(toy.kv_cache.pools[1].holders) <= 3
    window = toy.kv_cache.pools[1]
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
    toy = Toy(budget=3)
    run(toy, a=with_images(range(9), (1, "1"), spans=True))
    assert ("a", 1, 6) in [chunk for plan in toy.plans for chunk in plan]


def test_an_image_is_encoded_once_and_no_other_image_hits_past_it():
    toy = Toy(num_blocks=10**4, encoder_bytes=10**6)
    run(toy, **{str(n): with_images(range(20), (5, str(n))) for n in range(1000)})
    assert max(toy.cached.values()) == BLOCK
    run(toy, same=with_images(range(20), (5, "7")), moved=with_images(range(30, 50), (9, "8")))
    assert toy.cached["same"] == 16 and len(toy.encoded) == 1000


def test_requests_wait_for_room_for_their_images_and_none_is_encoded_twice():
    toy = Toy((MEDIA, FULL), encoder_bytes=0)
    toy.kv_cache.pools[0].num_blocks = 8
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


def test_events_tell_what_can_be_hit():
    toy, known = Toy(num_blocks=8), set()
    run(toy, **{str(n): range(100 * n, 100 * n + 15) for n in range(5)})
    for event in toy.events:
        (known.add if isinstance(event, BlockStored) else known.remove)(event.name)
    assert known == set(toy.kv_cache.pools[0].block_of) and any(isinstance(event, BlockRemoved) for event in toy.events)


def test_windows_give_way_to_a_long_context_and_pools_stop_at_what_can_be_used():
    def sizes(memory_bytes):
        return size_pools(
            {FULL: 10, WINDOW: 50}, memory_bytes, block_size=4, max_model_len=4000, max_num_seqs=100, max_step_tokens=10
        )

    assert longest_sequence(sizes(15000), 4) == 4000
    assert [size.num_blocks for size in sizes(10**9)] == [100 * 1000, 100 * 5]
    with pytest.raises(StartupError, match="--kv-cache-memory"):
        sizes(59)
