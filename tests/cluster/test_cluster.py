import os
import signal
from contextlib import ExitStack, closing

import ml_dtypes
import numpy as np
import psutil
import pytest
import zmq

from tests.cluster.factories import (
    SCRIPTED_COMMAND,
    counting,
    free_ports,
    make_image,
    make_request,
    scripted_cluster,
    tokens_of,
    until,
)
from tests.cluster.scripted_worker import BAD_MEDIA
from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster import messages, placement
from whimbrel.cluster.link import Link
from whimbrel.cluster.pin import Pin
from whimbrel.cluster.placement import LocalProcess, deal_cores
from whimbrel.core.errors import RequestError, StartupError, WorkerError
from whimbrel.core.settings import EngineSettings


async def test_each_request_gets_its_own_tokens_in_order():
    async with scripted_cluster() as cluster:
        requests = [make_request([n, 1], 20, is_watched=n % 2 == 0) for n in range(10)]
        generations = [cluster.submit(request, {}) for request in requests]
        assert [await tokens_of(each) for each in generations] == [counting(each) for each in requests]


async def test_tensors_travel_only_when_the_worker_lacks_them():
    image = make_image("a")
    async with scripted_cluster() as cluster:
        for _ in range(2):
            tensors = {image.digest: {"pixels": np.ones((300, 400), np.float32)}}
            assert await tokens_of(cluster.submit(make_request([0] * 32, 1, [image]), tensors)) == [120000]
        assert cluster.workers()[0].load.num_encoder_misses == 1


def test_tensors_of_any_layout_cross_unchanged():
    tensors = {
        "transposed": np.arange(6, dtype=np.int64).reshape(2, 3).T,
        "strided": np.arange(6, dtype=np.float32)[::2],
        "bfloat16": np.arange(3).astype(ml_dtypes.bfloat16),
        "scalar": np.array(True),
        "empty": np.zeros((0, 4), np.uint8),
    }
    head, *buffers = messages.media_frames("digest", tensors)
    arrived = messages.media_tensors(messages.decode_command(head), buffers)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(arrived[name], tensor, strict=True)


async def test_abort_ends_the_stream_and_frees_the_worker():
    async with scripted_cluster() as cluster:
        generation = cluster.submit(make_request([1], 10**5), {})
        await anext(generation)
        generation.abort()
        generation.abort()
        assert await tokens_of(generation) == []
        await until(lambda: cluster.workers()[0].load.num_running == 0)


async def test_a_bad_request_harms_no_other():
    async with scripted_cluster() as cluster:
        good = cluster.submit(make_request([1], 50), {})
        for tokens, cause in [([10**6], "token id 1000000"), ([BAD_MEDIA], "could not be encoded")]:
            with pytest.raises(RequestError, match=cause):
                await tokens_of(cluster.submit(make_request(tokens), {}))
        with pytest.raises(RequestError, match="surrogate"):
            cluster.submit(make_request([1], cache_salt="\ud800"), {})
        assert await tokens_of(good) == counting(good.request)


async def test_a_full_queue_refuses_with_429_until_there_is_room():
    async with scripted_cluster(engine=EngineSettings(max_num_seqs=1), max_queued_requests=1) as cluster:
        first, _ = (cluster.submit(make_request([1], 10**5), {}) for _ in range(2))
        with pytest.raises(RequestError) as refusal:
            cluster.submit(make_request([1]), {})
        assert refusal.value.status == 429
        first.abort()
        assert await tokens_of(cluster.submit(make_request([1]), {})) == [1, 2, 3, 4]


async def test_a_failed_start_names_its_cause(tmp_path):
    (tmp_path / "refusal").write_text("The model is too large.")
    with pytest.raises(StartupError, match=r"^The model is too large\.$"):
        async with scripted_cluster(tmp_path):
            pass


async def test_closing_ends_the_workers_and_their_requests():
    async with scripted_cluster() as cluster:
        generation, pid = cluster.submit(make_request([1], 10**5), {}), cluster.workers()[0].pid
        await cluster.close()
        with pytest.raises(WorkerError, match="shut down"):
            await tokens_of(generation)
        assert not psutil.pid_exists(pid)


async def test_ctrl_c_does_not_reach_a_worker():
    async with scripted_cluster() as cluster:
        pid = cluster.workers()[0].pid
        assert os.getpgid(pid) != os.getpgid(0)
        os.kill(pid, signal.SIGINT)
        assert await tokens_of(cluster.submit(make_request([1]), {})) == [1, 2, 3, 4]
        assert cluster.workers()[0].pid == pid


def test_workers_get_whole_cores_of_their_own_while_there_are_enough():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert deal_cores(cores, 2) == [[0, 4, 1, 5], [2, 6, 3, 7]]
    assert deal_cores(cores, 3) == [[0, 4], [1, 5], [2, 6, 3, 7]]
    assert deal_cores([[0], [1]], 3) == [[0], [1], [0]]


async def test_a_worker_on_tcp_obeys_only_whoever_has_its_key(monkeypatch):
    monkeypatch.setattr(placement, "WORKER_COMMAND", SCRIPTED_COMMAND)
    process, replies = LocalProcess(f"tcp://127.0.0.1:{free_ports(1)}"), []
    start = messages.encode(messages.Start(Checkpoint("/nonexistent", {}, {}), EngineSettings(), False, Pin([])))
    with ExitStack() as stack:
        stack.callback(process.kill)
        for key in (None, zmq.curve_keypair()[0]):
            stranger = stack.enter_context(
                closing(Link(messages.Endpoint(process.endpoint.address, key), replies.append))
            )
            stranger.send(start)
            await until(stranger.broken.is_set)
        assert replies == []
        stack.enter_context(closing(Link(process.endpoint, replies.append))).send(start)
        await until(lambda: replies)
        assert isinstance(replies[0], messages.Ready)
