"""Adapters beyond the decoder's linear layers, and folders as trainers leave them. PEFT saves and loads each."""

import dataclasses
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.driving import drain, make_request, run
from tests.models.adapters import PROJECTIONS, low_rank, small_checkpoint, uses, weights_of, write_adapter
from tests.models.image_families import QUESTION, make_engine, noise, prepare, reference_inputs, write_json
from tests.models.oracle import EXACT, errors, reference_model
from whimbrel.checkpoints.adapters import read_adapter
from whimbrel.core.errors import StartupError
from whimbrel.models.layers.lora import LoraTarget

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on embeddings and tied weights

PROMPT = list(range(20, 90))
Q_PROJ, Q_SHAPE = "model.layers.0.self_attn.q_proj", (256, 96)
fresh_model = reference_model.__wrapped__


def train(checkpoint, folder, **options):
    """Move every tensor that PEFT would train, and save the adapter."""
    torch.manual_seed(0)
    model = get_peft_model(fresh_model(checkpoint), LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def ask(prompt, adapter=None, scale=1, request_id=None, **sampling):
    request = make_request(
        prompt, request_id or f"{adapter} {scale}", max_tokens=3, **{"prompt_logprobs": 3} | sampling
    )
    return replace(request, adapters=uses((adapter, scale)) if adapter else ())


def distance_from_peft(checkpoint, adapter, answer, prompt_ids, **media):
    model = PeftModel.from_pretrained(fresh_model(checkpoint), adapter).eval()
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt_ids + answer.token_ids]), use_cache=False, **media).logits
    return errors(answer, prompt_ids, logits[0].log_softmax(-1).numpy()).max()


def scores(answer):
    return np.array([entry.logprob for entry in answer.prompt_logprobs])


ALL_WHOLE = {"modules_to_save": ["embed_tokens", "lm_head", "norm", "k_proj", "up_proj", "o_proj"]}
TEXT_CASES = {
    "head": ("qwen3", {"modules_to_save": ["lm_head"]}),
    "embedding": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "both tied": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "everything": ("llama", ALL_WHOLE),
    "biases": ("qwen2", {"bias": "all"}),
    "low-rank embedding": ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "low-rank and tied": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "scaled embedding": ("gemma4_e_series", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
}


@pytest.mark.parametrize("case", TEXT_CASES)
def test_saved_modules_and_embeddings_match_peft_and_leave_other_requests_their_bits(tmp_path_factory, tmp_path, case):
    name, options = TEXT_CASES[case]
    checkpoint = small_checkpoint(tmp_path_factory, name)
    adapter = train(checkpoint, tmp_path, **{"target_modules": ["q_proj", "v_proj"]} | options)
    adapted, base = run(make_engine(checkpoint, lora=adapter, dtype="float32"), ask(PROMPT, adapter), ask(PROMPT))
    assert distance_from_peft(checkpoint, adapter, adapted, PROMPT) < EXACT
    assert np.abs(scores(adapted) - scores(base)).max() > 0.05
    assert [base] == run(make_engine(checkpoint, dtype="float32"), ask(PROMPT))


def test_saved_modules_keep_their_bits_in_any_batch_and_work_on_ranks(tmp_path_factory, tmp_path):
    checkpoint = small_checkpoint(tmp_path_factory, "llama")
    adapter = train(checkpoint, tmp_path, target_modules=["q_proj"], bias="all", **ALL_WHOLE)
    requests = [ask(PROMPT, adapter), ask(PROMPT, adapter, 0.3), ask(PROMPT)]
    engine = make_engine(checkpoint, lora=adapter, quantization="int8", enable_prefix_caching=False)
    assert run(engine, *requests) == [run(engine, request)[0] for request in requests]
    with closing(make_engine(checkpoint, lora=adapter, dtype="float32", tensor_parallel_size=2)) as ranks:
        assert distance_from_peft(checkpoint, adapter, run(ranks, requests[0])[0], PROMPT) < EXACT


@pytest.mark.parametrize(
    "name, options",
    [
        ("qwen2_5_vl", {"target_modules": "all-linear"}),
        ("qwen2_vl", {"target_modules": ["qkv"], "modules_to_save": ["merger"]}),
        ("llama4_maverick", {"target_modules": [*PROJECTIONS[:4], "fc1", "linear_1"]}),
    ],
)
def test_an_adapter_that_reaches_a_tower_matches_peft(tmp_path_factory, tmp_path, name, options):
    checkpoint = small_checkpoint(tmp_path_factory, name)
    adapter = train(checkpoint, tmp_path, **options)
    parts = [noise(60, 50), QUESTION]
    prepared, media = prepare(checkpoint, *parts), reference_inputs(checkpoint, *parts)
    banned = {prepared.prompt.media[0].placeholder_id: -100}
    requests = [ask(prepared.prompt, each, logit_bias=banned, prompt_logprobs=None) for each in (None, adapter)]
    engine = make_engine(checkpoint, lora=adapter, dtype="float32", max_num_batched_tokens=8)  # towers take turns
    base, adapted = run(engine, *requests, tensors=prepared.tensors)
    assert engine.executor.adapters.tower_digests
    assert [base] == run(make_engine(checkpoint, dtype="float32"), requests[0], tensors=prepared.tensors)
    del media["input_ids"], media["attention_mask"]
    media["pixel_values"] = media["pixel_values"].float()
    if "mm_token_type_ids" in media:  # they cover the answer too
        media["mm_token_type_ids"] = torch.nn.functional.pad(media["mm_token_type_ids"], (0, len(adapted.token_ids)))
    assert distance_from_peft(checkpoint, adapter, adapted, prepared.prompt.token_ids, **media) < EXACT


@pytest.mark.parametrize("name", ["gemma4_e_series", "minicpm", "mllama", "penguinvl"])
def test_an_adapter_on_every_linear_layer_of_a_tower_equals_the_merged_model(tmp_path_factory, tmp_path, name):
    checkpoint = small_checkpoint(tmp_path_factory, name)
    plain, weights, tensors = make_engine(checkpoint, dtype="float32"), weights_of(checkpoint), {}
    targets = [each for each in plain.executor.adapters.targets if each.is_in_tower and isinstance(each, LoraTarget)]
    for seed, module in enumerate(projection.module for target in targets for projection in target.projections):
        weight = weights[f"{module}.weight"].float()
        halves = low_rank(module, *weight.flatten(1).shape, seed)
        a, b = halves.values()
        tensors |= halves
        weights[f"{module}.weight"] = weight + 0.5 * 6 / 4 * (b @ a).view_as(weight)
    adapter = write_adapter(tmp_path / "adapter", tensors)
    merged = shutil.copytree(checkpoint, tmp_path / "merged", ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(weights, merged / "model.safetensors")
    prepared = prepare(checkpoint, noise(60, 50), QUESTION)
    plain.load_adapter(read_adapter("", adapter).info)
    plain.scheduler.budgets = dataclasses.replace(plain.scheduler.budgets, encoder_rows=1)  # both are under way at once
    base, got = run(plain, ask(prepared.prompt), ask(prepared.prompt, adapter, 0.5), tensors=prepared.tensors)
    (expected,) = run(make_engine(merged, dtype="float32"), ask(prepared.prompt), tensors=prepared.tensors)
    assert np.abs(scores(got) - scores(expected)).max() < EXACT
    assert np.abs(scores(got) - scores(base)).max() > 0.05


def test_an_encoding_is_shared_unless_a_salt_or_an_adapter_of_the_tower_differs(tmp_path_factory, tmp_path):
    checkpoint = small_checkpoint(tmp_path_factory, "qwen2_5_vl")
    tower = train(checkpoint, tmp_path / "tower", target_modules=["qkv"])
    text = train(checkpoint, tmp_path / "text", target_modules=["q_proj"])
    prepared = prepare(checkpoint, noise(60, 50), QUESTION)
    settings = {"lora_modules": {"tower": tower, "text": text}, "enable_prefix_caching": False}
    engine, forgetful = make_engine(checkpoint, **settings), make_engine(checkpoint, encoder_cache_memory=0, **settings)
    plain = ask(prepared.prompt)
    for request, num_encodings in [
        (plain, 1),
        (ask(prepared.prompt, text), 1),
        (ask(prepared.prompt, tower), 2),
        (ask(prepared.prompt, tower, 0.5), 3),
        (replace(plain, adapters=uses((tower, 1), (text, 1))), 3),
        (replace(plain, cache_salt="mine"), 4),
        (plain, 4),
    ]:
        assert run(engine, request, tensors=prepared.tensors) == run(forgetful, request, tensors=prepared.tensors)
        assert len(engine.encoder_cache.entries) == num_encodings


@pytest.mark.parametrize(
    "old, new",
    [
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.", "module.base_model."),
        ("base_model.model.", ""),
        ("model.model.", "model.model._orig_mod."),
        ("layers.0.", "layers.0._fsdp_wrapped_module._checkpoint_wrapped_module."),
        (".weight", ".default.weight"),
        ("norm.", "norm.modules_to_save.default."),
    ],
)
def test_what_trainers_wrap_around_a_module_is_left_out_of_its_name(tmp_path, old, new):
    tensors = low_rank(Q_PROJ, *Q_SHAPE) | {"base_model.model.model.norm.weight": torch.ones(96)}
    renamed = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    options = {"merge_weights": True, "lorap_emb_lr": 1e-6, "loftq_config": {"loftq_bits": 4}}
    adapter = read_adapter("", write_adapter(tmp_path, renamed, **options))
    assert ([*adapter.modules], [*adapter.saved]) == ([Q_PROJ], ["model.norm.weight"])


def test_copies_of_the_base_cost_nothing_even_if_cut_to_the_tokenizer(tmp_path_factory, tmp_path):
    checkpoint = small_checkpoint(tmp_path_factory, "qwen3")
    embedding = weights_of(checkpoint)["model.embed_tokens.weight"][:-3]
    copies = {"model.embed_tokens.weight": embedding.float(), "lm_head.weight": embedding.half()}
    adapter = write_adapter(tmp_path / "with", low_rank(Q_PROJ, *Q_SHAPE) | copies)
    assert sum(bool(target.updates) for target in make_engine(checkpoint, lora=adapter).executor.adapters.targets) == 1
    with pytest.raises(StartupError, match="changes nothing"):
        make_engine(checkpoint, lora=write_adapter(tmp_path / "only", copies))


def test_a_folder_that_is_no_peft_adapter_says_what_it_is(tmp_path):
    folder = write_adapter(tmp_path / "checkpoint-500", low_rank(Q_PROJ, *Q_SHAPE))
    with pytest.raises(StartupError, match=r"one of the folders in it .*checkpoint-500"):
        read_adapter("", tmp_path)
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    shutil.move(folder / "adapter_model.safetensors", folder / "adapters.safetensors")
    with pytest.raises(StartupError, match=r"no adapter_model\.safetensors.*save_pretrained"):
        read_adapter("", folder)
    write_json(folder / "adapter_config.json", {"fine_tune_type": "lora", "lora_parameters": {"rank": 4}})
    with pytest.raises(StartupError, match="MLX's format"):
        read_adapter("", folder)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_an_adapter_that_overflows_harms_neither_its_neighbours_nor_the_next_user_of_its_blocks(
    tmp_path_factory, tmp_path, quantization
):
    checkpoint = small_checkpoint(tmp_path_factory, "qwen3")
    modules = {"mlp.gate_proj": (202, 96), "mlp.up_proj": (202, 96), "mlp.down_proj": (96, 202)}
    tensors = {}
    for module, shape in modules.items():
        tensors |= {key: 9e5 * each.sign() for key, each in low_rank(f"model.layers.0.{module}", *shape).items()}
    adapter = write_adapter(tmp_path, tensors, lora_alpha=9e5)
    settings = {"quantization": quantization, "enable_prefix_caching": False}
    (expected,) = run(make_engine(checkpoint, **settings), ask(PROMPT[:35]))
    engine = make_engine(checkpoint, lora=adapter, **settings)
    engine.add(ask(PROMPT, adapter, 100, "overflows"))
    engine.add(ask(PROMPT[:35], request_id="beside"))
    assert drain(engine) == {"beside": expected}
    assert [request_id for request_id, _ in engine.take_failures()] == ["overflows"]
    later = [ask(PROMPT[:35], request_id=str(number)) for number in range(3)]
    assert run(engine, *later) == [expected] * 3
