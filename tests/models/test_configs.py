"""The typed configs: their defaults are transformers', and a bad value is named by its file and key."""

import json
from copy import deepcopy

import pytest
from msgspec.structs import fields
from transformers import CONFIG_MAPPING

from tests.checkpoints import TINY
from tests.driving import make_engine
from tests.models import text_families, tiny_llama4, tiny_minicpm, tiny_mllama, tiny_penguinvl, tiny_pixtral
from tests.models.gemma4_checkpoints import GEMMA4
from tests.models.hybrids import HYBRIDS
from whimbrel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from whimbrel.checkpoints.configs.gemma import Gemma3TextConfig
from whimbrel.checkpoints.configs.gemma4 import Gemma4TextConfig
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import ACTIVATIONS, Section
from whimbrel.checkpoints.families import FAMILIES
from whimbrel.core.errors import StartupError
from whimbrel.models.families import llama

SECTIONS = {"text_config": {}, "vision_config": {}}
FLAT_QWEN2_VL = dict(model_type="qwen2_vl", hidden_size=1536, num_attention_heads=12, num_key_value_heads=2,
                     rope_theta=5e5, rope_scaling=dict(type="mrope", mrope_section=[8, 28, 28]),
                     vision_config=dict(in_chans=3, depth=4))  # fmt: skip
CONFIGS = {
    **{name: {"model_type": name} for name in ("llama", "qwen2", "qwen3", "qwen3_moe")},
    **{name: {"model_type": name} | SECTIONS for name in ("qwen2_vl", "qwen2_5_vl", "llama4", "mllama")},
    **{name: {"model_type": name} | SECTIONS for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
    "lfm2_vl": {"model_type": "lfm2_vl"} | SECTIONS,
    "gemma3": dict(model_type="gemma3", text_config={}, vision_config=dict(patch_size=14)),
    **{
        f"tiny {name}": {"vision_config": tiny_pixtral.VISION} | values for name, values in tiny_pixtral.CONFIGS.items()
    },
    **{name: {"model_type": name, "audio_config": {}} | SECTIONS for name in ("gemma4", "gemma4_unified")},
    **{
        name: dict(model_type=name, text_config=dict(model_type="llama"), vision_config={}, scale_factor=1)
        for name in ("idefics3", "smolvlm")
    },
    **{f"tiny {name}": values | {"model_type": kind} for name, (kind, values) in TINY.items()},
    **{f"tiny gemma4 {name}": values for name, values in GEMMA4.items()},
    "tiny llama4": dict(model_type="llama4", text_config=tiny_llama4.TEXT, vision_config=tiny_llama4.VISION),
    "tiny mllama": dict(model_type="mllama", text_config=tiny_mllama.TEXT, vision_config=tiny_mllama.VISION),
    **{name: {"model_type": name} for name in ("bert", "roberta", "modernbert", "nomic_bert")},
    "whisper": dict(model_type="whisper"),
    **{f"tiny {name}": values | {"model_type": kind} for name, (kind, values) in HYBRIDS.items()},
    **{name: {"model_type": name} for name in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "nemotron_h")},
    "granitemoehybrid": {"model_type": "granitemoehybrid"},
    "flat qwen2_vl": FLAT_QWEN2_VL,
    "old rope": dict(model_type="llama", rope_theta=5e5, rope_scaling=dict(type="linear", factor=2)),
    "yarn added": dict(model_type="qwen3", rope_theta=1e6, rope_scaling=dict(rope_type="yarn", factor=4.0)),
    "nulls": dict(model_type="qwen2", num_attention_heads=64, num_key_value_heads=None, rope_scaling=None),
    "local experts": dict(model_type="qwen3_moe", num_local_experts=16),
}
# Keys that transformers rewrites, and that `assert_same` compares by their effect.
REWRITTEN = {"model_type", "sliding_window", "per_layer_config", "global_head_dim", "num_global_key_value_heads"}
REWRITTEN |= {"full_attn_idxs", "time_step_limit"}  # the one shows in layer_types, and the other has one value only


def typed(config):
    return Checkpoint("folder", config, {}).typed_config


def assert_same(ours, theirs):
    """Each key that both have. Returns how many there were."""
    if isinstance(ours, RopeConfig):
        theirs = theirs | {"rope_type": theirs["rope_type"].replace("axial", "default")}
    if isinstance(ours, Gemma3TextConfig):
        ropes = theirs["rope_parameters"]
        theirs = theirs | {"rope_parameters": ropes["full_attention"], "sliding_rope": ropes["sliding_attention"]}
    count = 0
    for key in {field.name for field in fields(ours)} & theirs.keys() - REWRITTEN:
        mine, other = getattr(ours, key), theirs[key]
        if isinstance(mine, Section):
            count += assert_same(mine, other)
        elif isinstance(mine, dict):
            count += sum(assert_same(mine[name], other[name]) for name in other)
        elif other is not None or mine:
            expected = ACTIVATIONS[other] if "_act" in key else other
            assert json.loads(json.dumps(mine)) == expected, key
            count += 1
    return count


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_reads_as_in_transformers(name):
    config = CONFIGS[name]
    theirs = CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(config))
    saved = json.loads(theirs.to_json_string(use_diff=False))
    for ours in (typed(config), typed(saved)):
        text, their_text = ours.decoder, theirs.get_text_config()
        assert assert_same(ours, saved) >= 10
        for index in range(text.num_hidden_layers):
            if isinstance(text, Gemma4TextConfig):
                for key in ("head_dim", "num_key_value_heads", "sliding_window"):
                    assert getattr(text.of_layer(index), key) == getattr(their_text.per_layer_config[index], key)
            elif hasattr(text, "window"):
                kinds = getattr(their_text, "layer_types", None)
                is_sliding = not kinds or kinds[index] == "sliding_attention"
                assert text.window(index) == (getattr(their_text, "sliding_window", None) if is_sliding else None)


def test_every_family_that_transformers_has_is_compared():
    compared = {FAMILIES[config["model_type"]].config for config in CONFIGS.values()}
    compared |= {FAMILIES[kind].config for kind, _ in text_families.FAMILIES.values()}  # in test_text_variations.py
    assert compared == {family.config for name, family in FAMILIES.items() if name in CONFIG_MAPPING}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(hidden_size="4096"), "hidden_size '4096', which must be a whole number .* without quotes"),
        (dict(hidden_size=4096.5), "hidden_size 4096.5, which must be a whole number"),
        (dict(hidden_size=4100), r"hidden_size 4100, which must be a multiple of num_attention_heads \(32\)"),
        (dict(num_attention_heads=0), "num_attention_heads 0, which must be a whole number from 1"),
        (dict(num_key_value_heads=5), r"num_attention_heads 32, which must be a multiple of num_key_value_heads \(5\)"),
        (dict(num_hidden_layers=10**9), "num_hidden_layers 1000000000"),
        (dict(head_dim=33), "head_dim 33, which must be even"),
        (dict(rms_norm_eps=float("nan")), "rms_norm_eps nan, which must be a finite number"),
        (dict(rope_theta=float("inf")), "rope_theta inf"),
        (dict(rope_scaling={"type": "linear"}), "no factor, which the RoPE of type linear needs"),
        (dict(rope_parameters={"rope_type": "dynamic"}), "rope_parameters.rope_type 'dynamic', which is not supported"),
        (dict(hidden_act="mish"), "hidden_act 'mish', which is not supported; supported are silu"),
        (dict(tie_word_embeddings="false"), "tie_word_embeddings 'false', which must be true or false"),
        (dict(model_type="qwen2", layer_types=["full_attention"]), "layer_types .* each of the 32 layers"),
        (dict(model_type="llama4", text_config=[1]), r"text_config \[1\], which must be an object"),
        (dict(model_type="mllama", text_config={}, vision_config={"patch_size": -1}), "vision_config.patch_size -1"),
        (dict(model_type="minicpmv"), "no version, which this architecture needs"),
        (dict(model_type="qwen3_next", linear_num_key_heads=5), "linear_num_value_heads 32, which must be a multiple"),
        (dict(model_type="lfm2", conv_L_cache=17), "conv_L_cache 17, which must be a whole number from 2 to 16"),
        (
            dict(model_type="nemotron_h", time_step_limit=[0, 0.1]),
            r"time_step_limit \[0, 0.1\], which is not supported",
        ),
    ],
)
def test_a_bad_value_is_named_by_file_and_key(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | change))
    with pytest.raises(StartupError, match=f"{tmp_path}/config.json has {message}"):
        open_checkpoint(str(tmp_path))


def test_what_is_unambiguous_is_read():
    config = typed(dict(model_type="llama", hidden_size=64.0, rms_norm_eps=None, tie_word_embeddings=1))
    assert (config.hidden_size, config.rms_norm_eps, config.tie_word_embeddings) == (64, 1e-6, True)
    published = dict(no_rope_layers=[], attn_temperature_tuning=4)
    assert typed(dict(model_type="llama4", text_config=published)) == typed(dict(model_type="llama4", text_config={}))


def test_a_key_that_comes_twice_is_named(tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"rope_theta": 5e5, "model_type": "llama", "rope_theta": null}')
    assert open_checkpoint(str(tmp_path)).text_config.rope_parameters.rope_theta == 1e4
    assert "config.json has 'rope_theta' more than once" in caplog.text


def _variations(values):
    """The object with one of its values, at any depth, replaced by a strange one."""
    for key, value in values.items():
        for strange in (None, 0, -1, 3, 0.5, float("nan"), "x", [], [0], ["x"], {}, {"a": 1}, True, 10**30):
            yield values | {key: strange}
        if isinstance(value, dict):
            yield from (values | {key: each} for each in _variations(value))


@pytest.mark.parametrize(
    "config",
    [
        *(CONFIGS[f"tiny {name}"] for name in ("qwen3_yarn", "qwen3_moe", "idefics3", "llama4", "mllama")),
        *(
            CONFIGS[f"tiny {name}"]
            for name in ("qwen3_next", "lfm2", "lfm2_moe", "granite_hybrid_moe", "nemotron_h_moe")
        ),
        *(FLAT_QWEN2_VL, GEMMA4["e_series"], GEMMA4["moe"], tiny_penguinvl.CONFIG),
        *(tiny_minicpm.CONFIGS[name] for name in ("v4.0", "o4.5")),
        *(
            values | {"model_type": kind}
            for name, (kind, values) in text_families.FAMILIES.items()
            if name in ("gpt_oss", "gemma3", "ministral3", "phi4_mini", "smollm3", "glm4_moe_lite", "gpt2")
        ),
    ],
)
def test_no_value_raises_anything_but_a_message(config):
    num_refused = 0
    for variation in _variations(config):
        try:
            typed(variation)
        except StartupError:
            num_refused += 1
    assert num_refused > 50


def test_a_bug_of_ours_is_not_blamed_on_the_config(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(llama, "stretched_positions", None)
    with pytest.raises(TypeError):
        make_engine(tiny_checkpoint("qwen3"))
