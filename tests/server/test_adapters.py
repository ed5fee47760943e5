"""Adapters through the entry points: by name on a server of two workers, and by LoRARequest offline."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.models.adapters import small_checkpoint, text_adapter
from tests.server.servers import serving, user, warmed
from whimbrel import LLM, LoRARequest, SamplingParams, WhimbrelError

PROMPT = list(range(300, 370))
GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)


def template(mark):
    turns = "{% for message in messages %}" + mark + " {{ message.role }}: {{ message.content }}{{ eos_token }}"
    return turns + "{% endfor %}{% if add_generation_prompt %}" + mark + " assistant:{% endif %}"


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return tiny_checkpoint("llama")


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    folders = {name: text_adapter(model, tmp_path_factory.mktemp(name), seed) for seed, name in enumerate("ab")}
    (folders["b"] / "chat_template.jinja").write_text(template("B"))
    return folders


@pytest.fixture(scope="module")
def named(model, folders, tmp_path_factory):
    prompt = tmp_path_factory.mktemp("prompt") / "prompt.txt"
    prompt.write_text("You are a wading bird. " * 12, "utf-16")
    flags = ["--served-model-name", "base", "--system-prompt-file", prompt, "--api-key", "none"]
    flags += ["--num-workers", 2, "--router-policy", "round-robin", "--hang-timeout", 2]
    with serving(
        warmed(model), *flags, "--lora-modules", *(f"{name}={path}" for name, path in folders.items())
    ) as running:
        running.http.headers["authorization"] = "Bearer none"
        yield running


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model) as loaded:
        yield loaded


def served(server, **more):
    choice = server.choice(prompt=PROMPT, temperature=0, max_tokens=5, ignore_eos=True, logprobs=0, **more)
    return choice["logprobs"]["token_logprobs"]


def logprobs(result):
    output = result.outputs[0]
    return [table[token_id].logprob for token_id, table in zip(output.token_ids, output.logprobs, strict=True)]


def offline(llm, folder, prompt=PROMPT):
    return logprobs(llm.generate(prompt, GREEDY, False, lora_request=folder and LoRARequest("x", 1, folder))[0])


def test_every_worker_has_the_system_prompt_computed_for_every_name(named):
    for name in ("base", "a", "b"):
        responses = [named.post(model=name, messages=user("Hi"), max_tokens=1) for _ in range(2)]
        assert {response.headers["x-whimbrel-worker"] for response in responses} == {"0", "1"}
        assert all(response.json()["timings"]["cache_n"] >= 64 for response in responses)
        assert responses[0].json()["model"] == name


def test_adapters_are_models_and_an_unknown_name_is_not_found(named):
    assert [(card.id, card.parent) for card in named.client.models.list()] == [
        ("base", None),
        ("a", "base"),
        ("b", "base"),
    ]
    assert named.post(prompt="a", model="c").status_code == 404
    assert named.ask(prompt="a", max_tokens=1)["model"] == "base"


def test_one_adapter_never_gets_another_s_kv(named):
    asked = [{"model": "base"}, {"model": "a"}, {"model": "b"}, {"lora": [{"id": 1, "scale": 0.5}]}]
    cold = [served(named, **each, cache_salt=str(each)) for each in asked]
    assert len(set(map(tuple, cold))) == 4
    assert [served(named, **each) for each in asked for _ in range(2)] == [each for each in cold for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: served(named, **each), asked)) == cold


def test_a_name_an_id_and_a_lora_request_reach_the_same_adapter(named, llm, folders):
    assert served(named, model="b") == served(named, lora=[{"id": 1, "scale": 1}]) == offline(llm, folders["b"])
    assert served(named, model="b", lora=[{"id": 1, "scale": 0}]) == offline(llm, None)


@pytest.mark.parametrize(
    "entries",
    [{}, [0], [{"id": 2, "scale": 1}], [{"id": -1, "scale": 1}], [{"id": True, "scale": 1}], [{"id": 0}],
     [{"id": 0, "scale": 1e9}], [{"id": 0, "scale": "1"}], [{"id": 0, "scale": 1}, {"id": 0, "scale": 2}]],
)  # fmt: skip
def test_bad_scales_are_refused_and_change_nothing(named, entries):
    assert named.post(prompt="a", lora=entries).status_code == 400
    assert named.http.post("/lora-adapters", json=entries).status_code == 400
    assert [adapter["scale"] for adapter in named.http.get("/lora-adapters").json()] == [0, 0]


def test_a_request_keeps_its_adapter_when_its_worker_is_lost(named):
    asked = {"model": "a", "prompt": PROMPT, "temperature": 0, "max_tokens": 40, "ignore_eos": True}
    expected, workers = named.choice(**asked), named.http.get("/health").json()["workers"]
    os.kill(workers[0]["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(named.choice, **asked) for _ in range(2)]  # one for each worker
        assert [answer.result() for answer in answers] == [expected] * 2
    assert 'whimbrel:failovers_total{model_name="base"} 1.0' in named.http.get("/metrics").text


def test_each_prompt_of_a_batch_may_have_its_own_adapter(llm, folders):
    requests = [LoRARequest("a", 1, folders["a"]), None, LoRARequest("b", 2, str(folders["b"]))]
    results = llm.generate([PROMPT] * 3, GREEDY, False, lora_request=requests)
    assert list(map(logprobs, results)) == [offline(llm, folder) for folder in (folders["a"], None, folders["b"])]


def test_a_chat_is_written_with_the_template_of_its_adapter(named, llm):
    def prompt(**more):
        ids = named.ask(messages=user("Hi"), max_tokens=1, return_token_ids=True, **more)["choices"][0][
            "prompt_token_ids"
        ]
        return llm.get_tokenizer().decode(ids)

    assert prompt(model="base") == prompt(model="a") == prompt(model="b", lora=[{"id": 1, "scale": 0}])
    assert prompt(model="b") == prompt(model="a", lora=[{"id": 1, "scale": 0.5}])
    assert prompt(model="b").endswith("B user: Hi<|im_end|>B assistant:")


def test_an_adapter_s_tokenizer_names_the_end_of_its_turns_and_must_fit_the_model(llm, model, folders, tmp_path):
    def chat(**sampling):
        params = SamplingParams(temperature=0, max_tokens=3, logit_bias={end_id: 100}, **sampling)
        return llm.chat(user("Hi"), params, False, lora_request=LoRARequest("x", 1, tmp_path))[0]

    def write(mark, eos_token):
        (tmp_path / "tokenizer_config.json").write_text(
            json.dumps({"eos_token": eos_token, "chat_template": template(mark)})
        )

    shutil.copytree(folders["a"], tmp_path, dirs_exist_ok=True)
    shutil.copy(model / "tokenizer.json", tmp_path)
    end_id = llm.get_tokenizer().convert_tokens_to_ids("<file_sep>")
    for mark in "XY":  # the same weights, and an edited template
        write(mark, "<file_sep>")
        result = chat()
        assert result.prompt == f"{mark} user: Hi<file_sep>{mark} assistant:"
        assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([end_id], "stop")
    assert len(chat(ignore_eos=True).outputs[0].token_ids) == 3
    write("Z", "<|new_end|>")
    with pytest.raises(WhimbrelError, match=r"tokenizer lacks \(<\|new_end\|>\)"):
        chat()


def test_adapters_with_different_templates_cannot_share_a_chat(model, folders, tmp_path):
    shutil.copytree(folders["a"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(template("A"))
    other = LoRARequest("other", 1, tmp_path)
    with LLM(model, lora=folders["b"]) as llm:
        with pytest.raises(WhimbrelError, match=r"other.* have different chat templates"):
            llm.chat(user("Hi"), GREEDY, False, lora_request=other)
        assert offline(llm, tmp_path)
    with LLM(model, lora=folders["b"], chat_template=tmp_path / "chat_template.jinja") as llm:
        assert llm.chat(user("Hi"), GREEDY, False)[0].prompt.startswith("A user")


def test_an_unusable_adapter_fails_its_call_alone(llm, folders, tmp_path, tmp_path_factory):
    before = offline(llm, folders["a"])
    of_another_model = text_adapter(small_checkpoint(tmp_path_factory, "qwen3"), tmp_path / "other")
    for folder, words in ((tmp_path, "adapter_config.json"), (of_another_model, "_proj")):
        with pytest.raises(WhimbrelError, match=words):
            offline(llm, folder)
    with pytest.raises(WhimbrelError, match="one each"):
        llm.generate([PROMPT], lora_request=[None, None])
    assert offline(llm, folders["a"]) == before


def test_new_weights_under_an_old_name_find_nothing_of_the_old_ones_cached(tmp_path, tmp_path_factory):
    gemma, picture = small_checkpoint(tmp_path_factory, "gemma4_e_series"), Image.new("RGB", (30, 20), "teal")
    prompt = {"prompt": "<|image|>What is this?", "multi_modal_data": {"image": picture}}
    with LLM(gemma) as llm:
        old = offline(llm, text_adapter(gemma, tmp_path / "live", seed=1), prompt)
        shutil.copytree(tmp_path / "live", tmp_path / "old")
        new = offline(llm, text_adapter(gemma, tmp_path / "live", seed=2), prompt)
        assert old != new == offline(llm, tmp_path / "live", prompt | {"cache_salt": "cold"})
        assert offline(llm, tmp_path / "old", prompt) == old
