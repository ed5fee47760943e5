"""Quantized safetensors load with exactly their own values."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import TEXT, seed_weights
from tests.driving import answer, make_engine, make_request, run
from tests.models.adapters import merged_checkpoint, text_adapter, uses
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.quantizers import QUANTIZERS
from whimbrel.checkpoints.weights import SafetensorsWeights
from whimbrel.core.errors import StartupError

PROMPT = list(range(100, 140))
WEIGHTS = "model.safetensors"
DOWN = "model.layers.0.mlp.down_proj"
# A dense layer and one with experts. Groups of 64 divide every width, and neither 128 nor 256 does.
MODEL = TEXT | dict(vocab_size=320, hidden_size=192, intermediate_size=320, mlp_only_layers=[0], num_experts=3,
                    num_experts_per_tok=3, moe_intermediate_size=64)  # fmt: skip


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    seed_weights(AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **MODEL))).save_pretrained(folder)
    return folder


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_quantized(original, root, kind, **changes):
    """Gives the quantized checkpoint, and one of its values as floats."""
    quantizer, config = QUANTIZERS[kind], json.loads((original / "config.json").read_text())
    stored, values = {}, load_file(original / WEIGHTS)
    for name, weight in list(values.items()):
        if name.endswith("_proj.weight") or ("mlx" in kind and weight.ndim == 2):  # mlx takes the embedding too
            parts, values[name] = quantizer.quantize(weight)
            stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        else:
            stored[name] = weight
    key = "quantization" if "mlx" in kind else "quantization_config"
    quantized = save(root / "quantized", stored, config | {key: quantizer.config | changes})
    return quantized, save(root / "floats", values, config)


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_quantized_checkpoint_is_transformers_on_its_own_values(original, tmp_path, kind):
    quantized, floats = write_quantized(original, tmp_path, kind)
    weights = SafetensorsWeights(quantized)
    for name, values in load_file(floats / WEIGHTS).items():
        if name.endswith("_proj.weight"):
            matrix = weights.matrix(name, tuple(values.shape))
            assert matrix.quantized
            for start, end in ((0, len(values)), (37, 59)):
                # NVFP4's two scales may be multiplied in either order.
                np.testing.assert_allclose(matrix.read(start, end), values[start:end], rtol=3e-7 * ("NVFP4" in kind))

    expected = reference_logprobs(floats, [*PROMPT, 0])
    exact = answer(make_engine(quantized, dtype="float32"), PROMPT, max_tokens=0, prompt_logprobs=5)
    assert errors(exact, PROMPT, expected[:-1]).max() < EXACT
    engine = make_engine(quantized)
    assert engine.info.precision == matrix.quantized.encoding.name
    packed = answer(engine, PROMPT, max_tokens=0, prompt_logprobs=5)
    assert errors(packed, PROMPT, expected[:-1]).mean() < 0.05  # inputs are rounded to 8 bits


@pytest.mark.parametrize("kind", ["FP8 in transformers' blocks", "MXFP4 in blocks"])
def test_experts_may_be_quantized_as_one_tensor(original, tmp_path, kind):
    quantized, _ = write_quantized(original, tmp_path, kind)
    tensors, experts = load_file(quantized / WEIGHTS), "model.layers.1.mlp.experts"
    for part in [name.rpartition(".weight")[2] for name in tensors if name.startswith(f"{DOWN}.weight")]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{index}.{module}_proj.weight{part}") for index in range(3)])
            for module in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj{part}": torch.cat([gate, up], 1), f"{experts}.down_proj{part}": down}
    stacked = save(tmp_path / "stacked", tensors, json.loads((quantized / "config.json").read_text()))
    assert answer(make_engine(stacked), PROMPT) == answer(make_engine(quantized), PROMPT)


@pytest.mark.parametrize("kind", ["AWQ", "W4A16, act-order", "NVFP4"])
def test_adapters_and_tensor_parallelism_work_on_quantized_weights(original, tmp_path, kind):
    quantized, floats = write_quantized(original, tmp_path, kind)
    adapter = text_adapter(floats, tmp_path / "adapter")
    expected = reference_logprobs(merged_checkpoint(floats, adapter, 1.0, tmp_path / "merged"), PROMPT)
    with closing(make_engine(quantized, lora=adapter, tensor_parallel_size=2)) as engine:
        request = replace(make_request(PROMPT, max_tokens=0, prompt_logprobs=5), adapters=uses((adapter, 1.0)))
        assert errors(run(engine, request)[0], PROMPT, expected).mean() < 0.05


def test_an_older_tool_describes_its_quantization_beside_the_config(original, tmp_path):
    quantized, _ = write_quantized(original, tmp_path, "GPTQ")
    older = shutil.copytree(quantized, tmp_path / "older")
    shutil.copy(original / "config.json", older)
    (older / WEIGHTS).rename(older / "gptq_model-4bit-64g.safetensors")
    (older / "quantize_config.json").write_text(json.dumps(dict(bits=4, group_size=64, desc_act=False, sym=True)))
    assert answer(make_engine(older), PROMPT) == answer(make_engine(quantized), PROMPT)


def test_a_merged_qlora_is_floats_whatever_its_config_says(original, tmp_path):
    stale = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    merged = save(tmp_path, load_file(original / WEIGHTS), json.loads((original / "config.json").read_text()) | stale)
    assert answer(make_engine(merged), PROMPT) == answer(make_engine(original), PROMPT)


ONLINE_ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("GPTQ", dict(quant_method="bitsandbytes"), "quant_method 'bitsandbytes', which is not supported"),
        ("GPTQ", dict(checkpoint_format="marlin"), "checkpoint_format 'marlin', which is not supported"),
        ("AWQ", dict(version="gemv"), "version 'gemv', which is not supported"),
        ("W4A16", dict(format="marlin-24"), "format 'marlin-24', which is not supported"),
        ("W4A16", dict(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format 'sparse-24-bitmask'"),
        ("W4A16", dict(transform_config=ONLINE_ROTATION), "transform_config.*location 'input'"),
        ("NVFP4 of ModelOpt", dict(quant_algo="W4A8_AWQ"), "quant_algo 'w4a8_awq', which is not supported"),
        ("mlx, 4 bits", dict(mode="mxfp4"), "mode 'mxfp4', which is not supported"),
    ],
)
def test_a_variant_that_is_not_read_is_refused_by_name(original, tmp_path, kind, change, message):
    quantized, _ = write_quantized(original, tmp_path, kind, **change)
    with pytest.raises(StartupError, match=f"config.json has {message}"):
        make_engine(quantized)


@pytest.mark.parametrize(
    ("kind", "part", "change", "message"),
    [
        ("AWQ", "qzeros", None, "qzeros is missing"),
        ("AWQ", "scales", lambda scales: scales.T, r"scales has shape \(192, 5\)"),
        ("GPTQ", "qweight", lambda words: words[:-1], r"qweight has shape \(39, 192\)"),
        ("GPTQ", "g_idx", lambda groups: groups + 1, "g_idx does not sort the inputs into groups of 64"),
        ("GPTQ", "qzeros", lambda words: words * torch.tensor([1, 1, 1, 1, 0]).int()[:, None], "has sym true"),
        ("GPTQ", "bias", lambda bias: bias + 1, "no use for: .*bias"),
        ("FP8 by row", "weight_scale", lambda scales: scales[:-1], r"weight_scale has shape \(191, 1\)"),
        ("FP8 by row", "weight", lambda codes: codes.to(torch.float8_e5m2), "weight is F8_E5M2"),
        ("NVFP4", "weight_global_scale", lambda scale: scale * 0, "must be one finite number above 0"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(original, tmp_path, kind, part, change, message):
    quantized, _ = write_quantized(original, tmp_path, kind)
    tensors = load_file(quantized / WEIGHTS)
    tensor = tensors.pop(f"{DOWN}.{part}")
    tensors |= {f"{DOWN}.{part}": change(tensor)} if change else {}
    with pytest.raises(StartupError, match=message):
        make_engine(save(tmp_path / "damaged", tensors, json.loads((quantized / "config.json").read_text())))
