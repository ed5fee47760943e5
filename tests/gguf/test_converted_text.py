"""Files from llama.cpp's own converter and quantizer, against transformers on the values that they hold."""

import numpy as np
import pytest

from tests.driving import answer
from tests.gguf.files import write_held_weights
from tests.gguf.llama_cpp import conversion, needs_programs, quantize, run_scripts
from tests.gguf.test_models import errors_of
from tests.gguf.tiny import PROMPT
from tests.models.image_families import make_engine, noise, reference_inputs
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.recorded import ask
from tests.prompts.factories import ONE_TILE, chat, make_builder, user

pytestmark = [needs_programs, pytest.mark.slow]

KINDS = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K_M",
    "Q4_K_M",
    "Q5_K_M",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "IQ3_S",
]
NAMES = ["llama", "llama_biased", "qwen2", "qwen3", "qwen3_moe"]
CASES = [*((name, "Q4_K_M") for name in NAMES[1:]), ("qwen3_moe", "MXFP4_MOE")]


@pytest.fixture(scope="module")
def converted(text_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    jobs = [conversion(text_checkpoint(name), folder / f"{name}.gguf", outtype="bf16") for name in NAMES]
    options = "--split-max-tensors", 7, "--no-tensor-first-split", "--fuse-qkv"
    run_scripts(*jobs, conversion(text_checkpoint("qwen3_moe"), folder / "split.gguf", *options, outtype="bf16"))
    return folder


@pytest.mark.parametrize(("name", "kind"), [*CASES, *(("llama", kind) for kind in KINDS)])
def test_a_quantized_file_matches_transformers(text_checkpoint, converted, tmp_path, name, kind):
    path = quantize(converted / f"{name}.gguf", tmp_path / "model.gguf", kind)
    held = write_held_weights(text_checkpoint(name), [path], tmp_path / "held")
    assert errors_of(path, held, dtype="float32").max() < EXACT
    assert np.median(errors_of(path, held)) < 0.05


def test_a_fused_and_split_file_gives_the_same_bits(converted):
    (first,) = converted.glob("split-00001-*")
    assert answer(make_engine(first), PROMPT) == answer(make_engine(converted / "qwen3_moe.gguf"), PROMPT)


def test_smollm2_matches_transformers(smollm2, tmp_path):
    run_scripts(conversion(smollm2, tmp_path / "whole.gguf", outtype="f16"))
    path = quantize(tmp_path / "whole.gguf", tmp_path / "model.gguf", "Q4_K_M")
    messages = user("What is the capital of France?")
    prepared = chat(make_builder(path), messages)
    assert prepared.prompt.token_ids == chat(make_builder(smollm2), messages).prompt.token_ids
    ids, held = prepared.prompt.token_ids, write_held_weights(smollm2, [path], tmp_path / "held")
    got = ask(make_engine(path, dtype="float32"), prepared, prompt_logprobs=5)
    assert errors(got, ids, reference_logprobs(held, ids + got.token_ids)).max() < EXACT
    packed = ask(make_engine(path), prepared, max_tokens=20, ignore_eos=False)
    assert "Paris" in make_builder(path).backend.decode(packed.token_ids) and packed.finish_reason == "stop"


def test_smolvlm_matches_transformers(smolvlm, tmp_path):
    paths = tmp_path / "model.gguf", tmp_path / "mmproj.gguf"
    run_scripts(
        conversion(smolvlm, paths[0], outtype="q8_0"), conversion(smolvlm, paths[1], "--mmproj", outtype="q8_0")
    )
    picture, builder = noise(700, 300), make_builder(paths[0], trusted=True)
    messages = user({"type": "image", "image": picture}, "What is this?")
    tiled = reference_inputs(smolvlm, picture, "What is this?")
    assert chat(builder, messages).prompt.token_ids == tiled["input_ids"][0].tolist()
    inputs = reference_inputs(smolvlm, picture, "What is this?", **ONE_TILE)
    ids = inputs.pop("input_ids")[0].tolist()
    prepared = chat(builder, messages, mm_processor_kwargs=ONE_TILE)
    got = ask(make_engine(paths[0], dtype="float32"), prepared, max_tokens=1, prompt_logprobs=5)
    expected = reference_logprobs(write_held_weights(smolvlm, paths, tmp_path / "held"), ids, **inputs)
    assert errors(got, ids, [*expected, None]).max() < EXACT
