"""The text families of tests/models/text_families.py, in files from llama.cpp's own converter and quantizer."""

import io
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from peft import PeftModel

from tests.driving import answer, make_engine
from tests.gguf.files import prefixed
from tests.gguf.llama_cpp import conversion, needs_programs, quantize, run_scripts
from tests.gguf.test_adapters import worst_error
from tests.gguf.test_models import errors_of
from tests.gguf.test_tokenizer import TEXTS, tokenizer_of
from tests.gguf.tiny import PROMPT, TEMPLATE, smallest_contents, write_smallest
from tests.models.oracle import EXACT
from tests.models.recorded import write_json, write_tokenizer
from tests.models.test_lora_reach import fresh_model, train
from tests.models.text_families import YARN, pack_experts, write
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import StartupError

# Rows that every block divides, and only what a file has keys for.
WIDE = dict(vocab_size=400, hidden_size=256, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2)
GEMMA = WIDE | dict(query_pre_attn_scalar=32)
GLM = WIDE | dict(num_key_value_heads=4, kv_lora_rank=256, qk_nope_head_dim=32, moe_intermediate_size=256,
                  first_k_dense_replace=1)  # fmt: skip
FACTORS = dict(short_factor=[1 + i / 9 for i in range(24)], long_factor=[1.0 + i for i in range(24)])
CHANGES = {
    "gpt_oss": WIDE | dict(swiglu_limit=7.0),
    "gemma2": GEMMA,
    "gemma3": GEMMA | dict(num_hidden_layers=6, sliding_window_pattern=6),
    "mistral": WIDE,
    "ministral3": WIDE,
    "mixtral": WIDE,
    "phi3": WIDE,
    "phi4_mini": WIDE | dict(rope_parameters=dict(rope_type="longrope", partial_rotary_factor=0.75, **FACTORS)),
    "smollm3": WIDE,
    "granite": WIDE,
    "granitemoe": WIDE,
    "granitemoeshared": WIDE | dict(shared_intermediate_size=512),
    "glm4_moe_lite": GLM | dict(q_lora_rank=256),
    "glm4_moe_lite_grouped": GLM | dict(q_lora_rank=256, rope_interleave=True, attention_bias=False,
                                        rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=0.5)),
    "gpt2": dict(vocab_size=400, n_embd=256, n_head=4, n_ctx=301),
}  # fmt: skip
WITH_PIECES = ("gemma2", "gemma3", "mistral", "mixtral", "phi3")


@cache
def pieces(adds_space):
    """A SentencePiece model."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(json.decoder.__file__).read_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=390,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    return model.getvalue()


def write_checkpoint(name, folder):
    write(name, folder, **CHANGES[name])
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    if name in WITH_PIECES:
        (folder / "tokenizer.model").write_bytes(pieces(adds_space="gemma" not in name))
        settings |= {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}
    else:
        write_tokenizer(folder, ["[gMASK]", "<|user|>", "<|observation|>"], TEMPLATE)
    write_json(folder, tokenizer_config=settings)
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Has each name's checkpoint, and its file."""
    folder = tmp_path_factory.mktemp("converted")
    sources = [write_checkpoint(name, folder / name) for name in CHANGES]
    sources.append(write_checkpoint("gpt_oss", folder / "mxfp4"))
    pack_experts(folder / "mxfp4")
    run_scripts(*(conversion(source, f"{source}.gguf") for source in sources))
    return folder


def prompt_logprobs(path, dtype):
    got = answer(make_engine(path, dtype=dtype, threads=1), PROMPT, max_tokens=1, prompt_logprobs=0)
    return np.array([entry.logprob for entry in got.prompt_logprobs])


@needs_programs
@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_converted_file_matches_transformers_and_stays_packed(converted, tmp_path, name, caplog):
    whole = converted / f"{name}.gguf"
    assert errors_of(whole, converted / name, dtype="float32").max() < EXACT
    path = quantize(whole, tmp_path / "model.gguf", "Q4_K_M")
    widened = prompt_logprobs(path, "float32")
    # The packed kernels round their inputs to 8 bits, which must cost far less than the file's own 4 bits.
    of_inputs = np.median(np.abs(prompt_logprobs(path, "auto") - widened))
    of_weights = np.median(np.abs(prompt_logprobs(whole, "float32") - widened))
    assert 0 < of_inputs < of_weights / 3
    assert "held as float" not in caplog.text
    if name in WITH_PIECES:
        original = sentencepiece.SentencePieceProcessor(model_file=str(converted / name / "tokenizer.model"))
        ours = tokenizer_of(whole)
        assert [ours.encode(text, add_special_tokens=False).ids for text in TEXTS] == original.encode(TEXTS)


@needs_programs
@pytest.mark.slow
def test_gpt_oss_keeps_its_mxfp4(converted):
    path, held = converted / "mxfp4.gguf", converted / "mxfp4 as floats"
    assert errors_of(path, held, dtype="float32").max() < EXACT
    assert np.median(errors_of(path, held)) < 0.05
    assert make_engine(path).info.precision == "MXFP4"


@needs_programs
@pytest.mark.slow
def test_adapters_of_either_form_fit_models_of_either_form(converted, tmp_path):
    names = ["gemma3", "granite", "phi4_mini", "glm4_moe_lite"]
    jobs = []
    for name in names:
        modules = r".*self_attn\.\w+_proj" if name == "glm4_moe_lite" else r".*_proj"
        peft = train(converted / name, tmp_path / name, target_modules=modules, lora_alpha=1)
        PeftModel.from_pretrained(fresh_model(converted / name), peft).merge_and_unload().save_pretrained(f"{peft}+")
        if name != "glm4_moe_lite":  # the converter cannot cut an update of kv_b_proj
            options = "--base", converted / name, "--outfile", f"{peft}.gguf", "--outtype", "f32"
            jobs.append(["convert_lora_to_gguf.py", peft, *options])
    run_scripts(*jobs)
    for name in names:
        peft, merged = tmp_path / name, tmp_path / f"{name}+"
        assert worst_error(converted / f"{name}.gguf", peft, merged) < EXACT, name
        if name != "glm4_moe_lite":
            assert worst_error(converted / name, tmp_path / f"{name}.gguf", merged) < EXACT, name


def opened_as(architecture, folder, keys=(), **own_keys):
    """The smallest file under another architecture's name."""
    renamed = {key.replace("llama.", f"{architecture}."): value for key, value in smallest_contents()[0].items()}
    changes = renamed | {"general.architecture": architecture} | prefixed(architecture, dict(keys)) | own_keys
    return open_checkpoint(str(write_smallest(folder / "model.gguf", changes)))


@pytest.mark.parametrize(("num_layers", "factor", "scalar"), [(26, 1, 16), (34, 8, 16), (62, 8, 8)])
def test_what_ollamas_gemma3_leaves_out_is_filled_in(tmp_path, num_layers, factor, scalar):
    keys = {"block_count": num_layers, "attention.head_count": 4, "attention.sliding_window": 512}
    keys |= {"rope.freq_base": None, "rope.global.freq_base": 5e5, "attention.layer_norm_rms_epsilon": None}
    keys |= {"final_logit_softcapping": 30.0 if num_layers == 26 else None}
    config = opened_as("gemma3", tmp_path, keys).typed_config
    assert (config.rope_parameters.rope_theta, config.rope_parameters.factor) == (5e5, factor)
    assert (config.sliding_rope.rope_theta, config.sliding_rope.factor, config.rms_norm_eps) == (1e4, 1, 1e-6)
    assert (config.query_pre_attn_scalar, config.final_logit_softcapping) == (scalar, 0)
    assert config.layer_types[4:7] == ("sliding_attention", "full_attention", "sliding_attention")


def test_a_deepseek2_that_routes_by_softmax_is_refused(tmp_path):
    with pytest.raises(StartupError, match="routes by softmax"):
        opened_as("deepseek2", tmp_path)


@pytest.mark.parametrize(
    ("markers", "stops"),
    [
        (["<|end|>", "<|endoftext|>", "<|assistant|>", "<|user|>"], ["<|end|>", "<|endoftext|>"]),
        (["<|end|>", "<|return|>", "<|call|>", "<|channel|>"], ["<|return|>", "<|call|>"]),
        (["</s>", "<eos>", "<end_of_turn>", "<s>"], ["<eos>", "<end_of_turn>"]),
    ],
    ids=["phi", "harmony", "gemma"],
)
def test_a_files_stop_tokens_are_its_familys(tmp_path, markers, stops):
    tokens = smallest_contents()[0]["tokenizer.ggml.tokens"][:256] + markers
    keys = dict(tokens=tokens, token_type=[1] * 256 + [3] * 4, merges=None, eos_token_id=tokens.index(stops[0]))
    checkpoint = opened_as("llama", tmp_path, **prefixed("tokenizer.ggml", keys))
    assert {tokens[id_] for id_ in checkpoint.eos_token_ids} == set(stops)
