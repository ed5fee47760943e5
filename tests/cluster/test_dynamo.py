import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager

import httpx
import msgspec
import numpy as np
import pytest
import zmq
import zmq.asyncio

from tests.cluster.factories import free_ports, make_image, make_request, scripted_cluster, tokens_of, until
from whimbrel.cluster.dynamo import wire
from whimbrel.cluster.dynamo.directory import Directory
from whimbrel.cluster.dynamo.hashes import hash_seed, local_hash, request_hashes, sequence_hash
from whimbrel.cluster.dynamo.subscriber import following
from whimbrel.cluster.settings import ClusterSettings, RouterSettings
from whimbrel.compat.dynamo_router import create_app
from whimbrel.core.errors import StartupError
from whimbrel.core.request import AdapterUse

# From Dynamo's own tests, but the last.
FIRST, SECOND, CHAINED = 14643705804678351452, 16777012769546811212, 4945711292740353085
FIRST_WITH_IMAGE = 15207512089340001072
DIGEST = "00000000deadbeef" + "0" * 48
TOKENS = [1, 2, 3, 4, 5, 6, 7, 8]


def batch(*events):
    return msgspec.msgpack.encode([0.0, events, 0])


def stored(block_hashes, token_ids, **fields):
    return {"type": "BlockStored", "block_hashes": block_hashes, "token_ids": token_ids, "block_size": 4} | fields


def directory_after(*events):
    directory = Directory(1, 4, assumes_up=True)
    directory.note_events(0, wire.decode_batch(batch(*events)))
    return directory


def matched(directory, hashes):
    choice = directory.choose(hashes, max(len(hashes), 1))
    return choice and choice.matched_blocks


def client_of(directory):
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(directory)), base_url="http://router")


def test_hashes_are_dynamos():
    assert [local_hash([1, 2, 3, 4]), local_hash([5, 6, 7, 8])] == [FIRST, SECOND]
    assert [sequence_hash(None, FIRST), sequence_hash(FIRST, SECOND)] == [FIRST, CHAINED]
    assert local_hash([1, 2, 3, 4], [0xDEADBEEF]) == FIRST_WITH_IMAGE
    assert local_hash([1], [2, 3]) == local_hash([1], [3, 2])
    assert request_hashes(make_request([*TOKENS, 9]), 4) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("store", "remove"),
    [
        (stored([1, 2], TOKENS), {"type": "BlockRemoved", "block_hashes": [2]}),
        (["BlockStored", [1, -2], None, TOKENS, 4, None], ["BlockRemoved", [2**64 - 2]]),
        (
            ["BlockStored", [b"a", b"b"], None, TOKENS, 4, None, "GPU", None, None, 0, "full_attention", None],
            ["BlockRemoved", [b"b"], "GPU", 0],
        ),
    ],
    ids=["map", "early array, signed", "late array, bytes"],
)
def test_every_encoding_of_events_is_read(store, remove):
    assert matched(directory_after(store), [FIRST, SECOND]) == 2
    assert matched(directory_after(store), [SECOND]) == 0
    assert matched(directory_after(store, remove), [FIRST, SECOND]) == 1
    assert matched(directory_after(store, ["AllBlocksCleared"], ["Novelty", 1]), [FIRST]) == 0


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"block_mm_infos": [{"mm_objects": [{"mm_hash": 0xDEADBEEF, "offsets": [[0, 4]]}]}]}, FIRST_WITH_IMAGE),
        ({"extra_keys": [[DIGEST]]}, FIRST_WITH_IMAGE),
        ({"extra_keys": [[[DIGEST, 0]]]}, FIRST_WITH_IMAGE),
        ({"lora_name": "poet", "extra_keys": [["poet"]]}, local_hash([1, 2, 3, 4], seed=hash_seed("poet"))),
        ({"extra_keys": [["pepper"]]}, local_hash([1, 2, 3, 4], seed=hash_seed(None, "pepper"))),
    ],
)
def test_media_adapters_and_salts_in_events_change_the_hash(fields, expected):
    directory = directory_after(stored([1], [1, 2, 3, 4], **fields))
    assert (matched(directory, [expected]), matched(directory, [FIRST])) == (1, 0)


@pytest.mark.parametrize("odd", [stored([7], TOKENS), stored([7], "text"), stored([1], [-1] * 4), ["BlockStored"]])
def test_a_stored_event_that_cannot_be_read_costs_no_other_in_its_batch(odd):
    first, second = stored([1], TOKENS[:4]), stored([2], TOKENS[4:], parent_block_hash=1)
    assert matched(directory_after(first, odd, second), [FIRST, SECOND]) == 2


def test_other_tiers_orphans_and_other_block_sizes_leave_the_index_alone():
    directory = directory_after(
        stored([1], TOKENS[:4]),
        ["BlockRemoved", [1], "CPU"],
        stored([2], TOKENS[4:], parent_block_hash=99),
        stored([3], TOKENS, block_size=8),
    )
    assert (directory.num_blocks, matched(directory, [FIRST, SECOND])) == (1, 1)


def test_the_choice_weighs_overlap_against_load_and_counts_its_own_answers():
    directory = Directory(2, 4, assumes_up=True)
    directory.inject(1, FIRST, 1)
    directory.note_load(1, wire.Load(0, 0.4))
    assert [directory.choose([FIRST], 16) for _ in range(2)] == [(1, 0.25, 1), (0, 0, 0)]
    directory.note_load(0, wire.Load(0, 0.0))
    directory.note_load(1, wire.Load(0, 0.6))
    assert directory.choose([FIRST], 16).worker_id == 0


async def test_the_routes_answer_as_dynamos_do():
    async with client_of(Directory(2, 32, assumes_up=True)) as client:
        reply = await client.post("/debug/inject_event", json={"worker_id": 1, "tokens_hash": FIRST})
        assert reply.json() == {"status": "ok", "tokens_hash": FIRST, "worker_id": 1}
        reply = await client.post("/find_best_worker", json={"local_hashes": [FIRST, 5], "num_tokens": 64})
        assert reply.json() == {"worker_id": 1, "overlap": 0.5, "matched_blocks": 1}
        reply = await client.post("/find_best_worker", json={"local_hashes": [], "num_tokens": 1})
        assert reply.json() == {"worker_id": 0, "overlap": 0.0, "matched_blocks": 0}
        for number in range(30):
            await client.post("/debug/inject_event", json={"worker_id": 0, "tokens_hash": number})
        tree = (await client.get("/debug/tree_info")).json()
        assert (tree["num_blocks"], len(tree["events"])) == (31, 20)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/find_best_worker", '{"local_hashes": [], "num_tokens": 1}', 503, "ready"),
        ("/find_best_worker", '{"local_hashes": [], "num_tokens": 0}', 400, "num_tokens"),
        ("/find_best_worker", '{"local_hashes": [-1], "num_tokens": 1}', 422, "local_hashes"),
        ("/find_best_worker", '{"local_hashes": [], "num_tokens": NaN}', 422, "num_tokens"),
        ("/find_best_worker", "{", 422, "JSON"),
        ("/debug/inject_event", '{"worker_id": 2, "tokens_hash": 1}', 400, "worker_id"),
    ],
)
async def test_the_routes_name_what_is_wrong(path, body, status, cause):
    async with client_of(Directory(2, 32)) as client:
        reply = await client.post(path, content=body)
    assert reply.status_code == status
    assert cause in reply.json()["detail"]


@asynccontextmanager
async def mock_vllm(replay_head=None):
    """A publisher with vLLM's frames, and a directory that follows it. With `replay_head` it replays too."""
    base, history, context = free_ports(3), [], zmq.asyncio.Context()
    events, replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
    events.bind(f"tcp://127.0.0.1:{base}")
    replay.bind(f"tcp://127.0.0.1:{base + 2}")

    async def publish(payload, is_lost=False):
        history.append(payload)
        if not is_lost:
            await events.send_multipart([b"kv@pod@model", (len(history) - 1).to_bytes(8), payload])

    async def answer_replays():
        while True:
            client, _, start = await replay.recv_multipart()
            for number in range(int.from_bytes(start), len(history)):
                await replay.send_multipart([client, *replay_head, number.to_bytes(8), history[number]])
            await replay.send_multipart([client, *replay_head, (-1).to_bytes(8, signed=True), b""])

    await publish(batch(stored([7], [9, 9, 9, 9])), is_lost=True)  # before the router's time
    directory, answering = Directory(1, 4), asyncio.create_task(answer_replays())
    ports = {"base_kv_events_port": base, "base_metrics_port": base + 1, "base_replay_port": replay_head and base + 2}
    try:
        async with following(directory, RouterSettings(num_workers=1, **ports)):
            await events.recv()
            await until(lambda: matched(directory, []) is not None)
            yield publish, directory
    finally:
        answering.cancel()
        context.destroy(linger=0)


@pytest.mark.parametrize("replay_head", [[b""], [b"", b"topic"]], ids=["early", "with topic"])
async def test_a_late_start_and_a_gap_are_mended_from_vllms_replay_port(replay_head):
    async with mock_vllm(replay_head) as (publish, directory):
        await until(lambda: directory.num_blocks == 1)
        await publish(batch(stored([1], TOKENS[:4])), is_lost=True)
        await publish(batch(stored([2], TOKENS[4:], parent_block_hash=1)))
        await until(lambda: matched(directory, [FIRST, SECOND]) == 2)
        assert directory.num_blocks == 3


@pytest.mark.parametrize("junk", [None, b"\xc1", batch(["BlockRemoved", "all"]), batch(5)])
async def test_after_a_lost_or_unreadable_batch_nothing_stale_is_believed(junk):
    async with mock_vllm() as (publish, directory):
        await publish(batch(stored([1], TOKENS[:4])))
        await until(lambda: matched(directory, [FIRST]) == 1)
        await publish(junk, is_lost=junk is None)
        await publish(batch(stored([2], TOKENS[4:])))
        await until(lambda: matched(directory, [SECOND]) == 1)
        assert matched(directory, [FIRST]) == 0


def ports_from(base):
    return {"base_kv_events_port": base, "base_metrics_port": base + 2}


async def test_workers_publish_in_dynamos_format():
    base, image, context = free_ports(4), make_image("a", 4, 20), zmq.asyncio.Context()
    try:
        async with scripted_cluster(**ports_from(base)) as cluster:
            events, loads = context.socket(zmq.SUB), context.socket(zmq.SUB)
            for subscriber, port in [(events, base), (loads, base + 2)]:
                subscriber.connect(f"tcp://127.0.0.1:{port}")
                subscriber.subscribe(b"")
            assert json.loads(await loads.recv()) == {"num_waiting_reqs": 0, "kv_cache_usage": 0}
            events.subscribe(wire.SNAPSHOT_TOPIC)  # its answer shows that the subscription has arrived
            assert (await events.recv_multipart())[:2] == [b"", bytes(8)]
            await tokens_of(cluster.submit(make_request(range(70), media=[image]), {image.digest: {}}))
            topic, number, payload = await events.recv_multipart()
    finally:
        context.destroy(linger=0)
    _, (first, second), rank = msgspec.msgpack.decode(payload)
    assert (topic, int.from_bytes(number), rank) == (b"", 1, 0)
    media = [{"mm_objects": [{"mm_hash": 0xAAAAAAAAAAAAAAAA, "offsets": [[4, 20]]}]}]
    assert first == stored(first["block_hashes"], [*range(32)], block_size=32, block_mm_infos=media)
    parent = first["block_hashes"][0]
    assert second == stored(second["block_hashes"], [*range(32, 64)], block_size=32, parent_block_hash=parent)


async def test_a_restarted_router_rebuilds_its_state_and_skips_a_lost_worker(tmp_path):
    ports = ports_from(free_ports(4))
    async with scripted_cluster(tmp_path, num_workers=2, **ports) as cluster:
        requests = [make_request([n] * 128) for n in range(2)]
        for request in requests:
            await tokens_of(cluster.submit(request, {}))
        hashes = [request_hashes(request, 32) for request in requests]
        for _ in range(2):
            async with following(directory := Directory(2, 32), RouterSettings(**ports)):
                await until(lambda: directory.num_blocks == 8)
                assert [directory.choose(each, 128) for each in hashes] == [(0, 1, 4), (1, 1, 4)]

        async with following(directory := Directory(2, 32), RouterSettings(**ports)):
            await until(lambda: directory.num_blocks == 8)
            (tmp_path / "refusal").write_text("Not yet.")
            os.kill(cluster.workers()[0].pid, signal.SIGKILL)
            await until(lambda: {directory.choose(hashes[0], 128) for _ in range(50)} == {(1, 0, 0)})
            (tmp_path / "refusal").unlink()
            await until(lambda: directory.choose([], 1).worker_id == 0)
            assert directory.num_blocks == 4
            await tokens_of(cluster.submit(requests[0], {}))
            await until(lambda: directory.num_blocks == 8)


@pytest.mark.parametrize("name", ["cache_salt", "adapters", "media"])
async def test_published_blocks_keep_salts_adapters_and_images_apart(name):
    values = {"cache_salt": "ab", "adapters": [(AdapterUse(each, 1.0),) for each in "ab"]}
    one, other = values.get(name, [[make_image(each)] for each in "ab"])
    async with scripted_cluster(router_port=1) as cluster:  # only `serve` opens that port
        tensors = {make_image("a").digest: {"pixels": np.ones(1)}}
        await tokens_of(cluster.submit(make_request(range(64), **{name: one}), tensors))
        requests = [make_request(range(64), **fields) for fields in ({name: one}, {name: other}, {})]
        assert [matched(cluster.publisher.directory, request_hashes(each, 32)) for each in requests] == [2, 0, 0]


async def test_dynamo_debug_dumps_each_requests_hashes(monkeypatch, capsys):
    monkeypatch.setenv("DYNAMO_DEBUG", "1")
    async with scripted_cluster() as cluster:
        await tokens_of(cluster.submit(make_request(range(40)), {}))
    line = json.loads(capsys.readouterr().err)
    assert (line["local_hashes"], line["num_tokens"], line["worker_id"]) == ([local_hash(range(32))], 40, 0)


async def test_a_port_that_is_taken_or_out_of_range_is_named():
    base = free_ports(1)
    with pytest.raises(StartupError, match=f"Port {base} .*--base-metrics-port"):
        async with scripted_cluster(base_kv_events_port=base, base_metrics_port=base):
            pass
    with pytest.raises(StartupError, match="--base-kv-events-port"):
        ClusterSettings(num_workers=2, base_kv_events_port=65535)
