"""What a file says of its model, and what is said of a file that is wrong."""

import struct

import gguf
import numpy as np
import pytest

from tests.driving import answer, make_engine
from tests.gguf.files import prefixed, write_gguf
from tests.gguf.tiny import PROMPT, write_smallest
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.checkpoints.gguf.reader import read_gguf
from whimbrel.core.errors import StartupError


def logprobs(path):
    return answer(make_engine(path, threads=1), PROMPT)


def refusal(path, **options):
    with pytest.raises(StartupError) as caught:
        open_checkpoint(str(path), **options)
        make_engine(path, threads=1)
    return str(caught.value)


def write_split(folder, **options):
    write_smallest(folder / "model.gguf", split_max_tensors=4, **options)
    return sorted(folder.glob("model-*.gguf"))


@pytest.mark.parametrize("has_empty_first_part", [False, True])
def test_a_split_gives_the_bits_of_the_whole(tmp_path, has_empty_first_part):
    parts = write_split(tmp_path, small_first_shard=has_empty_first_part)
    assert len(parts) == 3 + has_empty_first_part
    assert logprobs(parts[0]) == logprobs(write_smallest(tmp_path / "whole.gguf"))


def test_a_split_must_be_complete_and_of_one_model(tmp_path):
    first, second, third = write_split(tmp_path)
    third.write_bytes(second.read_bytes())
    assert f"{third} is not part 3" in refusal(first)
    third.unlink()
    assert f"{third} is missing" in refusal(first)
    assert "must end in -00001-of-00003.gguf" in refusal(first.rename(tmp_path / "renamed.gguf"))
    assert "is part 2 of 3" in refusal(second.rename(tmp_path / "second.gguf"))


def test_alignment_and_version_2_change_nothing(tmp_path):
    aligned = write_smallest(tmp_path / "aligned.gguf", {"general.alignment": 4096})
    aligned.write_bytes(b"GGUF\2" + aligned.read_bytes()[5:])
    assert logprobs(aligned) == logprobs(write_smallest(tmp_path / "plain.gguf"))


def patched(data, offset, code, value):
    return data[:offset] + struct.pack(code, value) + data[offset + struct.calcsize(code) :]


def with_tensor_field(data, skipped, code, value):
    """After a vector's name come its number of axes (4 bytes), its length (8), its type (4) and its offset (8)."""
    return patched(data, data.index(b"output_norm.weight") + len("output_norm.weight") + skipped, code, value)


DAMAGE = {
    "it is empty": lambda data: b"",
    "only a Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "starts with b'<!DO'": lambda data: b"<!DOCTYPE html>",
    "came before GGUF": lambda data: b"tjgg" + data[4:],
    "version 1": lambda data: patched(data, 4, "<I", 1),
    "header goes on past": lambda data: data[:1000],
    "cut short: ": lambda data: data[:-100],
    "too long": lambda data: data + bytes(100),
    "tensors, and the limit": lambda data: patched(data, 8, "<Q", 2**62),
    "keys, and the limit": lambda data: patched(data, 16, "<Q", 2**62),
    "bytes in a name": lambda data: patched(data, 24, "<Q", 2**62),
    "strings, and the limit": lambda data: patched(data, data.index(b"ggml.tokens") + 19, "<Q", 2**40),
    "99 dimensions": lambda data: with_tensor_field(data, 0, "<I", 99),
    "type 36": lambda data: with_tensor_field(data, 12, "<I", 36),
    "which Q4_K cannot hold": lambda data: with_tensor_field(data, 12, "<I", 12),
    "overlap": lambda data: with_tensor_field(data, 16, "<Q", 0),
    "bytes in place of 1,099,511": lambda data: with_tensor_field(data, 16, "<Q", 2**40),
    "not UTF-8": lambda data: data.replace(b"abc", b"a\xffc", 1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(tmp_path, cause):
    path = write_smallest(tmp_path / "model.gguf")
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    message = refusal(path)
    assert str(path) in message and cause in message


def test_a_big_endian_file_is_refused(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {"general.architecture": "llama"}, {}, endianess=gguf.GGUFEndian.BIG)
    assert f"{path} is big-endian" in refusal(path)


MISFITS = {
    "architecture 'mamba'": ({"general.architecture": "mamba"}, {}),
    "with --mmproj": ({"general.architecture": "clip"}, {}),
    "with --lora": ({"general.type": "adapter"}, {}),
    "lacks the key llama.block_count": ({"llama.block_count": None}, {}),
    "from 1 to 1024, not 'two'": ({"llama.block_count": "two"}, {}),
    "a finite number, not nan": ({"llama.rope.freq_base": float("nan")}, {}),
    "lacks the key llama.expert_used_count": ({"llama.expert_count": 8}, {}),
    "the size of a head": ({"llama.rope.dimension_count": 8}, {}),
    "not 'cubic'": ({"llama.rope.scaling.type": "cubic"}, {}),
    "cannot generate": ({"llama.attention.causal": False}, {}),
    "over 1,048,576 characters": ({"tokenizer.chat_template": " " * 2**21}, {}),
    "must be token ids": ({"tokenizer.ggml.suppress_tokens": [0.5]}, {}),
    "are rotated": ({"prism.hadamard.version": 1}, {}),
    "metadata implies (96, 32)": ({"llama.feed_forward_length": 96}, {}),
    "embeddings for 200": ({}, {"token_embd.weight": np.ones((200, 32), np.float32)}),
    "model.layers.0.mlp.up_proj.weight": ({}, {"blk.0.ffn_up.weight": None}),
    "no use for: blk.0.ffn_up.scale": ({}, {"blk.0.ffn_up.scale": np.ones(1, np.float32)}),
    "not a positive number": ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}),
}


@pytest.mark.parametrize("cause", MISFITS)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, cause):
    path = write_smallest(tmp_path / "model.gguf", *MISFITS[cause])
    message = refusal(path)
    assert str(path) in message and cause in message


def test_a_file_that_shrinks_is_not_misread(tmp_path):
    path = write_smallest(tmp_path / "model.gguf")
    embedding = read_gguf(path).tensors["token_embd.weight"]
    path.write_bytes(path.read_bytes()[: embedding.offset + 100])
    with pytest.raises(StartupError, match="cut short while it was being read"):
        embedding.read_rows(0, 260)


def test_sampling_defaults_and_stop_tokens_come_from_the_file(tmp_path):
    sampling = prefixed("general.sampling", {"temp": 0.7, "top_p": 0.8, "top_k": 20, "penalty_repeat": 1.05})
    path = write_smallest(tmp_path / "model.gguf", sampling | {"tokenizer.ggml.eos_token_id": 258})
    expected = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05, "eos_token_id": [258, 259]}
    assert open_checkpoint(str(path)).generation_config == expected  # 259 is <|im_end|>


def test_suppressed_tokens_come_from_the_file(tmp_path):
    path = write_smallest(tmp_path / "model.gguf", {"tokenizer.ggml.suppress_tokens": [7, 3, 10**6]})
    assert open_checkpoint(str(path)).suppressed_token_ids == (3, 7)


def test_another_models_projector_is_refused_if_asked_for_and_else_left_out(tmp_path, caplog):
    model = write_smallest(tmp_path / "model.gguf")
    projector = write_gguf(
        tmp_path / "mmproj.gguf", {"general.architecture": "clip", "clip.projector_type": "llama4"}, {}
    )
    assert f"{projector} is a projector of type llama4" in refusal(model, mmproj=str(projector))
    assert open_checkpoint(str(model)).gguf.mmproj is None
    assert "The model takes text only" in caplog.text


def test_towers_in_the_models_own_file_are_left_out_with_a_notice(tmp_path, caplog):
    path = write_smallest(tmp_path / "both.gguf", {}, {"v.patch_embd.weight": np.ones((4, 4), np.float32)})
    assert logprobs(path) == logprobs(write_smallest(tmp_path / "plain.gguf"))
    assert "The model takes text only" in caplog.text
