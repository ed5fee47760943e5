import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from random import Random

import numpy as np
import psutil
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.checkpoints import SMOLVLM, TINY, copy_preprocessing, download
from tests.driving import make_engine, make_request, opened, run
from tests.models.adapters import SMALL, small_checkpoint, text_adapter, uses
from tests.models.image_families import QUESTION, noise, prepare, write_model
from tests.models.oracle import EXACT
from whimbrel.checkpoints.adapters import read_adapter
from whimbrel.core.errors import StartupError

PROMPTS = [Random(length).choices(range(20, 250), k=length) for length in (70, 5, 33)]
DEADLINE_SECONDS = 300
# Starts an engine, says whether that imported torch, and then idles as a worker does.
WORKER = """
import sys, threading, msgspec
from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
checkpoint = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Checkpoint)
engine = Engine(checkpoint, EngineSettings(device="cpu", tensor_parallel_size=sys.argv[1]))
print("torch" in sys.modules, flush=True)
threading.Event().wait()
"""


@pytest.fixture(scope="module")
def idefics3(tmp_path_factory):
    folder, values = tmp_path_factory.mktemp("idefics3"), TINY["idefics3"][1]
    text = values["text_config"] | SMALL | {"vocab_size": 49281}
    write_model(folder, values | {"model_type": "idefics3", "text_config": text})
    copy_preprocessing(download(SMOLVLM), folder)
    return folder


def mixed_requests(prompts, adapter):
    """The last has an adapter, and the second is sampled."""
    requests = [
        make_request(prompt, str(at), max_tokens=4, prompt_logprobs=1, temperature=0.8 * (at == 1))
        for at, prompt in enumerate(prompts)
    ]
    return [*requests, replace(requests[0], request_id="adapted", adapters=uses((adapter, 0.5)))]


def logprobs(answer):
    return np.array([x for e in answer.prompt_logprobs + answer.logprobs for x in (e.logprob, *e.top_logprobs)])


def assert_agrees_with_one_rank(folder, size, prompts, tmp_path, tensors=None):
    adapter = text_adapter(folder, tmp_path)
    requests, settings = mixed_requests(prompts, adapter), {"dtype": "float32", "enable_prefix_caching": False}
    whole = make_engine(folder, lora=adapter, **settings)
    with closing(make_engine(folder, tensor_parallel_size=size, max_num_batched_tokens=60, **settings)) as engine:
        engine.load_adapter(read_adapter("late", adapter).info)
        batched = run(engine, *requests, tensors=tensors)
        assert [run(engine, request, tensors=tensors)[0] for request in requests] == batched
    for got, expected in zip(batched, run(whole, *requests, tensors=tensors), strict=True):
        assert got.token_ids == expected.token_ids
        assert np.abs(logprobs(got) - logprobs(expected)).max() < EXACT
    assert [kind.num_heads for kind in engine.executor.specs] == [
        max(k.num_heads // size, 1) for k in whole.executor.specs
    ]


@pytest.mark.parametrize(
    "name, size",
    [("qwen3", 2), ("qwen3", 4), ("qwen3_moe", 2), ("qwen3_moe", 4), ("gemma4_e_series", 2), ("llama4_maverick", 2)],
)
def test_ranks_agree_with_one_and_keep_their_bits_in_any_batch(tmp_path_factory, tmp_path, name, size):
    assert_agrees_with_one_rank(small_checkpoint(tmp_path_factory, name), size, PROMPTS, tmp_path)


@pytest.mark.parametrize("name, size", [("idefics3", 2), ("idefics3", 4), ("mllama", 2)])
def test_ranks_agree_with_one_on_images(idefics3, tmp_path_factory, tmp_path, name, size):
    folder = idefics3 if name == "idefics3" else small_checkpoint(tmp_path_factory, name)
    prepared = prepare(folder, noise(60, 50), QUESTION, **{"do_image_splitting": False} if name == "idefics3" else {})
    assert_agrees_with_one_rank(folder, size, [prepared.prompt, PROMPTS[1]], tmp_path, prepared.tensors)


def test_quantized_ranks_stay_near_and_keep_their_bits(tmp_path_factory, tmp_path):
    folder = small_checkpoint(tmp_path_factory, "qwen3")
    adapter = text_adapter(folder, tmp_path)
    requests = mixed_requests(PROMPTS, adapter)
    with closing(make_engine(folder, lora=adapter, tensor_parallel_size=2, quantization="int8", threads=4)) as engine:
        batched = run(engine, *requests)
        assert [run(engine, request)[0] for request in requests] == batched
        assert (engine.runner.ops.num_threads, engine.info.num_threads) == (2, 4)
    exact = run(make_engine(folder, lora=adapter, dtype="float32"), *requests)
    for got, expected in zip(batched, exact, strict=True):
        assert np.median(np.abs(logprobs(got) - logprobs(expected))) < 0.1


def test_ranks_agree_with_one_over_torch_distributed(tmp_path_factory):
    folder, request = (
        small_checkpoint(tmp_path_factory, "qwen3"),
        make_request(PROMPTS[1], prompt_logprobs=1, max_tokens=2),
    )
    with closing(make_engine(folder, tensor_parallel_size=2, device="reference", dtype="float32")) as engine:
        (got,) = run(engine, request)
    (expected,) = run(make_engine(folder, dtype="float32"), request)
    assert np.abs(logprobs(got) - logprobs(expected)).max() < EXACT


def test_a_size_that_does_not_divide_the_heads_is_refused(tmp_path_factory):
    folder, before = small_checkpoint(tmp_path_factory, "qwen3"), set(psutil.Process().children())
    with pytest.raises(StartupError, match=r"3 does not divide the model's 8 attention heads.*one of 1, 2, 4, 8\."):
        make_engine(folder, tensor_parallel_size=3)
    assert set(psutil.Process().children()) <= before


@contextmanager
def worker(folder, size):
    """Gives the process, its followers and whether it has imported torch."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", WORKER, str(size)], **pipes) as process:
        try:
            process.stdin.write(msgpack.encode(opened(str(folder))))
            process.stdin.close()
            has_torch = {b"True\n": True, b"False\n": False}[process.stdout.readline()]
            yield process, process.children(), has_torch
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def has_ended(process):
    deadline = time.monotonic() + DEADLINE_SECONDS
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def test_one_rank_needs_neither_torch_nor_another_process(tmp_path_factory):
    with worker(small_checkpoint(tmp_path_factory, "qwen3"), 1) as (_, followers, has_torch):
        assert (followers, has_torch) == ([], False)


def test_ranks_need_no_torch_port_or_named_file_and_none_outlives_a_killed_worker(tmp_path_factory):
    with worker(small_checkpoint(tmp_path_factory, "qwen3"), 2) as (leader, (follower,), has_torch):
        assert not has_torch
        for rank in (leader, follower):
            assert not rank.net_connections()
            assert not [each.path for each in rank.memory_maps() if each.path.startswith("/dev/shm")]
        leader.kill()
        assert has_ended(follower)


def test_a_dead_follower_ends_even_an_idle_worker(tmp_path_factory):
    with worker(small_checkpoint(tmp_path_factory, "qwen3"), 2) as (leader, (follower,), _):
        follower.kill()
        assert leader.wait(DEADLINE_SECONDS) == 1
