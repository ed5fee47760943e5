"""Folders as fine-tuning, merging and converting tools leave them give the bits of a clean one."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.driving import answer, make_engine
from tests.models.adapters import small_checkpoint
from tests.models.image_families import QUESTION, noise, prepare
from tests.models.oracle import EXACT, errors, reference_logprobs, reference_model
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.sampling import OutputConstraint

PROMPT = list(range(100, 140))
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"


def edit_json(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def tensors(change):
    def edit(folder):
        changed = change(load_file(folder / WEIGHTS))
        save_file({name: tensor.contiguous().clone() for name, tensor in changed.items()}, folder / WEIGHTS)

    return edit


def renamed(*rules):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return tensors(lambda found: {rename(name): tensor for name, tensor in found.items()})


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda values: values | changes)


def stale_text_vocab_size(folder):
    edit_json(folder / "config.json", lambda old: old | {"text_config": old["text_config"] | {"vocab_size": 200}})


def split_anew(folder):
    found = load_file(folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    for part in (0, 1):
        save_file(dict(list(found.items())[part::2]), folder / f"model-0000{part + 1}-of-00002.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(found, "model-00001-of-00009.safetensors")}))


def leave_other_files(folder):
    split_anew(folder)
    (folder / INDEX).unlink()
    for name in ("adapter_model", "value_head", "consolidated"):
        save_file({name: torch.ones(2)}, folder / f"{name}.safetensors")


def stacked(found, fuses):
    """Qwen3-MoE's experts, as transformers 5 holds them or as mlx does."""
    for module in {name.partition(".experts.")[0] for name in found if ".experts." in name}:
        gate, up, down = (
            torch.stack([found.pop(f"{module}.experts.{index}.{kind}_proj.weight") for index in range(8)])
            for kind in ("gate", "up", "down")
        )
        if fuses:
            found |= {f"{module}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{module}.experts.down_proj": down}
        else:
            found |= {f"{module}.switch_mlp.{k}_proj.weight": t for k, t in dict(gate=gate, up=up, down=down).items()}
    return found


def unstacked(found, is_transposed):
    """A module for each expert, as quantizers leave them."""
    for module in {name.removesuffix(".gate_up_proj") for name in found if name.endswith(".gate_up_proj")}:
        gate_up, down = (found.pop(f"{module}.{name}") for name in ("gate_up_proj", "down_proj"))
        gate_up, down = (gate_up.mT, down.mT) if is_transposed else (gate_up, down)
        for kind, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            found |= {f"{module}.{index}.{kind}_proj.weight": each for index, each in enumerate(stack)}
    return found


def as_mlx_vlm(folder):
    renamed((r"^visual", "vision_tower"), (r"^(model|lm_head)", r"language_model.\1"))(folder)
    tensors(lambda found: {name: t.movedim(1, -1) if t.ndim > 3 else t for name, t in found.items()})(folder)


BUFFERS = ("model.rotary_emb.inv_freq", "model.layers.0.self_attn.rotary_emb.cos_cached", "v_head.summary.weight")
AS_MODULES = [(r"^language_model\.model", "model.language_model"), (r"^language_model\.lm", "lm")]
CASES = {
    "PEFT's wrappers": ("qwen2", renamed(("^", "base_model.model."), ("q_proj", "q_proj.base_layer"))),
    "a trainer's wrappers": ("qwen2", renamed(("^", "module._orig_mod."), (".mlp", "._checkpoint_wrapped_module.mlp"))),
    "the decoder without its head": ("llama", renamed((r"^model\.", ""))),
    "the head in place of the embedding": ("llama", renamed((EMBEDDING, "lm_head.weight"))),
    "a copy as the head": ("llama", tensors(lambda found: found | {"lm_head.weight": found[EMBEDDING]})),
    "a head that was not resized": ("llama", tensors(lambda found: found | {"lm_head.weight": found[EMBEDDING][:-3]})),
    "buffers and a value head": ("llama", tensors(lambda found: found | dict.fromkeys(BUFFERS, torch.ones(2)))),
    "a stale vocab_size": ("qwen2", config(vocab_size=1000)),
    "a stale index": ("qwen2", split_anew),
    "other files and no index": ("qwen2", leave_other_files),
    "no generation config": ("qwen2", lambda folder: (folder / "generation_config.json").unlink()),
    "stacked experts": ("qwen3_moe", tensors(lambda found: stacked(found, fuses=True))),
    "mlx's experts": ("qwen3_moe", tensors(lambda found: stacked(found, fuses=False))),
    "Llama 4's experts apart": ("llama4_scout", tensors(lambda found: unstacked(found, is_transposed=True))),
    "Gemma 4's experts apart": ("gemma4_moe", tensors(lambda found: unstacked(found, is_transposed=False))),
    "Llama 4 under its modules' names": ("llama4_scout", renamed(*AS_MODULES, (r"^(vision|multi)", r"model.\1"))),
    "Gemma 4 under mlx's names": ("gemma4_dense", renamed((r"^model\.", ""), ("^language_model", r"\g<0>.model"))),
    "Gemma 4 with a stale vocab_size": ("gemma4_e_series", stale_text_vocab_size),
    "Mllama with a stale vocab_size": ("mllama", stale_text_vocab_size),
    "Qwen2-VL as mlx saves it": ("qwen2_vl", as_mlx_vlm),
}


def answer_of(folder):
    engine = make_engine(folder)
    if not open_checkpoint(str(folder)).family.modalities:
        return answer(engine, PROMPT)
    prepared = prepare(folder, noise(60, 60), QUESTION)
    return answer(engine, prepared.prompt, prepared.tensors)


@pytest.mark.parametrize("case", CASES)
def test_a_folder_as_a_tool_leaves_it_gives_the_same_bits(tmp_path_factory, tmp_path, case):
    name, change = CASES[case]
    clean = small_checkpoint(tmp_path_factory, name)
    folder = shutil.copytree(clean, tmp_path / "model")
    change(folder)
    assert answer_of(folder) == answer_of(clean)


@pytest.mark.parametrize("name", ["gemma4_e_series", "gemma4_unified", "llama4_scout", "mllama", "qwen2_vl"])
def test_the_decoder_of_a_multimodal_family_loads_alone(tmp_path_factory, tmp_path, name):
    whole = small_checkpoint(tmp_path_factory, name)
    model = reference_model(whole)
    model.config.text_config.save_pretrained(tmp_path)
    decoder = {f"model.{key}": tensor for key, tensor in model.get_decoder().state_dict().items()}
    decoder = {key.replace("model.model.", "model."): tensor for key, tensor in decoder.items() if "lm_head" not in key}
    decoder["lm_head.weight"] = model.get_output_embeddings().weight
    save_file({key: tensor.contiguous().clone() for key, tensor in decoder.items()}, tmp_path / WEIGHTS)
    checkpoint = open_checkpoint(str(tmp_path))
    assert "_text" in checkpoint.config["model_type"] and not checkpoint.family.modalities
    got = answer(make_engine(tmp_path, dtype="float32"), PROMPT, max_tokens=1, prompt_logprobs=5)
    assert errors(got, PROMPT, reference_logprobs(whole, PROMPT + got.token_ids)).max() < EXACT


def test_structured_output_works_on_a_fine_tune_with_a_token_beyond_the_embedding(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", lambda values: values | {"pad_token": "<|PAD_TOKEN|>"})
    edit_json(folder / "generation_config.json", lambda values: values | {"eos_token_id": 0})
    shape = OutputConstraint(grammar='start: "yes"')
    got = answer(make_engine(folder), PROMPT, structured_outputs=shape, ignore_eos=False, logit_bias={2: 100})
    assert (got.finish_reason, got.token_ids[-1]) == ("stop", 2)
