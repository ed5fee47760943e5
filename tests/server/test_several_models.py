"""Several models on one port."""

import asyncio
import gc
import os
import re
import shutil
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.servers import launched, serving, user, wait_for, warmed
from whimbrel import SocketClient
from whimbrel.core.settings import EngineSettings
from whimbrel.server.lifecycle import Server
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.settings import ModelSettings, ModelSpec, ServerSettings

GREEDY = {"prompt": "The tide", "max_tokens": 6, "temperature": 0, "logprobs": 1}
ENDLESS = {"prompt": [5], "max_tokens": 2000, "n": 64, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tiny_checkpoint, tmp_path_factory):
    made = tmp_path_factory.mktemp("several")
    for name in ("llama", "qwen2", "qwen3"):
        (made / name).symlink_to(warmed(tiny_checkpoint(name)))
    shutil.copytree(made / "llama", made / "broken")
    os.truncate(made / "broken/model.safetensors", 100_000)
    return made


@pytest.fixture(scope="module")
def several(folder):
    (folder / "models.toml").write_text(
        """
        max-loaded-models = 2
        max-model-len = 4096
        max-num-seqs = 4
        socket-port = 0
        [models.a]
        model = "llama"
        served-model-name = "alias"
        [models.b]
        model = "qwen2"
        max-model-len = 2010
        [models.c]
        model = "qwen3"
        idle-timeout = 0.2
        [models.broken]
        [models.short]
        model = "broken"
        [models.absent]
        model = "./absent"
        """
    )
    with serving("--config", folder / "models.toml") as server:
        server.first_listing = server.http.get("/v1/models").json()["data"]
        yield server


def models(server):
    return {model["name"]: model for model in server.http.get("/health").json()["models"]}


def logprobs(server, model):
    return server.choice(model=model, **GREEDY)["logprobs"]["token_logprobs"]


def num_running(server, model):
    return sum(worker["load"]["num_running"] for worker in models(server)[model]["workers"] if worker["load"])


def test_models_are_listed_before_any_is_loaded(several):
    listed = [(each["id"], each["state"], each["max_model_len"], each["tasks"]) for each in several.first_listing]
    assert listed[:3] == [
        ("a", "unloaded", 2048, ["generate"]),
        ("alias", "unloaded", 2048, ["generate"]),
        ("b", "unloaded", 2010, ["generate"]),
    ]
    assert listed[-1] == ("absent", "failed", None, [])
    assert several.first_listing[0]["size_bytes"] > 10**6


def test_the_name_chooses_and_without_one_it_is_the_first(several):
    assert logprobs(several, "a") == logprobs(several, "alias") == logprobs(several, None) != logprobs(several, "b")
    reply = several.client.chat.completions.create(model="b", messages=user("Hi"), max_tokens=1)
    assert reply.model == "b"
    assert several.http.post("/tokenize", json={"model": "b", "messages": user("Hi")}).json()["max_model_len"] == 2010
    assert several.http.get("/health?model=b").json()["context_tokens"] == 2010


def test_an_unknown_name_gets_the_known_ones(several):
    with pytest.raises(openai.NotFoundError, match="a, alias, b, c, broken, short, absent"):
        several.client.chat.completions.create(model="d", messages=user("Hi"))
    assert several.http.get("/props?model=d").status_code == 404


@pytest.mark.parametrize(("name", "cause"), [("broken", "model.safetensors"), ("absent", "absent")])
def test_a_model_that_fails_to_load_harms_no_other(several, name, cause):
    before = logprobs(several, "a")
    response = several.post(model=name, prompt="x")
    assert response.status_code == 503
    assert cause in response.json()["error"]["message"].removeprefix(f"The model {name}")
    assert models(several)[name]["state"] == "failed"
    assert several.http.get(f"/health?model={name}").status_code == 503
    assert several.http.get("/health").status_code == 200
    assert logprobs(several, "a") == before


def test_a_request_that_must_fail_pushes_no_model_out(several):
    wait_for(lambda: models(several)["c"]["state"] == "unloaded")
    assert logprobs(several, "a") != logprobs(several, "b")
    for path in ("/v1/embeddings", "/v1/rerank", "/api/embed"):
        response = several.http.post(path, json={"model": "c", "input": "x", "query": "x", "documents": ["y"]})
        assert (response.status_code, "c generates text" in response.text) == (400, True)
    assert several.post(model="short", prompt="x").status_code == 503
    assert "tools" in several.http.post("/api/show", json={"model": "c"}).json()["capabilities"]
    assert [models(several)[name]["state"] for name in "abc"] == ["loaded", "loaded", "unloaded"]


def test_an_idle_model_is_unloaded_and_comes_back_with_the_same_bits(several):
    with several.send_only(model="c", **ENDLESS):
        wait_for(lambda: num_running(several, "c"))
        first = models(several)["c"]["workers"][0]["pid"]
    wait_for(lambda: models(several)["c"]["state"] == "unloaded" and not psutil.pid_exists(first))
    before = logprobs(several, "c")
    wait_for(lambda: models(several)["c"]["state"] == "unloaded")
    assert logprobs(several, "c") == before


def test_busy_models_take_turns_and_keep_their_places_until_they_are_done(several):
    alone = logprobs(several, "a")
    wait_for(lambda: models(several)["c"]["state"] == "unloaded")
    with ThreadPoolExecutor() as pool, several.send_only(model="a", **ENDLESS):
        with several.send_only(model="b", **ENDLESS):
            wait_for(lambda: num_running(several, "a") and num_running(several, "b"))
            assert logprobs(several, "a") == alone
            several.ask(model="b", **GREEDY)
            os.kill(models(several)["b"]["workers"][0]["pid"], signal.SIGKILL)  # in its turn, as likely as not
            several.ask(model="b", **GREEDY)
            assert logprobs(several, "a") == alone
            third = pool.submit(logprobs, several, "c")
            wait_for(lambda: models(several)["c"]["state"] == "loading")
            assert [models(several)[name]["state"] for name in "ab"] == ["loaded", "loaded"]
            assert not third.done()
        assert third.result()
        assert num_running(several, "a")
        assert models(several)["b"]["state"] == "unloaded"


def test_metrics_tell_models_apart(several):
    def finished():
        families = list(text_string_to_metric_families(several.http.get("/metrics").text))
        assert len(families) == len({family.name for family in families})
        samples = [each for family in families for each in family.samples if each.name.endswith("tokens_count")]
        return {each.labels["model_name"]: each.value for each in samples}

    before = finished()
    logprobs(several, "b")
    assert wait_for(lambda: finished() == before | {"b": before["b"] + 1})
    assert 'whimbrel:model_loaded{model_name="b"} 1.0' in several.http.get("/metrics").text


def test_a_socket_frame_may_name_its_model(several):
    port = int(re.search(r"Socket +tcp://127.0.0.1:(\d+)", several.log)[1])
    data = {"conversation": user("Hi"), "generation_config": {"do_sample": False, "max_new_tokens": 4}}
    with SocketClient("127.0.0.1", port) as client:
        default, first, second = ("".join(client.submit(data | {"model": name})) for name in (None, "a", "b"))
    assert default == first != second


def test_models_that_do_not_fit_together_serve_everyone_in_turn(folder):
    with serving("llama", "qwen2", "--max-loaded-size", "15MB", cwd=folder) as server, ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda name: logprobs(server, name), ["llama", "qwen2"] * 3))
        assert answers == answers[:2] * 3
        assert sorted(model["state"] for model in models(server).values()) == ["loaded", "unloaded"]


def test_a_server_with_no_model_to_serve_does_not_start(tmp_path):
    with launched("./x", "./y", "--port", 0, cwd=tmp_path) as server:
        assert server.process.wait() == 1
        assert "No model can be served" in server.log


def test_a_model_that_was_loaded_at_the_start_is_freed_when_it_is_unloaded(folder):
    async def run():
        spec = ModelSpec(ModelSettings(model=str(folder / "llama"), idle_timeout=60), EngineSettings(threads=1))
        registry = ModelRegistry(ServerSettings(), [spec])
        try:
            await Server(registry, None, None, lambda: None)._load()
            instance = registry.models[0].instance
            parts = [weakref.ref(each) for each in (instance.served, instance.served.prompts, instance.served.cluster)]
            instance.retire("the test is over")
            await instance.has_ended.wait()
            await asyncio.sleep(0)
            gc.collect()
            return [part() for part in parts]
        finally:
            gc.unfreeze()
            await registry.close()

    assert asyncio.run(run()) == [None] * 3
