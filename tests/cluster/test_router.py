import random
from collections import Counter

import pytest

from tests.cluster.factories import make_image, make_request, scripted_cluster, tokens_of
from whimbrel.cluster.index import BlockIndex
from whimbrel.cluster.router import Demand, Router, WorkModel
from whimbrel.core.events import BlockRemoved, BlockStored, EncodingRemoved, EncodingStored
from whimbrel.core.hashing import block_hashes
from whimbrel.core.request import AdapterUse

PREFIX = list(range(1024))


def make_router(num_workers=4, policy="kv", num_slots=256):
    router = Router(num_workers, 32, policy, WorkModel(tokens_per_row=10))
    for worker_id in range(num_workers):
        router.admit_worker(worker_id, num_slots)
    return router


def demand_of(token_ids, **fields):
    request = make_request(token_ids, **fields)
    return Demand(len(token_ids), block_hashes(request, token_ids, 32), request.prompt.media)


def stored(demand):
    return [BlockStored(name, None, 0, [], ()) for name in demand.block_hashes]


def test_the_index_agrees_with_plain_sets():
    rng, index, held = random.Random(0), BlockIndex(70), [set() for _ in range(70)]
    for _ in range(3000):
        worker_id, name, draw = rng.randrange(70), rng.randrange(6), rng.random()
        if draw < 0.8:
            index.add(worker_id, name)
            held[worker_id].add(name)
        elif draw < 0.97:
            index.remove(worker_id, name)
            held[worker_id].discard(name)
        else:
            index.clear(worker_id)
            held[worker_id].clear()
        assert index.prefix_lengths(range(6)).tolist() == [min(set(range(7)) - names) for names in held]
        assert len(index) == len(set().union(*held))


def test_a_request_goes_to_the_longest_cached_prefix_until_that_is_evicted():
    router, demand = make_router(), demand_of(PREFIX)
    router.note_events(1, stored(demand)[:8])
    router.note_events(2, stored(demand))
    assert router.route("a", demand) == 2
    router.finish("a")
    router.note_events(2, [BlockRemoved(demand.block_hashes[4])])
    assert router.route("b", demand) == 1


@pytest.mark.parametrize(
    "difference",
    [{"media": [make_image("b")]}, {"cache_salt": "other"}, {"adapters": (AdapterUse("digest", 1.0),)}],
    ids=["image", "salt", "adapter"],
)
def test_the_same_text_under_another_name_is_no_hit(difference):
    router, fields = make_router(), {"media": [make_image("a")]}
    router.note_events(3, stored(demand_of(PREFIX, **fields)))
    assert router.route("other", demand_of(PREFIX, **fields | difference)) == 0
    assert router.route("same", demand_of(PREFIX, **fields)) == 3


def test_an_encoded_image_draws_a_request_with_other_text():
    router, image = make_router(), make_image("a")
    router.note_events(2, [EncodingStored(image.digest)])
    assert router.route("a", demand_of(PREFIX, media=[image])) == 2
    router.finish("a")
    router.note_events(2, [EncodingRemoved(image.digest)])
    assert router.route("b", demand_of(PREFIX, media=[image])) == 0


def test_a_burst_with_one_prefix_neither_scatters_nor_piles_up():
    router = make_router()
    choices = [router.route(str(n), demand_of([*PREFIX, *[n] * 40])) for n in range(400)]
    assert set(choices[:16]) == {0}
    assert all(90 <= count <= 110 for count in Counter(choices).values())


def test_a_burst_of_unrelated_prompts_is_dealt_evenly():
    router = make_router()
    assert [router.route(str(n), demand_of([n] * 100)) for n in range(8)] == [0, 1, 2, 3] * 2


def test_a_long_queue_outweighs_a_hit_until_it_has_been_worked_off():
    router, demand, long = make_router(2), demand_of(PREFIX), demand_of([5] * 20000)
    router.note_events(0, stored(demand))
    assert router.route("long", long) == 0
    assert router.route("a", demand) == 1
    router.finish("a")
    router.note_events(0, stored(long)[:600])
    assert router.route("b", demand) == 0


def test_a_worker_without_a_seat_or_room_is_passed_over():
    router, demand = make_router(2, num_slots=1), demand_of(PREFIX[:128])
    router.note_events(0, stored(demand))
    assert [router.route(name, demand) for name in "ab"] == [0, 1]
    router = make_router(2)
    router.note_free_tokens(0, 100)
    assert router.route("a", demand_of(PREFIX)) == 1


def test_an_aborted_request_leaves_nothing_in_the_index():
    router = make_router()
    router.route("a", demand_of(PREFIX, media=[make_image("a")]))
    assert len(router.index) == 33
    router.finish("a")
    assert len(router.index) == 0


@pytest.mark.parametrize("policy", ["kv", "round-robin", "least-loaded"])
def test_a_lost_worker_is_never_chosen_and_comes_back_empty(policy):
    router, demand = make_router(2, policy), demand_of(PREFIX)
    router.note_events(0, stored(demand))
    router.drop_worker(0)
    assert {router.route(str(n), demand) for n in range(100)} == {1}
    router.admit_worker(0, 256)
    assert router.index.prefix_lengths(demand.block_hashes)[0] == 0
    assert router.route("back", demand) == 0


@pytest.mark.parametrize(("policy", "expected"), [("round-robin", [0, 1]), ("least-loaded", [1, 0])])
def test_the_plain_policies_ignore_the_caches(policy, expected):
    router, demand = make_router(2, policy), demand_of(PREFIX)
    router.note_events(1, stored(demand))
    assert [router.route(name, demand) for name in "ab"] == [0, 1]
    router.finish("b")
    assert [router.route(name, demand) for name in "cd"] == expected


def test_a_heavy_tower_makes_an_image_token_dear():
    tower = {"hidden_size": 768, "num_hidden_layers": 12}
    decoder = {"hidden_size": 576, "num_hidden_layers": 30}
    model = WorkModel.of({"vision_config": tower, "text_config": decoder, "scale_factor": 4})
    assert model.tokens_per_row == pytest.approx(11.4, abs=0.1)
    assert WorkModel.of({}) == WorkModel()


async def test_one_prompt_under_two_salts_in_a_row_is_routed_by_each_ones_own_blocks():
    async with scripted_cluster(num_workers=2) as cluster:
        homes = []
        for salt in "abbaab":
            await tokens_of(generation := cluster.submit(make_request([1] * 320, cache_salt=salt), {}))
            homes.append(generation.worker_id)
        assert homes == [0, 1, 1, 0, 0, 1]


async def test_interleaved_conversations_each_keep_to_their_worker():
    async with scripted_cluster(num_workers=3) as cluster:
        for turn in range(1, 4):
            order = random.Random(turn).sample(range(6), 6)
            generations = {n: cluster.submit(make_request([n] * 128 * turn), {}) for n in order}
            for generation in generations.values():
                assert (await anext(generation)).num_cached_tokens == 128 * (turn - 1)
                await tokens_of(generation)
            assert Counter(each.worker_id for each in generations.values()) == {0: 2, 1: 2, 2: 2}
