"""Whole models from GGUF files and quantized safetensors, against transformers on the values that the files hold."""

import numpy as np
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

pytest.importorskip("gguf")
pytest.importorskip("compressed_tensors")

from tests.checkpoints import seed_weights
from tests.cuda.devices import NARROW, hurry_interpreter, slow_without_gpu
from tests.driving import answer, make_engine
from tests.gguf import tiny
from tests.gguf.files import write_gguf, write_held_weights
from tests.models.oracle import errors, reference_logprobs
from tests.models.test_quantized import MODEL, QUANTIZERS, write_quantized
from tests.ops.quantized import PACKED
from whimbrel.ops.cuda.weights import Weight

pytestmark = slow_without_gpu

PROMPT = tiny.PROMPT[:12]


@pytest.fixture
def assert_matches(monkeypatch):
    hurry_interpreter(monkeypatch)
    loaded, load = [], Weight.load
    monkeypatch.setattr(Weight, "load", lambda weight, *args: (loaded.append(weight), load(weight, *args)))

    def check(quantized, floats):
        engine = make_engine(quantized, device="cuda", dtype=NARROW, max_num_batched_tokens=16)
        got = answer(engine, PROMPT, max_tokens=2, prompt_logprobs=5)
        assert np.median(errors(got, PROMPT, reference_logprobs(floats, PROMPT + got.token_ids))) < 0.05
        dense = [weight for weight in loaded if weight.num_matrices == 1 and weight.sources[0].quantized]
        assert dense and all(weight.keeps_codes for weight in dense)

    return check


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_gguf_of_every_type_stays_packed_and_matches_transformers(name, tmp_path, assert_matches):
    original = tiny.write_checkpoint(name, tmp_path / "original")
    path = write_gguf(tmp_path / "model.gguf", *tiny.contents(original, *PACKED, "F16", "IQ3_S"))
    assert_matches(path, write_held_weights(original, [path], tmp_path / "held"))


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_quantized_safetensors_stay_packed_and_match_transformers(kind, tmp_path, assert_matches):
    original = tmp_path / "original"
    seed_weights(AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **MODEL))).save_pretrained(original)
    assert_matches(*write_quantized(original, tmp_path, kind))
