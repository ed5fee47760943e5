"""A file alone is enough for each way in."""

import json
import subprocess

import numpy as np
import pytest

from tests.driving import answer
from tests.gguf.files import (
    converted_tensors,
    decoder_keys,
    prefixed,
    text_config,
    vocabulary_keys,
    write_gguf,
)
from tests.gguf.tiny import PROMPT, contents
from tests.models.image_families import make_engine, noise, reference_inputs
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.recorded import ask
from tests.prompts.factories import chat, make_builder
from tests.prompts.factories import user as user_parts
from tests.server.servers import WHIMBREL, serving, user
from whimbrel import LLM, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(text_checkpoint, tmp_path_factory):
    keys, tensors = contents(text_checkpoint("qwen3"), "Q4_K", "Q6_K", "Q8_0", "Q5_0")
    return write_gguf(tmp_path_factory.mktemp("model") / "model.gguf", keys, tensors)


def test_serve_chats_follows_a_schema_and_calls_tools(model):
    with serving(model, "--threads", 1) as server:
        shape = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
        shaped = server.choice(messages=user("Rain?"), response_format=shape, temperature=0, max_tokens=200)
        tools = [{"type": "function", "function": {"name": "report", "parameters": SCHEMA}}]
        chosen = {"type": "function", "function": {"name": "report"}}
        called = server.choice(messages=user("Rain?"), tools=tools, tool_choice=chosen, temperature=0, max_tokens=200)
    assert json.loads(shaped["message"]["content"]).keys() == {"wet"} and shaped["finish_reason"] == "stop"
    (call,) = called["message"]["tool_calls"]
    assert call["function"]["name"] == "report" and json.loads(call["function"]["arguments"]).keys() == {"wet"}


def test_llm_has_the_files_tokenizer_and_template(model):
    with LLM(model, threads=1) as llm:
        (output,) = llm.chat(user("What is it?"), SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)
        tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(user("What is it?"), add_generation_prompt=True, tokenize=False)
    assert text == "<|im_start|>user\nWhat is it?<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.encode(text) == output.prompt_token_ids
    assert tokenizer.eos_token == "<|im_end|>"


def test_run_batch_takes_a_file(model, tmp_path):
    body = {"messages": user("Hello"), "max_tokens": 3, "ignore_eos": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    files = ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    subprocess.run([*WHIMBREL, "run-batch", "--model", model, *files, "--threads", "1"], check=True)
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["usage"]["completion_tokens"] == 3


def test_two_ranks_share_a_file(model):
    def logprobs(**settings):
        engine = make_engine(model, **settings)
        try:
            return np.array([entry.logprob for entry in answer(engine, PROMPT, prompt_logprobs=0).prompt_logprobs])
        finally:
            engine.close()

    exact = logprobs(dtype="float32")
    assert np.abs(logprobs(dtype="float32", tensor_parallel_size=2, threads=2) - exact).max() < EXACT
    assert np.median(np.abs(logprobs(tensor_parallel_size=2, threads=2) - exact)) < 0.05


def test_a_projector_beside_the_model_gives_it_sight(tiny_checkpoint, tmp_path):
    checkpoint = tiny_checkpoint("idefics3")
    tensors = converted_tensors(checkpoint)
    tower = {name: tensors.pop(name) for name in list(tensors) if name.startswith(("v.", "mm."))}
    vision = {"image_size": 512, "patch_size": 16, "embedding_length": 48, "attention.head_count": 2}
    vision |= {"projector.scale_factor": 4, "preproc_image_size": 512, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    keys = {"general.architecture": "clip", "clip.projector_type": "idefics3"} | prefixed("clip.vision", vision)
    text_keys = decoder_keys(text_config(checkpoint)) | vocabulary_keys(checkpoint, "smollm")
    model = write_gguf(tmp_path / "model.gguf", text_keys, tensors)
    write_gguf(tmp_path / "mmproj.gguf", keys, tower)

    picture = noise(90, 60)
    prepared = chat(make_builder(model, trusted=True), user_parts({"type": "image", "image": picture}, "What?"))
    inputs = reference_inputs(checkpoint, picture, "What?", size={"longest_edge": 512})
    ids = inputs.pop("input_ids")[0].tolist()
    assert prepared.prompt.token_ids == ids
    got = ask(make_engine(model, dtype="float32"), prepared, max_tokens=1, prompt_logprobs=5)
    assert errors(got, ids, [*reference_logprobs(checkpoint, ids, **inputs), None]).max() < EXACT

    # Early converters exchanged these two names.
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    swapped = {".".join(other.get(part, part) for part in name.split(".")): each for name, each in tower.items()}
    write_gguf(tmp_path / "mmproj.gguf", keys, swapped)
    assert ask(make_engine(model, dtype="float32"), prepared, max_tokens=1, prompt_logprobs=5) == got
