"""Whole models, from files that the `gguf` package wrote, against transformers on the values that the files hold."""

import numpy as np
import pytest

from tests.driving import answer, make_request, run
from tests.gguf.files import write_gguf, write_held_weights
from tests.gguf.tiny import CONFIGS, PROMPT, contents
from tests.models.image_families import make_engine
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.ops.quantized import PACKED

MIXED = [*PACKED, "F32", "F16", "BF16"]


def errors_of(path, reference, **settings):
    got = answer(make_engine(path, max_num_batched_tokens=48, **settings), PROMPT, prompt_logprobs=5)
    return errors(got, PROMPT, reference_logprobs(reference, PROMPT + got.token_ids))


@pytest.mark.parametrize("name", CONFIGS)
def test_any_mix_of_types_matches_transformers(text_checkpoint, tmp_path, name):
    path = write_gguf(tmp_path / "model.gguf", *contents(text_checkpoint(name), *MIXED))
    held = write_held_weights(text_checkpoint(name), [path], tmp_path / "held")
    assert errors_of(path, held, dtype="float32").max() < EXACT
    assert np.median(errors_of(path, held)) < 0.05  # the packed kernels round their inputs


def test_rare_types_are_widened_with_a_notice(text_checkpoint, tmp_path, caplog):
    path = write_gguf(tmp_path / "model.gguf", *contents(text_checkpoint("llama"), "IQ3_S", "Q4_K", "IQ2_XS"))
    held = write_held_weights(text_checkpoint("llama"), [path], tmp_path / "held")
    assert np.median(errors_of(path, held)) < 0.05
    assert "of type IQ2_XS, IQ3_S are widened" in caplog.text


def test_fused_tensors_give_the_same_bits(text_checkpoint, tmp_path):
    keys, tensors = contents(text_checkpoint("qwen3_moe"), "Q8_0")
    apart = write_gguf(tmp_path / "apart.gguf", keys, tensors)
    parts, kinds = zip(*(tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"), strict=True)
    tensors["blk.0.attn_qkv.weight"] = np.concatenate(parts), kinds[0]
    fused = write_gguf(tmp_path / "fused.gguf", keys, tensors)
    assert answer(make_engine(fused), PROMPT) == answer(make_engine(apart), PROMPT)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_same_request_same_bits(text_checkpoint, tmp_path, name):
    path = write_gguf(tmp_path / "model.gguf", *contents(text_checkpoint(name), *MIXED))
    prompts = [PROMPT, PROMPT[:40] * 3, PROMPT[::-1][:7]]  # the second invites speculation
    requests = [make_request(prompt, str(at), max_tokens=20) for at, prompt in enumerate(prompts)]
    plain = make_engine(path, enable_prefix_caching=False, speculation="off", enforce_eager=True)
    alone = [run(plain, request)[0] for request in requests]
    busy = make_engine(path, max_num_batched_tokens=23, threads=2)
    assert run(busy, *requests) == alone
    assert run(busy, *requests) == alone
