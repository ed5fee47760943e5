"""Families that transformers lacks are compared with answers recorded from their authors' code, in float32.

Checkpoints and media are made from numpy's frozen legacy generator by exact arithmetic, so they have the same bits on
every machine. A change to them, or to a family's cases, voids its recorded answers.
"""

import asyncio
import json
import math
import zlib
from functools import cache
from itertools import groupby
from pathlib import Path

import ml_dtypes
import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.driving import answer, make_request, run
from tests.models.image_families import builder, make_engine

VOCAB_SIZE = 320
QUESTION = "What is this? Say it briefly."


def noise(name, *shape, limit):
    return np.random.RandomState(zlib.crc32(name.encode())).randint(-limit, limit + 1, shape, np.int32)


def write_weights(folder, shapes, rename=str):
    """Large enough that a wrong mask, position, bias or norm shows in the logprobs."""
    tensors = {}
    for name, shape in shapes.items():
        uniform = noise(name, *shape, limit=1024) / 1024
        if len(shape) == 1:
            values = uniform / 4 + (0 if name.endswith("bias") else 1)
        else:
            values = uniform * 2.5 / math.sqrt(math.prod(shape[1:]))
        tensors[rename(name)] = values.astype(np.float32).astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def linear(name, num_inputs, num_outputs, bias=True):
    return {f"{name}.weight": (num_outputs, num_inputs)} | ({f"{name}.bias": (num_outputs,)} if bias else {})


def layer_norm(name, width):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def decoder_layers(body, config, qkv_bias=False, qk_norm=False):
    width, inner_width = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", width // config["num_attention_heads"])
    q_width, kv_width = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {f"{body}.norm.weight": (width,)}
    for layer in (f"{body}.layers.{i}" for i in range(config["num_hidden_layers"])):
        for name, size in {"q": q_width, "k": kv_width, "v": kv_width}.items():
            shapes |= linear(f"{layer}.self_attn.{name}_proj", width, size, qkv_bias)
        shapes |= linear(f"{layer}.self_attn.o_proj", q_width, width, False)
        shapes |= linear(f"{layer}.mlp.down_proj", inner_width, width, False)
        shapes |= {f"{layer}.mlp.{name}_proj.weight": (inner_width, width) for name in ("gate", "up")}
        shapes |= {f"{layer}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_norm.weight": (head_dim,) for name in "qk" if qk_norm}
    return shapes


def write_tokenizer(folder, special_tokens, template, bos=None):
    """Bytes, and a few merges, some of which reach across the edge of an item."""
    merges = [("Ċ", "Ċ"), ("Ċ", "T"), ("Ċ", "W"), ("s", ":"), ("i", "s"), ("Ġ", "is"), ("e", "r"), ("a", "t")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *special_tokens])
    tokenizer.add_tokens(["<think>", "</think>"])
    if bos:
        known = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=known)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TheAuthorsOwn", "eos_token": "<|im_end|>", "chat_template": template}
    write_json(folder, tokenizer_config=config | {"auto_map": {"AutoTokenizer": ["their_code.TheAuthorsOwn", None]}})


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def picture(width, height, name="picture"):
    """Coloured blocks under fine noise."""
    blocks = noise(name, height // 9 + 1, width // 9 + 1, 3, limit=100).repeat(9, 0).repeat(9, 1)[:height, :width]
    return Image.fromarray((128 + blocks + noise(name, height, width, 3, limit=20)).astype(np.uint8))


def image(width, height):
    return {"type": "image", "image": picture(width, height)}


def video(frames, fps):
    return {"type": "video", "video": (frames, {"fps": fps})}


def audio(num_samples):
    """A sawtooth under noise, whose pitch and loudness change ten times a second."""
    ticks = np.arange(num_samples)
    pitch, loudness = (noise(name, num_samples // 1600 + 1, limit=30)[ticks // 1600] + 32 for name in "ab")
    samples = ((ticks * pitch) % 512 - 256) * loudness + noise("hiss", num_samples, limit=300)
    return {"type": "audio", "audio": (samples / 32768).astype(np.float32)}


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def prepare(folder, messages, **kwargs):
    return asyncio.run(builder(folder).from_messages(messages, mm_processor_kwargs=kwargs))


def ask(engine, prepared, **sampling):
    return answer(engine, prepared.prompt, prepared.tensors, **sampling)


@cache
def answers(family):
    """By case: the prompt as [id, count] runs, the greedy output, and the logprobs of the last tokens of both."""
    return json.loads((Path(__file__).parent / f"{family}_answers.json").read_text())


def as_runs(token_ids):
    return [[token_id, len(list(group))] for token_id, group in groupby(token_ids)]


def prompt_errors(got, recorded):
    """How far the logprobs at the end of the prompt are from the recorded ones."""
    expected = recorded["prompt_logprobs"]
    return np.abs(np.array([entry.logprob for entry in got.prompt_logprobs[-len(expected) :]]) - expected)


def worst_error(engine, prepared, recorded):
    assert as_runs(prepared.prompt.token_ids) == recorded["prompt_runs"]
    got = ask(engine, prepared, max_tokens=len(recorded["output_ids"]), prompt_logprobs=0)
    assert got.token_ids == recorded["output_ids"]
    output_errors = np.abs(np.array([entry.logprob for entry in got.logprobs]) - recorded["output_logprobs"])
    return max(output_errors.max(), prompt_errors(got, recorded).max())


def assert_same_bits(folder, prompts):
    """Each prompt alone and cold, then again from the caches, then all at once in small steps."""
    engine = make_engine(folder)
    cold = [ask(engine, prepared) for prepared in prompts]
    again = [ask(engine, prepared) for prepared in prompts]
    assert again == cold
    assert all(got.num_cached_tokens for got in again)
    requests = [make_request(prepared.prompt, str(at)) for at, prepared in enumerate(prompts)]
    tensors = {digest: item for prepared in prompts for digest, item in prepared.tensors.items()}
    assert run(make_engine(folder, max_num_batched_tokens=24, threads=2), *requests, tensors=tensors) == cold
