"""The prompt cache on disk, through engines that come and go. tests/server/test_prompt_cache.py kills real ones."""

import fcntl
import json
import resource
import shutil
import signal
from contextlib import closing, contextmanager
from dataclasses import fields
from random import Random

import pytest
from msgspec.structs import replace

from tests.driving import make_engine, make_request, run
from tests.engine.test_state import ask, message, text, toy_with
from tests.engine.toy import FULL, MEDIA, WINDOW, Toy, with_images
from tests.models.adapters import small_checkpoint, text_adapter, uses
from tests.models.hybrids import write_hybrid
from whimbrel.cli.main import main
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.cache import fingerprint

PROMPT = Random(0).choices(range(20, 250), k=150)
REQUEST = make_request(PROMPT, temperature=0.8, max_tokens=4)


def entries(folder):
    return sorted(folder.rglob("*.entry"))


def restarted(folder, kinds=(FULL,), **options):
    return Toy(kinds).use_disk(folder, **options)


def after_a_start(model, folder, request=REQUEST, **settings):
    with closing(make_engine(model, prompt_cache_dir=folder, **{"threads": 2} | settings)) as engine:
        return run(engine, request)[0]


@contextmanager
def files_of_at_most(num_bytes):
    """Writes fail part of the way, as on a disk that fills up."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("qwen3", {"quantization": "int8"}),
        ("qwen3", {"device": "reference"}),
        ("qwen3", {"kv_cache_dtype": "int8"}),
        ("gemma4_e_series", {}),
        ("qwen3_5", {}),
        ("qwen3_5", {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_a_prompt_outlasts_its_engine_with_the_same_bits(tmp_path_factory, tmp_path, name, settings):
    model = small_checkpoint(tmp_path_factory, name)
    cold = after_a_start(model, tmp_path, **settings)
    warm = after_a_start(model, tmp_path, max_num_seqs=3, kv_cache_memory="64MiB", **settings)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 128)
    assert warm.token_ids == cold.token_ids
    assert warm == cold or "device" in settings  # torch's products depend on the number of rows


def test_a_model_with_no_attention_layer_is_cached_in_memory_and_on_disk(tmp_path):
    model = write_hybrid("nemotron_h", tmp_path / "model", hybrid_override_pattern="M-M")
    engine = make_engine(model, prompt_cache_dir=tmp_path, threads=1)
    cold, together = run(engine, REQUEST, replace(REQUEST, request_id="again"))
    restored = after_a_start(model, tmp_path)
    assert len(engine.kv_cache.groups) == 1 and cold == together == restored
    assert [each.num_cached_tokens for each in (cold, together, restored)] == [0, 128, 128]


def test_an_entry_is_used_only_where_it_would_be_computed_alike(tmp_path_factory, tmp_path, monkeypatch):
    model, folder = small_checkpoint(tmp_path_factory, "qwen3"), tmp_path / "prompts"
    after_a_start(model, folder)

    def num_cached(model=model, request=REQUEST, **settings):
        return after_a_start(model, folder, request, **settings).num_cached_tokens

    copy, retrained, rescaled = (shutil.copytree(model, tmp_path / name) for name in ("copy", "weights", "config"))
    weights = bytearray((retrained / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (retrained / "model.safetensors").write_bytes(weights)
    config = json.loads((rescaled / "config.json").read_text())
    (rescaled / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    adapter = text_adapter(model, tmp_path / "adapter")

    assert num_cached(copy, threads=1, speculation="off", lora=adapter) == 128
    assert num_cached(retrained) == num_cached(rescaled) == 0
    assert num_cached(quantization="int8") == num_cached(dtype="float32") == num_cached(block_size=16) == 0
    assert num_cached(request=replace(REQUEST, cache_salt="tenant")) == 0
    assert num_cached(request=replace(REQUEST, adapters=uses((adapter, 1.0))), lora=adapter) == 0
    assert num_cached(request=replace(REQUEST, adapters=uses((adapter, 1.0))), lora=adapter) == 128
    monkeypatch.setattr(fingerprint, "file_digest", lambda file: "another build")
    assert num_cached() == 0


def test_the_settings_that_the_fingerprint_leaves_out_exist():
    assert set(fingerprint._SETTINGS_THAT_CHANGE_NO_BIT) < {entry.name for entry in fields(EngineSettings)}


def test_a_hybrid_goes_on_from_its_messages_and_its_answer(tmp_path):
    system, question = message(0, 90), message(1, 500)
    first = toy_with(100).use_disk(tmp_path)
    ask(first, system + question, max_tokens=130)
    answer = first.outputs["0"]
    for prompt, num_cached in [(system, 88), (system + question, 588), (system + question + answer, 704)]:
        assert ask(toy_with(100).use_disk(tmp_path), prompt + text(2, 3)) == [num_cached]


def test_a_window_is_read_back_only_as_far_as_it_is_seen(tmp_path):
    prompt = text(0, 101)
    ask(restarted(tmp_path, (FULL, WINDOW)), prompt)
    toy = restarted(tmp_path, (FULL, WINDOW))
    assert ask(toy, prompt, max_tokens=1) == [100] and toy.engine.load().num_restored_tokens == 100
    assert [len(pool.block_of) for pool in toy.pools] == [25, 2]


@pytest.mark.parametrize("kinds", [(FULL,), (MEDIA, FULL)], ids=["placeholders", "cross-attention"])
def test_a_stored_picture_is_not_encoded_again(tmp_path, kinds):
    prompt, toys = with_images(text(0, 30), (7, "1")), []
    for _ in range(2):
        toys.append(restarted(tmp_path, kinds))
        toys[-1].add("r", prompt)
        toys[-1].finish()
    assert [toy.encoded for toy in toys] == [["1"], []] and toys[0].outputs == toys[1].outputs


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:20], lambda old: old[:-1] + b"?", None])
def test_damaged_entries_cost_one_computation(tmp_path, damage, caplog):
    prompt = text(0, 41)
    ask(restarted(tmp_path), prompt, max_tokens=1)
    files = entries(tmp_path)
    contents = [file.read_bytes() for file in files]
    for place, file in enumerate(files):
        file.write_bytes(damage(contents[place]) if damage else contents[place - 1])  # whole, but another's
    toy = restarted(tmp_path)
    assert ask(toy, prompt, max_tokens=1) == [0] and toy.engine.load().num_disk_errors == 10
    assert caplog.text.count("was damaged") == 1
    assert ask(restarted(tmp_path), prompt) == [40]


def test_a_damaged_snapshot_falls_back_on_an_earlier_one(tmp_path):
    prompt = text(0, 203)
    ask(toy_with(100).use_disk(tmp_path), prompt, max_tokens=1)
    deepest = min(tmp_path.rglob("*-1-0.entry"), key=lambda file: file.stat().st_mtime_ns)
    deepest.write_bytes(b"")
    assert ask(toy_with(100).use_disk(tmp_path), prompt) == [192]


def test_a_full_disk_costs_only_time(tmp_path, caplog):
    toy = restarted(tmp_path)
    with files_of_at_most(30):
        ask(toy, text(0, 41))
    assert "cannot be written" in caplog.text and toy.engine.load().num_disk_errors
    assert not entries(tmp_path) and not [*tmp_path.rglob("*.unfinished")]
    ask(toy, text(0, 41))
    assert ask(restarted(tmp_path), text(0, 41)) == [40]


def test_the_folder_may_be_deleted_under_a_running_engine(tmp_path):
    toy = restarted(tmp_path / "prompts")
    ask(toy, text(0, 41))
    shutil.rmtree(tmp_path / "prompts")
    ask(toy, text(1, 41))
    assert ask(restarted(tmp_path / "prompts"), text(1, 41)) == [40]


def test_engines_share_one_cap_and_drop_the_tail_of_what_was_used_least(tmp_path):
    cap_bytes, prompts = 30 * 4096, [text(seed, 49) for seed in range(3)]
    toys = [restarted(tmp_path, cap_bytes=cap_bytes) for _ in range(2)]
    for toy, prompt in zip(toys * 2, [prompts[0], prompts[1], prompts[0], prompts[2]], strict=True):
        ask(toy, prompt, max_tokens=1)
        assert len(entries(tmp_path)) <= 30
    cached = ask(restarted(tmp_path), *prompts, max_tokens=1)
    assert cached[0] == cached[2] == 48 and 0 < cached[1] <= 24
    restarted(tmp_path, cap_bytes=5 * 4096)
    assert len(entries(tmp_path)) <= 5


def test_one_engine_reads_what_another_has_just_written(tmp_path):
    writer, reader = restarted(tmp_path), restarted(tmp_path)
    ask(writer, text(0, 41))
    assert ask(reader, text(0, 41), text(0, 41)) == [40, 40]


def test_a_writer_that_hangs_delays_no_request(tmp_path):
    toy = restarted(tmp_path)
    with open(tmp_path / "prompts-v1/usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        toy.add("r", text(0, 41))
        for _ in range(8):
            toy.step()
        assert len(toy.outputs["r"]) == 6 and not entries(tmp_path)
    toy.finish()
    assert len(entries(tmp_path)) == 11


def test_the_folder_is_private(tmp_path):
    ask(restarted(tmp_path / "new"), text(0, 41))
    assert {each.stat().st_mode & 0o777 for each in tmp_path.rglob("*")} == {0o700, 0o600}


def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--prompt-cache-dir .*file cannot be used"):
        restarted(tmp_path / "file")
    (tmp_path / "prompts-v1").symlink_to(tmp_path)
    with pytest.raises(StartupError, match="is a link"):
        restarted(tmp_path)
    with pytest.raises(StartupError, match="--prompt-cache-size is 100 bytes"):
        restarted(tmp_path / "small", cap_bytes=100)
    with pytest.raises(StartupError, match="needs prefix caching"):
        EngineSettings(prompt_cache_dir=tmp_path, enable_prefix_caching=False)


def test_the_cache_command_lists_verifies_and_clears_prompts(tmp_path, capsys):
    def command(action):
        assert main(["cache", action, "--prompt-cache-dir", str(tmp_path)]) == 0
        return capsys.readouterr().out

    ask(restarted(tmp_path), text(0, 41), max_tokens=1)
    (tmp_path / "notes.txt").write_text("the user's own")
    entries(tmp_path)[0].write_bytes(b"")
    assert "  toy\n" in command("list")
    assert command("verify").startswith("1 of 10 entries were damaged")
    assert command("clear").startswith("Freed")
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["notes.txt", "prompts-v1", "usage"]
