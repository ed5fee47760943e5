"""Same request, same bits: answers are compared for equality, logprobs included."""

from functools import cache
from random import Random

import msgspec
import numpy as np
import pytest

from tests.driving import drain, make_engine, make_request, run
from tests.ops.factories import every_instruction_set
from whimbrel.ops.cpu.backend import CpuOps
from whimbrel.ops.interface import QueuedTokens

RNG = Random(0)
PROMPT = RNG.choices(range(100, 9000), k=300)  # past the first attention segment
SAMPLED = dict(temperature=0.9, top_p=0.9, seed=7, max_tokens=40, frequency_penalty=0.3, repetition_penalty=1.1)
SUBJECT = make_request(PROMPT, "subject", **SAMPLED)
OTHERS = [
    make_request(PROMPT[: 35 * n] + RNG.choices(range(9000), k=n + 1), str(n), max_tokens=5 + 5 * n) for n in range(8)
]
MODELS = [("qwen3", None), ("qwen3", "int8"), ("qwen3_moe", "int4"), ("qwen2_sliding", None), ("qwen3_5", "int8")]


@pytest.fixture(scope="module", params=MODELS, ids=str)
def start(request, tiny_checkpoint):
    name, quantization = request.param
    return cache(lambda **settings: make_engine(tiny_checkpoint(name), quantization=quantization, **settings))


@pytest.fixture(scope="module")
def alone(start):
    return run(start(threads=1, enable_prefix_caching=False, speculation="off"), SUBJECT)[0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"threads": 2}, {"threads": 5}, {"enforce_eager": True}, {"block_size": 16}, {"block_size": 112}]
    + [{"max_num_batched_tokens": size} for size in (1, 7, 64)],
    ids=str,
)
def test_settings_change_no_bit(start, alone, settings):
    assert run(start(**settings), SUBJECT) == [alone]


def test_company_changes_no_bit(start, alone):
    assert run(start(max_num_batched_tokens=100), *OTHERS[:4], SUBJECT, *OTHERS[4:])[4] == alone


def test_a_cached_prompt_gives_the_same_bits(start, alone):
    _, cached = (run(start(), SUBJECT)[0] for _ in range(2))
    assert cached == alone and cached.num_cached_tokens == 288


@pytest.mark.parametrize("caching", [False, True])
def test_a_preempted_request_gives_the_same_bits(start, alone, caching):
    bytes_per_token = 2**28 // start(max_num_seqs=9999).info.kv_capacity_tokens
    if start().kv_cache.state:  # so little memory would leave one slot of state, and the two would not meet
        engine = start(max_num_seqs=5, enable_prefix_caching=caching)
        engine.kv_cache.groups[0].pool.num_blocks = 430 // 32
    else:
        engine = start(kv_cache_memory=bytes_per_token * 430, enable_prefix_caching=caching)
    engine.add(make_request(range(90), "older", max_tokens=100))
    engine.add(SUBJECT)
    assert drain(engine)["subject"] == alone and engine.load().num_preemptions > 0


def test_a_resumed_request_goes_on_with_the_same_bits(start, alone):
    [rest] = run(start(), msgspec.structs.replace(SUBJECT, output_token_ids=tuple(alone.token_ids[:17])))
    assert (rest.token_ids, rest.logprobs) == (alone.token_ids[17:], alone.logprobs[17:])


def test_prompt_logprobs_have_the_bits_that_decoding_gave(start, alone):
    [scored] = run(start(), make_request(PROMPT + alone.token_ids, max_tokens=0, prompt_logprobs=5))
    assert scored.prompt_logprobs[-40:] == alone.logprobs and len(scored.prompt_logprobs) == 339
    assert (scored.token_ids, scored.finish_reason) == ([], "length")


def test_scoring_reuses_a_prefix_and_its_scores_with_the_same_bits(start):
    def scored(engine, prompt, num_top):
        return run(engine, make_request(prompt, max_tokens=1, prompt_logprobs=num_top))[0]

    engine, uncached = start(max_num_seqs=7), start(threads=1, enable_prefix_caching=False, speculation="off")
    scored(engine, PROMPT, 2)
    # Fewer alternatives are cut from the scores that were kept. More must be computed, and are then kept.
    for ending, num_top, num_cached_tokens in [([5], 2, 256), ([6], 0, 256), ([7], 3, 0), ([8], 3, 256)]:
        got = scored(engine, PROMPT[:290] + ending, num_top)
        assert (got, got.num_cached_tokens) == (scored(uncached, PROMPT[:290] + ending, num_top), num_cached_tokens)


class QueueingOps(CpuOps):
    """Has the engine plan ahead. Work that is done at once is also done in order, which is all that it counts on."""

    num_queued = 0

    def queue_sample(self, logits, rows, draws):
        self.num_queued += 1
        token_ids = self.sample(logits, rows, draws)
        return QueuedTokens(self.upload(np.array(token_ids, np.int32)[:, None]), lambda: token_ids)

    def take_rows(self, x, indices):  # the core takes only rows of floats
        if x.array is None or x.array.dtype != np.int32:
            return super().take_rows(x, indices)
        return self.upload(x.array[indices.array[:, 0]])

    def put_rows(self, x, indices, rows):
        if x.array is None or x.array.dtype != np.int32:
            return super().put_rows(x, indices, rows)
        values = x.array.copy()
        values[indices.array[:, 0]] = np.maximum(rows.array, 0)
        return self.upload(values)


def test_planning_ahead_changes_no_token(tiny_checkpoint, monkeypatch):
    settings = dict(speculation="off", max_num_batched_tokens=50, threads=1)
    plain = make_engine(tiny_checkpoint("qwen2_sliding"), **settings)
    monkeypatch.setattr("whimbrel.engine.engine.open_backend", lambda settings: QueueingOps(1))
    ahead = make_engine(tiny_checkpoint("qwen2_sliding"), **settings)
    subject = make_request(PROMPT, "subject", logprobs=None, **SAMPLED)
    stop = run(plain, subject)[0].token_ids[20]
    stopping = make_request(PROMPT, "stopping", logprobs=None, stop_token_ids=[stop], **SAMPLED)
    assert run(ahead, subject, stopping, OTHERS[1]) == run(plain, subject, stopping, OTHERS[1])
    assert ahead.executor.ops.num_queued > 25


@every_instruction_set
def test_every_instruction_set_keeps_the_promise(tiny_checkpoint, monkeypatch, isa):
    monkeypatch.setenv("WHIMBREL_ISA", isa)
    folder = tiny_checkpoint("qwen3_moe")
    crowded = run(make_engine(folder, quantization="int8", threads=2, max_num_batched_tokens=50), *OTHERS[:3], SUBJECT)
    assert crowded[-1:] == run(make_engine(folder, quantization="int8", threads=1), SUBJECT)


def test_speculation_saves_steps_and_changes_no_bit(smollm2):
    from tokenizers import Tokenizer

    text = "The whimbrel breeds across the subarctic, winters on coasts, and probes soft mud for small crabs. "
    ids = Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(3 * text + "The whimbrel").ids
    sampled = {"temperature": 0.5, "seed": 3, "frequency_penalty": 0.02, "min_tokens": 20}
    requests = [make_request(ids, str(at), max_tokens=40, **sampling) for at, sampling in enumerate([{}, sampled])]
    plain, guessing = (make_engine(smollm2, quantization="int8", speculation=mode) for mode in ("off", "auto"))
    for request, expected in zip(requests, run(plain, *requests), strict=True):
        assert run(guessing, request) == [expected]
        assert guessing.scheduler.totals.pop("accepted_draft_tokens") >= 8
