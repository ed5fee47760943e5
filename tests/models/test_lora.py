import shutil
from contextlib import contextmanager
from random import Random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from peft.helpers import rescale_adapter_scale
from safetensors.torch import load_file

from tests.driving import drain, make_request, run
from tests.models.adapters import (
    PROJECTIONS,
    low_rank,
    merged_checkpoint,
    small_checkpoint,
    text_adapter,
    uses,
    write_adapter,
)
from tests.models.image_families import QUESTION, make_engine, noise, prepare
from tests.models.oracle import EXACT, errors, reference_model
from whimbrel.checkpoints.adapters import adapter_uses, read_adapter
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.settings import EngineSettings

PROMPT = Random(0).choices(range(20, 250), k=70)
Q_PROJ, Q_SHAPE = "model.layers.0.self_attn.q_proj", (256, 96)
DECODER = rf".*language_model.*\.({'|'.join(PROJECTIONS)})"


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return small_checkpoint(tmp_path_factory, "qwen3")


@pytest.fixture(scope="module")
def adapters(qwen3, tmp_path_factory):
    """Two on every layer, and one on a single module."""
    whole = [text_adapter(qwen3, tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]
    return [*whole, write_adapter(tmp_path_factory.mktemp("adapter"), low_rank(Q_PROJ, *Q_SHAPE))]


def engine_with(checkpoint, adapters, **settings):
    return make_engine(checkpoint, lora_modules={f"a{at}": folder for at, folder in enumerate(adapters)}, **settings)


def request_with(*folders_and_scales, prompt=PROMPT, request_id="r", **sampling):
    return replace(make_request(prompt, request_id, **sampling), adapters=uses(*folders_and_scales))


@contextmanager
def trained(checkpoint, folder, **options):
    """PEFT's own model, with an adapter that it has saved in `folder`."""
    torch.manual_seed(0)
    model = get_peft_model(reference_model(checkpoint), LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    try:
        for name, weight in model.requires_grad_(False).named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.15)
        model.save_pretrained(folder)
        yield model.eval()
    finally:
        model.unload()
        reference_model.cache_clear()


def assert_matches_peft(checkpoint, folder, scale=1.0, device="cpu", **options):
    with trained(checkpoint, folder, **options) as model, rescale_adapter_scale(model, scale):
        engine = make_engine(checkpoint, lora=folder, dtype="float32", device=device, max_num_batched_tokens=48)
        adapted, base = run(
            engine,
            request_with((folder, scale), prompt_logprobs=5),
            request_with(request_id="base", prompt_logprobs=5),
        )
        logits = model(input_ids=torch.tensor([PROMPT + adapted.token_ids]), use_cache=False).logits
    assert errors(adapted, PROMPT, logits[0].log_softmax(-1).numpy()).max() < EXACT
    assert (
        max(abs(a.logprob - b.logprob) for a, b in zip(adapted.prompt_logprobs, base.prompt_logprobs, strict=True))
        > 0.1
    )


@pytest.mark.parametrize(
    "name, targets",
    [
        ("llama", "all-linear"),
        ("qwen2", "all-linear"),
        ("qwen3_moe", PROJECTIONS[:4]),
        ("qwen2_5_vl", DECODER),
        ("gemma4_e_series", r".*language_model.*(_proj|_projection|_gate)"),
        ("gemma4_moe", r".*language_model.*proj"),
        ("llama4_maverick", DECODER),
    ],
)
def test_logprobs_match_peft(tmp_path_factory, tmp_path, name, targets):
    assert_matches_peft(small_checkpoint(tmp_path_factory, name), tmp_path, 0.45, target_modules=targets)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on the head
@pytest.mark.parametrize(
    "options",
    [
        {"r": 16, "use_rslora": True},
        {"rank_pattern": {"1.mlp.up_proj": 7, "[uk]_proj": 2, "up_proj": 3}, "alpha_pattern": {r"0\..*v_proj": 20}},
        {
            "target_modules": ["v_proj", "gate_proj"],
            "layers_to_transform": [1],
            "lora_dropout": 0.5,
            "fan_in_fan_out": True,
        },
        {"target_modules": ["up_proj", "lm_head"]},
        {"device": "reference"},
    ],
    ids=["rslora", "patterns", "parts of fused layers", "head", "reference ops"],
)
def test_options_match_peft(qwen3, tmp_path, options):
    assert_matches_peft(qwen3, tmp_path, **{"target_modules": PROJECTIONS} | options)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "gemma4_e_series", "mllama", "minicpm", "penguinvl"])
def test_a_text_trained_adapter_acts_on_a_multimodal_model(tiny_checkpoint, tmp_path_factory, tmp_path, name):
    checkpoint = tiny_checkpoint(name) if name == "idefics3" else small_checkpoint(tmp_path_factory, name)
    adapter = text_adapter(checkpoint, tmp_path / "adapter")
    prepared = prepare(
        checkpoint, noise(60, 50), QUESTION, **{"do_image_splitting": False} if name == "idefics3" else {}
    )
    plain = make_request(prepared.prompt, "base", max_tokens=3)
    adapted = request_with((adapter, 0.5), prompt=prepared.prompt, max_tokens=3)
    base, got = run(make_engine(checkpoint, lora=adapter, dtype="float32"), plain, adapted, tensors=prepared.tensors)
    merged = merged_checkpoint(checkpoint, adapter, 0.5, tmp_path / "merged")
    (expected,) = run(make_engine(merged, dtype="float32"), plain, tensors=prepared.tensors)
    assert [base] == run(make_engine(checkpoint, dtype="float32"), plain, tensors=prepared.tensors)
    assert got.token_ids == expected.token_ids
    assert np.abs(top_logprobs(got) - top_logprobs(expected)).max() < EXACT
    assert np.abs(top_logprobs(got) - top_logprobs(base)).max() > 0.05


def top_logprobs(answer):
    return np.array([entry.top_logprobs for entry in answer.logprobs])


def prompt_logprobs(answer):
    return np.array([entry.logprob for entry in answer.prompt_logprobs])


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_bits_depend_on_neither_the_batch_nor_what_else_is_loaded(qwen3, adapters, quantization):
    first, second, third = adapters
    mixes = [[], [(first, 1)], [(first, 0.45)], [(second, -1)], [(third, 2)], [(second, 0.3), (first, 0.7), (third, 1)]]
    requests = [request_with(*mix, request_id=str(at), prompt_logprobs=1) for at, mix in enumerate(mixes)]
    alone = [
        run(engine_with(qwen3, [folder for folder, _ in mix], quantization=quantization), request)[0]
        for mix, request in zip(mixes, requests, strict=True)
    ]
    for settings in ({"max_num_batched_tokens": 100}, {"enforce_eager": True, "threads": 2}):
        assert run(engine_with(qwen3, adapters, quantization=quantization, **settings), *requests) == alone
    assert len({prompt_logprobs(answer).tobytes() for answer in alone}) == len(mixes)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_an_adapter_adds_no_more_error_than_its_base_has(qwen3, adapters, quantization):
    def scores(**settings):
        requests = [request_with(*mix, request_id=str(mix), prompt_logprobs=0) for mix in ([], [(adapters[0], 1)])]
        return np.array([prompt_logprobs(each) for each in run(engine_with(qwen3, adapters, **settings), *requests)])

    exact = scores(dtype="float32")
    # An adapter is held in bfloat16. Beside an int16 cache, a base that is stored in bfloat16 has next to no error.
    base_error, adapted_error = np.abs(scores(quantization=quantization, kv_cache_dtype="bfloat16") - exact).mean(
        axis=1
    )
    assert adapted_error < 3 * base_error
    assert adapted_error < np.abs(exact[1] - exact[0]).mean() / 2


def test_kv_is_shared_only_under_the_same_adapter_and_scale(qwen3, adapters):
    mixes = [[(adapters[0], 1)], [(adapters[1], 1)], [(adapters[1], 0.5)], []]
    engine, uncached = engine_with(qwen3, adapters), engine_with(qwen3, adapters, enable_prefix_caching=False)
    for num_cached_tokens in (0, 64):
        for mix in mixes:
            (got,) = run(engine, request_with(*mix))
            assert ([got], got.num_cached_tokens) == (run(uncached, request_with(*mix)), num_cached_tokens)


def test_new_weights_under_an_old_name_are_a_new_adapter(qwen3, adapters, tmp_path):
    engine, reference = make_engine(qwen3), engine_with(qwen3, adapters)
    for source in adapters[:2]:
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
        engine.load_adapter(read_adapter("persona", tmp_path).info)
        assert run(engine, request_with((tmp_path, 1))) == run(reference, request_with((source, 1)))


def test_loading_or_refusing_an_adapter_leaves_running_requests_alone(qwen3, adapters, tmp_path):
    engine = make_engine(qwen3, enable_prefix_caching=False, max_num_batched_tokens=40)
    (expected,) = run(engine, request_with())
    engine.add(request_with())
    assert engine.step() == []
    misfit = read_adapter("misfit", write_adapter(tmp_path, low_rank(Q_PROJ, 256, 64))).info
    with pytest.raises(RequestError, match="another model"):
        engine.load_adapter(misfit)
    with pytest.raises(RequestError, match="has changed"):
        engine.load_adapter(replace(misfit, path=str(adapters[0])))
    with pytest.raises(RequestError, match="not loaded"):
        engine.add(request_with((tmp_path, 1), request_id="other"))
    engine.load_adapter(read_adapter("late", adapters[0]).info)
    assert drain(engine) == {"r": expected}


def test_the_engine_lists_its_adapters_with_their_counts(qwen3, adapters, tmp_path):
    tensors = low_rank(Q_PROJ, *Q_SHAPE) | low_rank(Q_PROJ.replace("0", "1"), *Q_SHAPE)
    tensors[f"base_model.model.{Q_PROJ}.lora_B.weight"].zero_()
    persona = write_adapter(tmp_path / "persona", {key: tensor.bfloat16() for key, tensor in tensors.items()})
    listed = make_engine(qwen3, lora=persona, lora_modules=[f"other={adapters[0]}"]).info.adapters
    counts = [(info.name, info.num_modules, info.num_tensors, info.num_nonzero_tensors) for info in listed]
    assert counts == [("persona", 2, 4, 3), ("other", 14, 28, 28)]


def test_a_digest_follows_what_shapes_the_answer(adapters, tmp_path):
    def digest(**config):
        return read_adapter("", write_adapter(tmp_path, tensors, **config)).info.digest

    tensors = load_file(adapters[0] / "adapter_model.safetensors")
    assert digest() == digest(lora_dropout=0.1) == read_adapter("elsewhere", adapters[0]).info.digest
    assert len({digest(), digest(lora_alpha=7), digest(use_rslora=True)}) == 3


@pytest.mark.parametrize(
    "option, value",
    [
        *[(name, True) for name in ("use_dora", "lora_bias", "use_qalora", "an_option_of_a_later_peft")],
        *[("init_lora_weights", name) for name in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")],
        *[(name, [1]) for name in ("trainable_token_indices", "alora_invocation_tokens", "layer_replication")],
        ("target_parameters", ["mlp.experts.down_proj"]),
        *[(name, {"top_k": 2}) for name in ("use_bdlora", "arrow_config")],
        *[("bias", "some"), ("peft_type", "IA3"), ("lora_alpha", "big"), ("rank_pattern", {"(": 4})],
    ],
)
def test_options_that_change_the_maths_are_refused_by_name(tmp_path, option, value):
    with pytest.raises(StartupError, match=f"cannot be used: .*{option}"):
        read_adapter("", write_adapter(tmp_path, low_rank(Q_PROJ, *Q_SHAPE), **{option: value}))


def _scaled(factor):
    return {key: tensor * factor for key, tensor in low_rank(Q_PROJ, *Q_SHAPE).items()}


@pytest.mark.parametrize(
    "tensors, complaint",
    [
        ({}, "no module is adapted"),
        (_scaled(0), "all zero.*q_proj"),
        (_scaled(torch.nan), "NaNs.*q_proj.lora_A"),
        (_scaled(1e30), "huge.*q_proj.lora_A"),
        (dict([_scaled(1).popitem()]), "missing from .*q_proj"),
        (_scaled(1) | {f"{Q_PROJ}.lora_magnitude_vector": torch.ones(256)}, "no use for .*lora_magnitude_vector"),
        (_scaled(1) | low_rank("model.layers.9.mlp.up_proj", 202, 96), r"nothing named model\.layers\.9"),
        (_scaled(1) | low_rank(f"model.{Q_PROJ}", *Q_SHAPE), "second update.*q_proj"),
        (low_rank(Q_PROJ, 128, 96), "other shapes in .*q_proj"),
        (_scaled(1) | {"base_model.model.score.weight": torch.ones(2, 96)}, "nothing named score.weight"),
        (_scaled(1) | {"lm_head.weight": torch.ones(1005, 96)}, "merge_and_unload.*adds tokens to lm_head"),
        (_scaled(1) | {"model.norm.weight": torch.ones(95)}, "other shapes in model.norm"),
    ],
)
def test_a_tensor_that_would_go_unused_fails_the_start(qwen3, tmp_path, tensors, complaint):
    with pytest.raises(StartupError, match=complaint):
        make_engine(qwen3, lora=write_adapter(tmp_path, tensors))


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_or_missing_file_fails_the_start(tmp_path, name):
    file = write_adapter(tmp_path, _scaled(1)) / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(StartupError, match=f"cannot be used: .*{name}.*download or copy it again"):
        read_adapter("", tmp_path)
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(StartupError, match=f"{name} is only a Git LFS pointer"):
        read_adapter("", tmp_path)
    file.unlink()
    with pytest.raises(StartupError, match=f"no {name}"):
        read_adapter("", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_a_windows_editor_saved_is_the_same_adapter(tmp_path, encoding):
    expected, file = read_adapter("", write_adapter(tmp_path, _scaled(1))).info, tmp_path / "adapter_config.json"
    file.write_text(file.read_text() + "\r\n", encoding)
    assert read_adapter("", tmp_path).info == expected


@pytest.mark.parametrize(
    "name, module, shape",
    [
        ("qwen2_5_vl", "model.visual.patch_embed.proj", (8, 8)),
        ("qwen3_moe", "model.layers.0.mlp.experts.3.up_proj", (76, 96)),
    ],
)
def test_a_convolution_or_an_expert_is_refused_unless_unchanged(tmp_path_factory, tmp_path, name, module, shape):
    checkpoint = small_checkpoint(tmp_path_factory, name)
    tensors = load_file(text_adapter(checkpoint, tmp_path) / "adapter_model.safetensors") | low_rank(module, *shape)
    with pytest.raises(StartupError, match=f"not experts or convolutions such as {module}"):
        make_engine(checkpoint, lora=write_adapter(tmp_path, tensors))
    tensors[f"base_model.model.{module}.lora_B.weight"].zero_()
    (info,) = make_engine(checkpoint, lora=write_adapter(tmp_path, tensors)).info.adapters
    assert info.num_nonzero_tensors == info.num_tensors - 1


def test_equal_choices_of_adapters_are_equal_requests():
    assert adapter_uses([("b", 1), ("c", 0), ("a", 0.25), ("a", 0.25)]) == adapter_uses([("a", 0.5), ("b", 1.0)])
    for scale in (float("nan"), 1e9, None):
        with pytest.raises(RequestError, match="scale"):
            adapter_uses([("a", scale)])


@pytest.mark.parametrize("entries", [["folder"], ["=folder"], ["a=x", "a=y"], ['{"name": "a"}'], 3])
def test_named_adapters_need_a_name_each(entries):
    with pytest.raises(StartupError, match="--lora-modules must be NAME=PATH"):
        EngineSettings(lora_modules=entries)
