import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from tests.cluster.factories import (
    counting,
    is_gone,
    listening_ports,
    make_image,
    make_request,
    scripted_cluster,
    tokens_of,
    until,
)
from tests.cluster.scripted_worker import CRASH, DEADLOCK, SLOW_STEP, SPIN
from whimbrel.cluster import supervisor
from whimbrel.cluster.generation import Generation
from whimbrel.cluster.worker_requests import WorkerRequests
from whimbrel.core.errors import WorkerError
from whimbrel.core.request import NewTokens
from whimbrel.core.settings import EngineSettings


@pytest.fixture
def hold(tmp_path):
    """No answer ends before this file is removed."""
    (tmp_path / "hold").touch()
    return tmp_path / "hold"


def signal_worker(cluster, worker_id, number=signal.SIGKILL):
    os.kill(pid := cluster.workers()[worker_id].pid, number)
    return pid


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
async def test_requests_of_a_lost_worker_go_on_elsewhere_and_the_worker_comes_back(number, hold):
    async with scripted_cluster(hold.parent, num_workers=2, hang_timeout=2) as cluster:
        generations = [cluster.submit(make_request([n], 20, is_watched=n < 4), {}) for n in range(8)]
        first = await anext(generations[0])
        old_pid = signal_worker(cluster, 0, number)
        await until(lambda: generations[0].worker_id == 1)
        hold.unlink()
        assert first.token_ids + await tokens_of(generations[0]) == counting(generations[0].request)
        for generation in generations[1:]:
            assert await tokens_of(generation) == counting(generation.request)
        assert {each.worker_id for each in generations} == {1}
        await until(lambda: cluster.workers()[0].state == "ready")
        assert not psutil.pid_exists(old_pid)


async def test_with_one_worker_requests_wait_for_its_restart_and_send_their_media_again(hold):
    image = make_image("a")
    async with scripted_cluster(hold.parent) as cluster:
        old = cluster.submit(make_request([0] * 32, 20, [image]), {image.digest: {"pixels": np.ones(5)}})
        first = await anext(old)
        signal_worker(cluster, 0)
        await until(lambda: not cluster.is_ready)
        assert cluster.workers()[0].state == "restarting"
        new, dropped = cluster.submit(make_request([1]), {}), cluster.submit(make_request([1]), {})
        dropped.abort()
        hold.unlink()
        assert first.token_ids + await tokens_of(old) == list(range(5, 25))
        assert await tokens_of(new) == [1, 2, 3, 4]


async def test_a_request_that_kills_workers_fails_at_its_third_try_and_alone(caplog):
    async with scripted_cluster() as cluster:
        before = cluster.submit(make_request([1], 300), {})
        poison = cluster.submit(make_request([CRASH]), {})
        after = cluster.submit(make_request([2], 300), {})
        with pytest.raises(WorkerError, match="lost its worker 3 times"):
            await tokens_of(poison)
        assert await tokens_of(before) == counting(before.request)
        assert await tokens_of(after) == counting(after.request)
    assert caplog.text.count("Restarting it") == 3


async def test_a_request_survives_three_kills_in_a_row_of_the_only_worker(hold):
    async with scripted_cluster(hold.parent) as cluster:
        generation = cluster.submit(make_request([1], 20, is_watched=True), {})
        first = [token for _ in range(3) for token in (await anext(generation)).token_ids]
        for count in (1, 2, 3):
            await until(lambda: generation.request.request_id in cluster._requests_of[0].running)
            signal_worker(cluster, 0)
            await until(lambda count=count: generation.num_lost_workers == count)
        hold.unlink()
        assert first + await tokens_of(generation) == counting(generation.request)


@pytest.mark.parametrize("name", ["model.safetensors", "adapter"])
async def test_a_new_worker_gets_the_same_weights_or_refuses(hold, monkeypatch, name):
    monkeypatch.setattr(supervisor, "_FIRST_BACK_OFF_SECONDS", 0.01)
    for each in ("model.safetensors", "adapter"):
        hold.with_name(each).write_text("first")
    async with scripted_cluster(hold.parent, EngineSettings(lora=hold.with_name("adapter"))) as cluster:
        await until(lambda: cluster.start_message().pin.digest)
        generation = cluster.submit(make_request([1], 20), {})
        await anext(generation)
        hold.with_name(name).write_text("other")
        signal_worker(cluster, 0)
        with pytest.raises(WorkerError, match="that the server began with"):
            await tokens_of(generation)
        hold.with_name(name).write_text("first")
        await until(lambda: cluster.is_ready)


async def test_two_workers_that_die_together_are_not_blamed_on_a_request(hold):
    async with scripted_cluster(hold.parent, num_workers=2) as cluster:
        generation = cluster.submit(make_request([1], 20), {})
        first = await anext(generation)
        signal_worker(cluster, 0)
        signal_worker(cluster, 1)
        hold.unlink()
        assert first.token_ids + await tokens_of(generation) == counting(generation.request)


@pytest.mark.parametrize(("cue", "flag"), [(DEADLOCK, "hang_timeout"), (SPIN, "step_timeout")])
async def test_a_step_that_never_ends_ends_in_an_error(cue, flag):
    async with scripted_cluster(**{flag: 1}) as cluster:
        with pytest.raises(WorkerError, match=flag.replace("_", "-")):
            await tokens_of(cluster.submit(make_request([cue]), {}))


async def test_neither_a_slow_step_nor_idleness_is_taken_for_a_hang():
    async with scripted_cluster(num_workers=2, hang_timeout=2) as cluster:
        pids = [worker.pid for worker in cluster.workers()]
        assert await tokens_of(cluster.submit(make_request([SLOW_STEP], 1), {})) == [SLOW_STEP]
        assert [worker.pid for worker in cluster.workers()] == pids


async def test_requests_stop_waiting_for_a_worker_that_cannot_start_and_it_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_BACK_OFF_SECONDS", 0.01)
    async with scripted_cluster(tmp_path) as cluster:
        (tmp_path / "refusal").write_text("The weights are gone.")
        generation = cluster.submit(make_request([1], 10**5), {})
        signal_worker(cluster, 0)
        with pytest.raises(WorkerError, match="The weights are gone"):
            await tokens_of(generation)
        (tmp_path / "refusal").unlink()
        await until(lambda: cluster.is_ready)
        assert await tokens_of(cluster.submit(make_request([1]), {})) == [1, 2, 3, 4]


def test_the_wait_before_a_restart_doubles_up_to_a_limit():
    assert [supervisor.back_off_seconds(count) for count in (1, 2, 3, 4, 10**6)] == [0, 0.5, 1, 2, 30]


def test_a_long_queue_is_not_resumed_one_by_one_for_ever():
    requests, generations = WorkerRequests(), [Generation(make_request([1]), {}, print) for _ in range(5)]
    for generation, count in zip(generations, [1, 1, 1, 2, 1], strict=True):
        generation.num_lost_workers = count
        requests.to_resume[generation.request.request_id] = generation
    assert list(requests.due(100)) == generations[:1]
    assert list(requests.due(101)) == []
    requests.mark_healthy(generations[0])
    assert list(requests.due(102)) == generations[1:2]
    assert list(requests.due(110)) == [generations[2], generations[4]]


def lose_worker_with(*generations):
    requests = WorkerRequests()
    requests.running = {each.request.request_id: each for each in generations}
    return requests.note_loss()


def test_a_request_is_blamed_only_for_a_loss_that_no_other_could_have_caused():
    suspect, other = (Generation(make_request([1]), {}, print) for _ in range(2))
    assert [lose_worker_with(suspect, other) for _ in range(10)] == [None] * 10
    assert lose_worker_with(suspect) is suspect


def test_a_request_that_advances_between_losses_has_eight_tries():
    generation, verdicts = Generation(make_request([1]), {}, print), []
    for offset in range(8):
        generation.deliver(NewTokens("", offset, [1]))
        verdicts.append(lose_worker_with(generation))
    assert verdicts == [None] * 7 + [generation]


async def test_a_request_goes_on_with_the_instruction_set_it_began_with(hold):
    async with scripted_cluster(hold.parent, num_workers=3) as cluster:
        cluster._workers[1].info = replace(cluster._workers[1].info, instruction_set="another")
        generation = cluster.submit(make_request([1], 300), {})
        await anext(generation)
        signal_worker(cluster, 0)
        await until(lambda: generation.worker_id != 0)
        assert generation.worker_id == 2


FRONT_END = """
import asyncio
from tests.cluster.factories import scripted_cluster

async def main():
    async with scripted_cluster(num_workers=2):
        print(flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_no_worker_opens_a_port_or_outlives_a_killed_parent():
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", FRONT_END], stdout=subprocess.PIPE, cwd=root) as parent:
        try:
            await asyncio.to_thread(parent.stdout.readline)
            busy, paused = psutil.Process(parent.pid).children()
            folder = next(Path(each[6:]).parent for each in busy.cmdline() if each.startswith("ipc://"))
            assert folder.stat().st_mode & 0o777 == 0o700
            assert not listening_ports(parent.pid, busy.pid, paused.pid)
            if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1:
                assert not set(busy.cpu_affinity()) & set(paused.cpu_affinity())
            paused.suspend()
            await until(lambda: paused.status() == psutil.STATUS_STOPPED)
        finally:
            parent.kill()
    await until(lambda: is_gone(busy) and is_gone(paused))
    assert not folder.exists()
