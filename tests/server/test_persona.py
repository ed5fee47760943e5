"""A fine-tuned Gemma 4, started by the persona server's variables alone."""

import hashlib
import json
import os
import re

import pytest
from PIL import Image

from tests.models.adapters import small_checkpoint, text_adapter
from tests.models.gemma4_checkpoints import TEMPLATE
from tests.prompts.factories import clip, numbered_frames, part, recording, tone
from tests.server.servers import launched, user
from tests.server.socket.plain_client import PlainClient
from tests.server.terminal import chat_in_a_terminal

PROMPT = "You are Numenius, a wading bird.\nSpeak of mudflats, of crabs, and of the long flight south.\nBe brief."
PROMPT_FILE = f"\ufeff{PROMPT}\n\n".replace("\n", "\r\n").encode()
THINKING = "{{- 'think' if enable_thinking is not defined or enable_thinking }}"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return small_checkpoint(tmp_path_factory, "gemma4_e_series")


@pytest.fixture(scope="module")
def home(gemma, tmp_path_factory):
    folder = tmp_path_factory.mktemp("persona")
    (folder / "system_prompt.md").write_bytes(PROMPT_FILE)
    (folder / "template.jinja").write_bytes((TEMPLATE + THINKING).replace("\n", "\r\n").encode("utf-16"))
    (folder / "state.json").write_text("of an earlier run")
    text_adapter(gemma, folder / "adapter")
    return folder


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("t")


@pytest.fixture(scope="module")
def persona(gemma, home, temporary):
    variables = {"MODEL_DIR": gemma, "ADAPTER_DIR": "adapter", "TEMPLATE_PATH": "template.jinja", "PORT": 0}
    variables |= {"STATE_PATH": "state.json", "OFFLOAD_DIR": "offload", "ATTN_IMPLEMENTATION": "sdpa"}
    environment = os.environ | {f"GEMMA4_{name}": str(value) for name, value in variables.items()}
    with launched("--socket-port", 0, cwd=home, env=environment | {"TMPDIR": str(temporary)}) as server:
        server.wait_until_ready()
        server.first_reply = server.ask(messages=user("Who are you?"), model="anything", max_tokens=1)
        yield server
    assert json.loads((home / "state.json").read_text())["status"] == "stopped"


def prompt_text(server, messages, **more):
    ids = server.choice(messages=messages, max_tokens=1, return_token_ids=True, **more)["prompt_token_ids"]
    return server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]


def scores(server, **more):
    choice = server.choice(messages=user("Hello"), max_tokens=6, ignore_eos=True, logprobs=True, **more)
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_the_first_user_finds_the_system_prompt_computed(persona, gemma):
    reply = persona.first_reply
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == reply["timings"]["cache_n"] >= 64
    digest = hashlib.sha256(PROMPT_FILE).hexdigest().upper()
    assert (reply["model"], reply["system_prompt"]) == (gemma.name, {"default_injected": True, "sha256": digest})


def test_health_the_state_file_and_props_tell_the_whole_state(persona, gemma, home):
    health, saved = persona.http.get("/health").json(), json.loads((home / "state.json").read_text())
    for state in (health, saved):  # the file has the workers' load of the moment when it was written
        for worker in (*state["workers"], *state["models"][0]["workers"]):
            worker["load"] = None
    assert health == saved
    expected = {
        "status": "ok",
        "model": gemma.name,
        "modalities": ["text", "image", "audio", "video"],
        "context_tokens": 4096,
        "default_system_prompt": True,
        "system_prompt_file": "system_prompt.md",
        "system_prompt_bytes": len(PROMPT_FILE),
        "system_prompt_chars": len(PROMPT),
        "system_prompt_lines": 3,
        "image_max_soft_tokens": 1120,
        "lora_scale": 0.45,
        "adapter_tensor_count": 2 * health["lora_modules"],
        "adapter_nonzero_tensors": 2 * health["lora_modules"],
    }
    assert {name: health[name] for name in expected} == expected
    assert health["lora_modules"] > 30
    props = persona.http.get("/props").json()
    assert (props["model_alias"], props["modalities"]) == (gemma.name, health["modalities"])
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert persona.http.get("/lora-adapters").json() == [{"id": 0, "scale": 0.45, "path": str(home / "adapter")}]


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (None, PROMPT),
        ("Rhyme.", f"{PROMPT}\n\n---\n\nRhyme."),
        ([{"type": "text", "text": "Rhyme."}], f"{PROMPT}Rhyme."),
    ],
)
def test_the_system_prompt_goes_before_the_request_s_own(persona, own, expected):
    messages = [{"role": "system", "content": own}] * bool(own) + user("Hi")
    assert (
        prompt_text(persona, messages)
        == f"<bos><|turn>system\n{expected}<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\n"
    )


def test_a_request_can_do_without_the_system_prompt(persona):
    assert "system" not in prompt_text(persona, user("Hi"), use_default_system_prompt=False)
    reply = persona.ask(messages=user("Hi"), max_tokens=1, use_default_system_prompt=False)
    assert reply["system_prompt"] == {"default_injected": False, "sha256": None}


@pytest.mark.parametrize("value", ["false", 0, None])
def test_only_a_boolean_switches_the_system_prompt(persona, value):
    assert persona.post(messages=user("Hi"), use_default_system_prompt=value).status_code == 400


def test_an_error_counts_messages_as_the_client_does(persona):
    error = persona.post(messages=[*user("Hi"), {"role": "bird"}]).json()["error"]
    assert (error["param"], error["message"].split()[0]) == ("messages[1].role",) * 2


def test_thinking_is_off_unless_asked_for(persona):
    asked = [{}, {"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}]
    assert [prompt_text(persona, user("Hi"), **each).endswith("think") for each in asked] == [False, True, True]


def test_a_request_is_greedy_for_256_tokens_and_must_fit_the_context(persona):
    reply = persona.ask(messages=user("Hi"), ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 256
    assert reply["choices"] == persona.ask(messages=user("Hi"), ignore_eos=True, top_k=1, temperature=1)["choices"]
    room = 4096 - reply["usage"]["prompt_tokens"]
    assert persona.post(messages=user("Hi"), max_tokens=room + 1).status_code == 400
    assert persona.post(messages=user("Hi"), max_tokens=room, logit_bias={1: 100}).status_code == 200


def test_scales_come_from_the_request_or_else_the_server(persona, home):
    at_default, doubled, off = (
        scores(persona),
        scores(persona, lora=[{"id": 0, "scale": 0.9}]),
        scores(persona, lora=[]),
    )
    assert at_default == scores(persona, lora=[{"id": 0, "scale": 0.45}]) != doubled != off != at_default
    try:
        for entries, expected in (([], off), ([{"id": 0, "scale": 0.9}], doubled)):
            assert persona.http.post("/lora-adapters", json=entries).json() == {"success": True}
            assert scores(persona) == expected
        assert json.loads((home / "state.json").read_text())["lora_scale"] == 0.9
    finally:
        persona.http.post("/lora-adapters", json=[{"id": 0, "scale": 0.45}])


def test_clients_may_name_files_in_the_working_and_temporary_folders_only(persona, home, temporary, tmp_path):
    assert f"{home} and {temporary}" in persona.log
    for folder in (home, temporary, tmp_path):
        Image.new("RGB", (30, 20), "teal").save(folder / "sea.png")

    def post(url):
        part = {"type": "image_url", "image_url": {"url": str(url), "detail": "low"}}
        return persona.post(messages=user([part]), max_tokens=1).status_code

    assert list(map(post, ["sea.png", temporary / "sea.png", tmp_path / "sea.png"])) == [200, 200, 400]


def test_the_socket_port_gives_what_http_does(persona, home):
    frames = [Image.new("RGB", (30, 20), colour) for colour in ("red", "blue", "green")]
    frames[0].save(home / "red.png")
    frames[0].save(home / "clip.gif", save_all=True, append_images=frames[1:], duration=1000)
    socket_parts = [
        {"type": "image", "image": {"image_path": str(home / "red.png")}},
        {"type": "video", "video": {"video_path": "clip.gif", "max_frames": 2}},
    ]
    http_parts = [
        {"type": "image_url", "image_url": {"url": "red.png"}},
        {"type": "video_url", "video_url": {"url": "clip.gif", "fps": 1, "max_frames": 2}},
    ]
    with PlainClient(int(re.search(r"Socket +tcp://127.0.0.1:(\d+)", persona.log)[1])) as client:
        text = client.ask(user(socket_parts), max_new_tokens=24, min_new_tokens=24)
    reply = persona.ask(messages=user(http_parts), max_tokens=24, min_tokens=24)
    assert text == reply["choices"][0]["message"]["content"] != ""
    assert reply["timings"]["prompt_n"] <= 32


def test_sound_and_video_that_are_dropped_on_the_terminal_get_the_answers_of_http(persona, tmp_path):
    media = {"audio": recording(tone(16000, 0.3), 16000), "video": clip(numbered_frames(3), fps=1)}
    expected = []
    for modality, content in media.items():
        (tmp_path / f"my {modality}").write_bytes(content)
        messages = user([part(content, modality), {"type": "text", "text": "What?"}])
        expected.append(persona.choice(messages=messages, max_tokens=12)["message"]["content"].lstrip(" ") + "\n")
    lines = [f"/audio '{tmp_path}/my audio' ", "What?", "/clear", f"/video {tmp_path}/my\\ video", "What?"]
    _, answers = chat_in_a_terminal(["--url", persona.client.base_url, "--max-tokens", 12], lines, is_piped=True)
    assert answers == "".join(expected)
    assert len({*expected, persona.choice(messages=user("What?"), max_tokens=12)["message"]["content"] + "\n"}) == 3
