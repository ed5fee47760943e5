import secrets
import tempfile
from contextlib import suppress
from functools import partial
from unittest import mock

import psutil
import pytest

from tests.cluster.factories import free_ports, is_gone, make_request, running_cluster, tokens_of, until
from whimbrel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from whimbrel.cluster.cluster import Cluster
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings


@pytest.fixture(scope="module")
def two_nodes():
    """A real Ray cluster that talks to nothing beyond loopback: its address, its second node, and a way to add one."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # with a short path, for Ray's sockets
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or else it finds its address by a route to 8.8.8.8
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_raylet_start_wait_time_s", "120")
        ray = pytest.importorskip("ray")
        from ray import cluster_utils

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its variables were set"
        nodes = cluster_utils.Cluster()
        add_node = partial(nodes.add_node, num_cpus=1, node_ip_address="127.0.0.1")
        try:
            # Even with the dashboard and usage statistics off, the head's API server asks cloud metadata addresses
            # where it runs, and reports that statistics are off. Actors do not need it.
            with mock.patch.object(ray._private.node.Node, "start_api_server"):
                add_node(no_monitor=True)
            yield nodes.address, add_node(), add_node
        finally:
            nodes.shutdown()


async def test_what_keeps_ray_workers_from_starting_is_named(two_nodes):
    address, *_ = two_nodes
    for wrong, cause in [(f"127.0.0.1:{free_ports(1)}", "cannot be joined"), ("local", "HOST:PORT")]:
        with pytest.raises(StartupError, match=cause):
            Cluster(EngineSettings(), ClusterSettings(ray_address=wrong))
    with pytest.raises(StartupError, match="too few for 3 workers"):
        Cluster(EngineSettings(), ClusterSettings(num_workers=3, ray_address=address))
    with pytest.raises(StartupError, match=r"no model at .*/nonexistent is missing"):
        async with running_cluster(Checkpoint("/nonexistent", {}, {}), ray_address=address):
            pass


async def test_a_stream_keeps_its_bits_when_a_ray_node_is_lost(two_nodes, tiny_checkpoint):
    address, node, add_node = two_nodes
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    checkpoint = open_checkpoint(str(tiny_checkpoint("qwen3")))
    sampling = SamplingParams(max_tokens=800, seed=3, ignore_eos=True)
    async with running_cluster(checkpoint, num_workers=2, ray_address=address) as cluster:
        processes = [psutil.Process(worker.pid) for worker in cluster.workers()]
        (doomed,) = (index for index, process in enumerate(processes) if raylet in process.parents())
        victims = [processes[doomed], raylet, *raylet.children(recursive=True)]
        generations = [cluster.submit(make_request([5, 6, 7], sampling=sampling), {}) for _ in range(2)]
        undisturbed, moved = sorted(generations, key=lambda each: each.worker_id == doomed)
        first = await anext(moved)
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        assert first.token_ids + await tokens_of(moved) == await tokens_of(undisturbed)
        assert (moved.worker_id, cluster.workers()[doomed].state) == (1 - doomed, "restarting")

        add_node()
        await until(lambda: cluster.workers()[doomed].state == "ready")
        processes = [psutil.Process(worker.pid) for worker in cluster.workers()]
    await until(lambda: all(map(is_gone, processes)))
