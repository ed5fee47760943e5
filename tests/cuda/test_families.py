"""Every family, with its towers, against the reference ops. tests/models holds those to transformers."""

from functools import partial

import numpy as np
import pytest

pytest.importorskip("av")

from tests.checkpoints import TINY, seed_weights
from tests.cuda.devices import HAS_GPU, NARROW, hurry_interpreter, slow_without_gpu
from tests.driving import answer, make_engine
from tests.models import (
    recorded,
    text_families,
    tiny_llama4,
    tiny_minicpm,
    tiny_mllama,
    tiny_penguinvl,
    tiny_qwen2_vl,
    tiny_qwen3_vl,
)
from tests.models.adapters import WRITERS
from tests.models.gemma4_checkpoints import write_gemma4
from tests.models.hybrids import HYBRIDS, write_hybrid
from tests.models.oracle import EXACT
from whimbrel.core.request import MediaItem, Prompt

pytestmark = slow_without_gpu


def write_text_model(name, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, values = TINY[name]
    config = AutoConfig.for_model(model_type, **values | {"vocab_size": 300})
    seed_weights(AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(folder)


PICTURE, SOUND = recorded.image(130, 100), recorded.audio(9000)
SMALL_PICTURE = recorded.image(90, 60)
ONE_HYBRID_A_FAMILY = ["qwen3_5_moe", "lfm2_moe", "granite_hybrid", "nemotron_h_latent"]  # the interpreter is slow
# Idefics3 and SmolVLM are one model, and in test_models.py.
FAMILIES = {
    "llama": (partial(write_text_model, "llama"), []),
    "qwen3": (partial(write_text_model, "qwen3_yarn"), []),
    **{name: (partial(text_families.write, name), []) for name in text_families.FAMILIES},
    **{name: (partial(write_hybrid, name), []) for name in (HYBRIDS if HAS_GPU else ONE_HYBRID_A_FAMILY)},
    "qwen2_vl": (partial(tiny_qwen2_vl.write, "qwen2_vl"), [PICTURE]),
    "qwen2_5_vl": (partial(tiny_qwen2_vl.write, "qwen2_5_vl"), [PICTURE]),
    "qwen3_vl_moe": (partial(tiny_qwen3_vl.write, "qwen3_vl_moe"), [PICTURE]),
    **{name: (WRITERS[name], [SMALL_PICTURE]) for name in ("qwen3_5_vision", "gemma3_vision", "mistral3", "lfm2_vl")},
    "gemma4_e_series": (partial(write_gemma4, "e_series"), [PICTURE, SOUND]),
    "gemma4_moe": (partial(write_gemma4, "moe"), [PICTURE]),
    "gemma4_unified": (partial(write_gemma4, "unified"), [PICTURE, SOUND]),
    "llama4": (partial(tiny_llama4.write, "scout"), [PICTURE]),
    "mllama": (tiny_mllama.write, [PICTURE]),
    "minicpmv": (partial(tiny_minicpm.write, "v4.5"), [PICTURE]),
    "minicpmo": (partial(tiny_minicpm.write, "o2.6"), [PICTURE, SOUND]),
    "penguinvl": (tiny_penguinvl.write, [PICTURE]),
}


@pytest.mark.parametrize("dtype", ["float32", NARROW])
@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_match_the_reference(name, dtype, tmp_path, monkeypatch):
    hurry_interpreter(monkeypatch)
    write, media = FAMILIES[name]
    write(tmp_path)
    prompt, tensors = Prompt(list(range(3, 120))), None
    if media:
        prepared = recorded.prepare(tmp_path, recorded.chat(*media))
        prompt, tensors = prepared.prompt, prepared.tensors

    def logprobs(**settings):
        engine = make_engine(tmp_path, max_num_batched_tokens=100, **settings)
        got = answer(engine, prompt, tensors, max_tokens=3, prompt_logprobs=0, logit_bias={70: 100})
        return np.array([entry.logprob for entry in [*got.prompt_logprobs, *got.logprobs]])

    error = np.abs(logprobs(device="cuda", dtype=dtype) - logprobs(device="reference", dtype="float32"))
    print(f"Logprob error: at most {error.max():.5f}, median {np.median(error):.5f}")
    if dtype == "float32":
        assert error.max() < EXACT
    else:  # a near tie between experts may go either way; the CPU's int8 is held to the same median
        assert np.median(error) < 0.1


def test_whisper_matches_the_reference(tmp_path, monkeypatch):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    hurry_interpreter(monkeypatch)
    widths = dict(d_model=48, encoder_ffn_dim=100, decoder_ffn_dim=72, vocab_size=300, pad_token_id=0)
    shape = dict(encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=3)
    config = WhisperConfig(**widths, **shape, max_target_positions=32, eos_token_id=1, bos_token_id=1)
    seed_weights(WhisperForConditionalGeneration(config)).save_pretrained(tmp_path)
    prompt = Prompt([5, 6, 7], (MediaItem("audio", "sound", 0, 1, 5, 1500),))
    tensors = {"sound": {"features": np.random.default_rng(0).standard_normal((3000, 80), np.float32)}}
    got, expected = (
        answer(make_engine(tmp_path, device=device, dtype="float32"), prompt, tensors, max_tokens=3).logprobs
        for device in ("cuda", "reference")
    )
    assert [each.logprob for each in got] == pytest.approx([each.logprob for each in expected], abs=EXACT)
