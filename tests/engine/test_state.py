"""Recurrent state: what a request finds cached, and who gives way when slots are short."""

from random import Random

import pytest

from tests.driving import make_request
from tests.engine.toy import BLOCK, FULL, STATE, TURN_END, Toy, states_by_definition, token_after
from whimbrel.core.errors import StartupError
from whimbrel.engine.cache.sizing import PoolSize, longest_sequence, size_pools
from whimbrel.models.caches import StateSpec

with_and_without_attention = pytest.mark.parametrize("kinds", [(FULL, STATE), (STATE,)], ids=["hybrid", "recurrent"])


def text(seed, length):
    return Random(seed).choices(range(3, 90), k=length)


def message(seed, length):
    return [*text(seed, length - 1), TURN_END]


def toy_with(num_slots, kinds=(FULL, STATE), **options):
    sizes = [PoolSize(kind, num_slots, 1) if kind is STATE else PoolSize(kind, 5000, 250) for kind in kinds]
    return Toy(kinds, sizes=sizes, **options)


def ask(toy, *prompts, max_tokens=3, parent_id=None):
    """Send them together, check their answers, and give the cached tokens of each."""
    names = [str(len(toy.outputs) + place) for place in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        toy.add(name, prompt, max_tokens, parent_id=parent_id)
    outputs = toy.finish()
    for name, prompt in zip(names, prompts, strict=True):
        states = states_by_definition(toy.specs, make_request(prompt), prompt + outputs[name])
        assert outputs[name] == [token_after(state) for state in states[len(prompt) - 1 : -1]]
    return [toy.cached[name] for name in names]


def num_computed(toy):
    return sum(end - start for plan in toy.plans for _, start, end in plan)


@with_and_without_attention
@pytest.mark.parametrize("num_shared", [63, 64, 130, 255, 317, 399])
def test_the_first_prompt_to_part_anywhere_computes_under_64_shared_tokens_again(kinds, num_shared):
    toy, first = toy_with(100, kinds, num_tokens=90), text(0, 400)
    ask(toy, first)
    toy.plans.clear()
    [cached] = ask(toy, first[:num_shared] + text(1, 20), max_tokens=1)
    assert num_shared - 64 < cached <= num_shared
    assert num_computed(toy) == num_shared + 20 - cached


@with_and_without_attention
@pytest.mark.parametrize("speculative_rows", [0, 16])
def test_the_next_turn_goes_on_from_the_answer(kinds, speculative_rows):
    toy, first = toy_with(100, kinds, speculative_rows=speculative_rows), text(0, 50)
    ask(toy, first, max_tokens=230)
    assert bool(toy.scheduler.totals["accepted_draft_tokens"]) == bool(speculative_rows)
    assert ask(toy, first + toy.outputs["0"] + text(1, 9)) == [256]


@with_and_without_attention
@pytest.mark.parametrize("num_tokens", [7, 100, 1000])
def test_requests_that_arrive_together_compute_their_common_prefix_once(kinds, num_tokens):
    toy, system = toy_with(100, kinds, num_tokens=num_tokens), text(0, 230)
    cached = ask(toy, *(system + text(seed, 10) for seed in range(1, 6)), max_tokens=1)
    assert cached[0] == 0 and all(230 - 64 < each <= 230 for each in cached[1:])
    assert num_computed(toy) == 5 * 240 - sum(cached)


@with_and_without_attention
def test_more_answers_than_slots_share_their_prompt(kinds):
    toy = toy_with(4, kinds)
    assert ask(toy, *[text(0, 203)] * 12, max_tokens=70, parent_id="call") == [0] + [200] * 11


def test_a_busy_engine_still_learns_its_system_prompt():
    toy, system = toy_with(8), message(0, 100)
    for number in range(7):
        toy.add(f"busy {number}", text(number, 3), 10 + 20 * number)
    cached = ask(toy, *(system + text(seed, 9) for seed in range(1, 9)), max_tokens=30)
    assert cached[2:] == [100] * 6


def test_message_ends_outlast_the_snapshots_between_them():
    toy, messages = toy_with(10, num_tokens=128), [message(0, 150), message(1, 333), message(2, 410)]
    ask(toy, [token_id for each in messages for token_id in each])
    assert ask(toy, messages[0] + messages[1] + text(3, 9)) == [480]
    assert ask(toy, messages[0] + text(4, 9)) == [148]


def test_snapshots_are_thinned_out_and_not_dropped_from_one_end():
    toy, prompt = toy_with(9, num_tokens=64), text(0, 990)
    ask(toy, prompt, max_tokens=1)
    assert ask(toy, prompt[:600] + text(1, 5)) == [512]


def test_a_fork_gets_a_snapshot_of_its_own():
    toy, shared = toy_with(100), text(0, 110)
    assert [ask(toy, shared + text(seed, 50))[0] for seed in (1, 2, 3)] == [0, 64, 108]


def test_keys_that_were_computed_again_are_kept_as_long_as_those_after_them():
    toy = Toy((FULL, STATE), sizes=[PoolSize(FULL, 70, 70), PoolSize(STATE, 100, 1)])
    shared = text(0, 100)
    ask(toy, shared + text(1, 9), max_tokens=1)
    history = shared + text(2, 100)
    assert ask(toy, history, max_tokens=1) == [64]
    ask(toy, text(4, 88), max_tokens=1)  # evicts four blocks
    assert ask(toy, history + text(3, 2), max_tokens=1) == [192]


def test_old_landmarks_give_way_to_a_new_prompt_in_the_end():
    toy = toy_with(16)
    for seed in range(200):
        ask(toy, text(seed, 2 * BLOCK), max_tokens=1)
    prompt = text(-1000, 400)
    ask(toy, prompt)
    assert ask(toy, prompt[:140] + text(1, 5)) == [128]


@pytest.mark.parametrize("num_slots", [1, 2, 3, 6])
def test_snapshots_and_guesses_preempt_nobody(num_slots):
    toy = toy_with(num_slots, speculative_rows=16, num_tokens=50)
    ask(toy, *(text(seed % 2, 70) + text(seed, 9) for seed in range(10)), max_tokens=70)
    assert toy.scheduler.totals["preemptions"] == 0
    assert max(map(len, toy.plans)) == min(num_slots, toy.kv_cache.state.max_sequences)


def test_without_prefix_caching_no_snapshot_is_taken():
    toy = toy_with(100, caching=False)
    assert ask(toy, text(0, 200), max_tokens=70) == ask(toy, text(0, 200)) == [0]
    assert toy.pools[1].num_touched == 1


def sized(memory_mib, max_model_len=262144, max_num_seqs=256, state_mib=150):
    """As for a 27B hybrid: 2 MiB of keys and values a block."""
    block_bytes = {FULL: 2 * 2**20, StateSpec((1,)): state_mib * 2**20}
    options = dict(block_size=32, max_model_len=max_model_len, max_num_seqs=max_num_seqs, max_step_tokens=512)
    sizes = size_pools(block_bytes, memory_mib * 2**20, **options)
    assert sum(size.num_blocks * block_bytes[size.spec] for size in sizes) <= memory_mib * 2**20
    return longest_sequence(sizes, 32), sizes[1].num_blocks


def test_state_shares_the_budget_with_keys_and_values():
    assert sized(60000) == (480000, 200)
    assert sized(12000) == (144000, 20)  # a long context comes first
    assert sized(12000, max_model_len=8192, max_num_seqs=1) == (8192, 76)
    assert sized(160) == (160, 1)
    with pytest.raises(StartupError, match="--kv-cache-memory"):
        sized(151)
