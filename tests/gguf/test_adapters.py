"""Adapters in PEFT's form and in GGUF's, on models in either form."""

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

from tests.driving import make_request, run
from tests.gguf.files import file_name, is_reordered, swapped, text_config, write_gguf
from tests.gguf.llama_cpp import needs_source, run_scripts
from tests.gguf.tiny import PROMPT, contents, write_smallest
from tests.models.adapters import merged_checkpoint, text_adapter, uses
from tests.models.image_families import make_engine
from tests.models.oracle import EXACT, errors, reference_logprobs
from whimbrel.checkpoints.adapters import read_adapter
from whimbrel.core.errors import StartupError

KEYS = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}


def write_gguf_adapter(checkpoint, adapter, path):
    config, tensors = text_config(checkpoint), {}
    for key, values in load_file(adapter / "adapter_model.safetensors").items():
        module, half = key.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        name, _ = file_name(f"{module}.weight", config)
        if half == "B" and is_reordered(name, config):
            values = swapped(values, 2, config["head_dim"] // 2)
        tensors[f"{name}.lora_{half.lower()}"] = values
    return write_gguf(path, KEYS | {"general.architecture": config["model_type"]}, tensors)


def worst_error(model, adapter, merged):
    engine = make_engine(model, dtype="float32", lora_modules={"own": adapter})
    (got,) = run(engine, replace(make_request(PROMPT, prompt_logprobs=5), adapters=uses((adapter, 1))))
    return errors(got, PROMPT, reference_logprobs(merged, PROMPT + got.token_ids)).max()


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_either_form_on_either_form_matches_the_merged_model(text_checkpoint, tmp_path, name):
    checkpoint = text_checkpoint(name)
    model = write_gguf(tmp_path / "model.gguf", *contents(checkpoint, "BF16"))
    peft = text_adapter(checkpoint, tmp_path / "peft")
    converted = write_gguf_adapter(checkpoint, peft, tmp_path / "adapter.gguf")
    merged = merged_checkpoint(checkpoint, peft, 1, tmp_path / "merged")
    for base, adapter in [(model, peft), (model, converted), (checkpoint, converted)]:
        assert worst_error(base, adapter, merged) < EXACT


@needs_source
@pytest.mark.slow
def test_an_adapter_from_llama_cpps_converter_matches_peft(text_checkpoint, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from tests.checkpoints import seed_weights

    checkpoint, adapter = text_checkpoint("llama_biased"), tmp_path / "adapter.gguf"
    targets = ["embed_tokens", "q_proj", "k_proj", "down_proj", "lm_head"]
    config = LoraConfig(r=4, lora_alpha=0.5, target_modules=targets, rank_pattern={"k_proj": 2})
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32"), config)
    for name, module in model.named_modules():
        if name.endswith(("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")):
            seed_weights(module, seed=len(name))
    model.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    run_scripts(
        ["convert_lora_to_gguf.py", tmp_path / "peft", "--base", checkpoint, "--outfile", adapter, "--outtype", "f32"]
    )
    assert worst_error(checkpoint, adapter, tmp_path / "merged") < EXACT


HALVES = {"blk.0.attn_q.weight.lora_a": np.ones((2, 32), "f4"), "blk.0.attn_q.weight.lora_b": np.ones((32, 2), "f4")}


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"adapter.type": None}, HALVES, "not one that convert_lora_to_gguf.py wrote"),
        ({"adapter.alora.invocation_tokens": [1]}, HALVES, "aLoRA"),
        ({}, {}, "no tensors"),
        ({}, HALVES | {"blk.0.attn_k.weight.lora_a": np.ones((2, 32), "f4")}, "missing from"),
        ({}, HALVES | {"blk.0.ffn_up_exps.weight.lora_a": np.ones((2, 2, 32), "f4")}, "no use for blk.0.ffn_up_exps"),
        ({}, HALVES | {"blk.0.attn_q.weight.lora_b": np.full((32, 2), np.nan, "f4")}, "NaNs"),
    ],
)
def test_a_wrong_adapter_is_refused(tmp_path, keys, tensors, cause):
    path = write_gguf(tmp_path / "adapter.gguf", KEYS | keys, tensors)
    with pytest.raises(StartupError, match=f"{path}.*{cause}"):
        read_adapter("own", str(path))


def test_an_adapter_of_another_model_is_refused(tmp_path):
    path = write_gguf(tmp_path / "adapter.gguf", KEYS, HALVES | {"blk.0.attn_q.weight.lora_b": np.ones((40, 2), "f4")})
    with pytest.raises(StartupError, match="trained on another model"):
        make_engine(write_smallest(tmp_path / "model.gguf"), lora=path)
