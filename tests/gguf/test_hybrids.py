"""The hybrid families: files from llama.cpp's own converter and quantizer, and one in the form that Ollama writes."""

import json
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints import seed_weights
from tests.driving import answer
from tests.gguf.files import load_tensors, prefixed, quantized, swapped, vocabulary_keys, write_gguf
from tests.gguf.llama_cpp import conversion, needs_programs, quantize, run_scripts
from tests.gguf.test_adapters import worst_error
from tests.gguf.test_models import errors_of
from tests.gguf.tiny import PROMPT, TEMPLATE
from tests.models.hybrids import HYBRIDS, write_hybrid
from tests.models.image_families import make_engine
from tests.models.oracle import EXACT
from tests.models.recorded import write_json, write_tokenizer
from whimbrel.core.errors import StartupError

# Rows that every block divides.
WIDE = dict(vocab_size=320, hidden_size=256, intermediate_size=256, moe_intermediate_size=256)
QWEN = WIDE | dict(linear_key_head_dim=64, linear_value_head_dim=64, shared_expert_intermediate_size=256)
NEMOTRON = WIDE | dict(head_dim=32, mamba_head_dim=64, moe_shared_expert_intermediate_size=512)
# Without the options for which the converter has no key.
CHANGES = {
    "qwen3_5": QWEN | dict(linear_num_value_heads=8),
    "qwen3_5_moe": QWEN | dict(linear_num_value_heads=4, attention_bias=False),
    "qwen3_next": QWEN | dict(linear_num_value_heads=4, norm_topk_prob=True, mlp_only_layers=[]),
    "lfm2": WIDE | dict(block_multiple_of=256, conv_bias=False),
    "lfm2_moe": WIDE | dict(routed_scaling_factor=1.0, tie_word_embeddings=True),
    "granite_hybrid": WIDE | dict(shared_intermediate_size=256),
    "granite_hybrid_moe": WIDE
    | dict(shared_intermediate_size=512, position_embedding_type="nope", mamba_proj_bias=False),
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": NEMOTRON | dict(n_group=1),
    "nemotron_h_latent": NEMOTRON | dict(moe_latent_size=256, use_bias=False),
}


def as_published(name, config):
    """The converter knows the keys of published models, and not all that transformers writes today."""
    if name.startswith("granite"):
        kinds = {"linear_attention": "mamba", "full_attention": "attention"}
        return config | {"layer_types": [kinds.get(kind, kind) for kind in config["layer_types"]]}
    if name.startswith("nemotron"):
        pattern = HYBRIDS[name][1]["hybrid_override_pattern"]
        del config["layers_block_type"]
        return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return config


def write_checkpoint(name, folder):
    write_hybrid(name, folder, **CHANGES[name])
    write_json(folder, config=as_published(name, json.loads((folder / "config.json").read_text())))
    write_tokenizer(folder, [], TEMPLATE)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    write_json(folder, tokenizer_config=settings)
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


def with_mtp_block(source, folder):
    """A copy with the block that guesses further tokens, which is an attention layer with a few more weights."""
    shutil.copytree(source, folder)
    tensors, config = load_tensors(source), json.loads((source / "config.json").read_text())
    layer = f"model.layers.{config['layer_types'].index('full_attention')}."
    block = {name.replace(layer, "mtp.layers.0."): values for name, values in tensors.items() if layer in name}
    block |= {
        f"mtp.{name}.weight": np.zeros(256, "f4") for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    save_file(tensors | block | {"mtp.fc.weight": np.ones((256, 512), "f4")}, folder / "model.safetensors")
    write_json(folder, config=config | {"mtp_num_hidden_layers": 1})
    return folder


@pytest.fixture(scope="module")
def converted(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    sources = {name: checkpoint(name) for name in CHANGES}
    sources |= {name: with_mtp_block(sources[name], folder / name) for name in CHANGES if name.startswith("qwen")}
    run_scripts(*(conversion(source, folder / f"{name}.gguf") for name, source in sources.items()))
    return folder


def prompt_logprobs(path, dtype):
    got = answer(make_engine(path, dtype=dtype), PROMPT, max_tokens=1, prompt_logprobs=0)
    return np.array([entry.logprob for entry in got.prompt_logprobs])


@needs_programs
@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_converted_file_matches_transformers_and_stays_packed(checkpoint, converted, tmp_path, name, caplog):
    whole = converted / f"{name}.gguf"
    assert errors_of(whole, checkpoint(name), dtype="float32").max() < EXACT
    path = quantize(whole, tmp_path / "model.gguf", "Q4_K_M")
    widened = prompt_logprobs(path, "float32")
    # The packed kernels round their inputs to 8 bits, which must cost far less than the file's own 4 bits.
    of_inputs = np.median(np.abs(prompt_logprobs(path, "auto") - widened))
    of_weights = np.median(np.abs(prompt_logprobs(whole, "float32") - widened))
    assert 0 < of_inputs < of_weights / 3
    assert "held as float" not in caplog.text


@needs_programs
@pytest.mark.slow
def test_an_adapter_from_llama_cpps_converter_matches_peft(converted, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base, adapter = converted / "qwen3_5", tmp_path / "adapter.gguf"
    config = LoraConfig(r=4, lora_alpha=0.5, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), config)
    for name, module in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            seed_weights(module, seed=len(name))
    model.save_pretrained(tmp_path / "peft")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    run_scripts(
        ["convert_lora_to_gguf.py", tmp_path / "peft", "--base", base, "--outfile", adapter, "--outtype", "f32"]
    )
    for model_path, adapter_path in [(base, adapter), (converted / "qwen3_5.gguf", tmp_path / "peft")]:
        assert worst_error(model_path, adapter_path, tmp_path / "merged") < EXACT


def ollamas_contents(folder):
    """Qwen3.5 with KV heads by layer, three sections, `ssm_dt` without a suffix, and a tower's and MTP's tensors."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 4), {}
    for original, values in load_tensors(folder).items():
        name = names.get_name(original.replace("dt_bias", "dt_proj"), try_suffixes=(".weight",))
        kind = name.split(".")[2] if name.startswith("blk") else ""
        values = values.squeeze() + np.float32("norm" in name and kind != "ssm_norm")
        if kind in ("attn_qkv", "ssm_conv1d"):
            values = np.concatenate([values[:256], swapped(values[256:].reshape(8, -1), 2, 4).reshape(512, -1)])
        elif kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            values = swapped(values.reshape(8, -1), 2, 4).reshape(values.shape)
        elif kind == "ssm_out":
            values = swapped(values.T.reshape(8, -1), 2, 4).reshape(512, -1).T.copy()
        tensors[name] = -np.exp(values) if kind == "ssm_a" else values
    tensors |= {name: np.ones(8, "f4") for name in ("mtp.norm.weight", "v.patch_embed.bias")}
    ssm = dict(conv_kernel=4, state_size=64, group_count=2, time_step_rank=8, inner_size=512, v_head_reordered=True)
    attention = dict(head_count=8, head_count_kv=[0, 0, 0, 2], key_length=32, layer_norm_rms_epsilon=1e-6)
    rope = dict(freq_base=1e4, dimension_count=8, dimension_sections=[2, 1, 1], mrope_interleaved=True)
    keys = dict(block_count=4, context_length=2048, embedding_length=256, feed_forward_length=256)
    keys |= prefixed("ssm", ssm) | prefixed("attention", attention) | prefixed("rope", rope)
    return {"general.architecture": "qwen35"} | prefixed("qwen35", keys) | vocabulary_keys(folder), tensors


def test_ollamas_form_matches_transformers(checkpoint, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *ollamas_contents(checkpoint("qwen3_5")))
    assert errors_of(path, checkpoint("qwen3_5"), dtype="float32").max() < EXACT


def test_merged_projections_give_the_same_bits(checkpoint, tmp_path):
    keys, tensors = ollamas_contents(checkpoint("qwen3_5"))
    merged = dict(tensors)
    for name, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        merged[f"blk.0.{name}.weight"] = np.concatenate([merged.pop(f"blk.0.{part}.weight") for part in parts])

    def answer_of(name, tensors):
        matrices = {name: values for name, values in tensors.items() if "conv1d" not in name}
        return answer(make_engine(write_gguf(tmp_path / name, keys, tensors | quantized(matrices, ["Q8_0"]))), PROMPT)

    assert answer_of("merged.gguf", merged) == answer_of("apart.gguf", tensors)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"ssm.group_count": 3}, {}, "ssm.group_count .* a divisor of the 8 value heads"),
        ({"ssm.state_size": 2**30}, {}, "ssm.state_size .* a whole number"),
        ({"ssm.inner_size": 256}, {}, "attn_qkv.weight .* does not fit"),
        ({"nextn_predict_layers": 4}, {}, "nextn_predict_layers .* from 0 to 3"),
        ({"attention.head_count_kv": [0, 1, 0, 2]}, {}, "head_count_kv .* one whole number"),
        ({}, {"blk.0.ssm_a": np.ones(8, "f4")}, "rate of decay that is not negative"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(checkpoint, tmp_path, keys, tensors, cause):
    own_keys, own_tensors = ollamas_contents(checkpoint("qwen3_5"))
    path = write_gguf(tmp_path / "model.gguf", own_keys | prefixed("qwen35", keys), own_tensors | tensors)
    with pytest.raises(StartupError, match=cause):
        make_engine(path)
