import gc
import json
import os
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

import psutil
import pytest
import xxhash

from tests.driving import answer, make_engine, opened
from tests.models import tiny_minicpm, tiny_penguinvl
from whimbrel.cli.main import main
from whimbrel.cluster import warm_up
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.ops.cpu import pack_file, pack_store
from whimbrel.ops.cpu.packing import Packer
from whimbrel.system import cache_folder, progress


@pytest.fixture
def folder(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "model")


def ask(folder, quantization="int8", **settings):
    return answer(make_engine(folder, quantization=quantization, **settings), [5, 6, 7], max_tokens=3)


def packs():
    return sorted(pack_store.pack_folder().glob("*.pack"))


def test_no_start_hashes_the_checkpoint_or_reads_its_pack_back_and_a_second_does_not_pack(folder, monkeypatch):
    monkeypatch.setattr(cache_folder, "file_digest", None)
    monkeypatch.setattr(pack_store, "matches_digest", None)
    first = ask(folder)
    monkeypatch.setattr(pack_file, "_write", None)
    assert ask(folder) == first


def test_a_pack_that_may_not_have_reached_the_disk_is_read_once_after_a_reboot(folder, monkeypatch):
    ask(folder)
    checks = Mock(wraps=pack_store.matches_digest)
    monkeypatch.setattr(pack_store, "matches_digest", checks)
    monkeypatch.setattr(pack_store, "_boot_id", lambda: "another boot")
    ask(folder)
    ask(folder)
    assert checks.call_count == 1


def test_a_large_model_is_warmed_up_by_its_first_start_only_with_the_same_bits(folder, monkeypatch):
    steps = []
    warm = Engine._warm_up
    monkeypatch.setattr(Engine, "_warm_up", lambda engine: steps.append(warm(engine)))
    monkeypatch.setattr(warm_up, "_ALWAYS_WARMED_BYTES", 0)
    settings = EngineSettings(device="cpu", kv_cache_memory="16MiB")
    first, second = (answer(warm_up.open_engine(opened(str(folder)), settings), [5, 6, 7]) for _ in range(2))
    assert first == second and len(steps) == 1


def test_a_first_start_shows_a_progress_bar_and_a_second_does_not(folder, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LEAST_BYTES", 2**20)
    ask(folder)
    assert "Packing weights: 100%" in capsys.readouterr().err
    ask(folder)
    assert capsys.readouterr().err == ""


def test_a_pack_is_named_by_content_precision_and_layout(folder, tmp_path, monkeypatch):
    first = ask(folder)
    cache_folder.content_digest([folder / "model.safetensors"])  # as a server does once it is idle
    assert ask(shutil.copytree(folder, tmp_path / "copy")) == first and len(packs()) == 1
    assert ask(folder, "int4") != first and len(packs()) == 2
    monkeypatch.setattr(pack_file, "LAYOUT_VERSION", 999)
    assert ask(folder) == first and len(packs()) == 3


def test_new_weights_of_the_same_size_and_time_are_noticed(folder):
    first, file = ask(folder), folder / "model.safetensors"
    facts, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:-20000] + content[-10000:] + content[-10000:])
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert ask(folder) != first


DAMAGE = {
    "one bit": lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:],
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "header": lambda data: b"\xff" * 100 + data[100:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_pack_is_made_again(folder, damage):
    first, [pack] = ask(folder), packs()
    whole = pack.read_bytes()
    facts = pack.stat()
    pack.write_bytes(DAMAGE[damage](whole))
    os.utime(pack, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert ask(folder) == first and pack.read_bytes() == whole


def test_an_interrupted_start_leaves_no_pack(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    ask(folder, None)
    monkeypatch.setattr(Packer, "_column_factors", interrupt)
    monkeypatch.setenv("WHIMBREL_ISA", "portable")  # no self-check, which packs too
    with pytest.raises(KeyboardInterrupt):
        ask(folder)
    assert len(packs()) == 1 and not list(pack_store.pack_folder().glob("*.partial"))


def test_an_unusable_cache_folder_costs_a_warning_and_no_bit(folder, monkeypatch, caplog):
    first = ask(folder)
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(folder / "config.json"))
    assert ask(folder) == first and "cannot be kept" in caplog.text


@contextmanager
def files_limited_to(num_bytes):
    """A write past the limit is cut short and then fails, as on a disk that fills up."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_fills_up_while_packing_costs_a_warning_and_keeps_nothing(folder, caplog):
    with files_limited_to(2**22):
        first = ask(folder)
    assert "cannot be kept" in caplog.text
    assert [path for path in pack_store.pack_folder().iterdir() if path.suffix != ".lock"] == []
    assert ask(folder) == first


def test_a_pack_never_takes_the_last_of_a_disk(folder, monkeypatch, caplog):
    usage = shutil.disk_usage(folder)._replace(free=2**27)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    ask(folder)
    assert packs() == [] and "has 128 MiB free" in caplog.text


def test_half_a_note_is_never_believed(folder):
    with files_limited_to(40):
        first = cache_folder.disk_cached("question", lambda: b"a long answer")
    assert first == b"a long answer"
    assert cache_folder.disk_cached("question", lambda: b"asked again") == b"asked again"


def test_a_second_start_notes_only_its_use_so_both_folders_may_be_read_only(folder, tmp_path, caplog):
    first = ask(folder)
    cache_folder.content_digest([folder / "model.safetensors"])
    modes = {path: path.stat().st_mode for path in tmp_path.rglob("*")}
    for path in modes:
        path.chmod(0o555)
    ask(folder)  # every file has a new change time, and root may note that

    def stamps():
        files = (path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".stamp")
        return {path: path.stat().st_mtime_ns for path in files}

    before = stamps()
    try:
        assert ask(folder) == first and caplog.text == ""
        assert stamps() == before
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


# The digests of packs that users have stored. If the bytes must change, raise LAYOUT_VERSION.
STORED = {
    ("minicpm", None): "08cbb20bbe4463114cda9fc60bfbf3b0",
    ("minicpm", "int8"): "696f06706c2cf010bda928046ae257d3",
    ("minicpm", "int4"): "da0cbe145772e41b27940b94cd9c2393",
    ("penguinvl", "int4"): "a132eb737ab6ef4f2fef96ea67e1052c",
}


@pytest.mark.parametrize(("family", "quantization"), STORED)
def test_the_stored_format_has_not_changed(tmp_path, monkeypatch, family, quantization):
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(tmp_path / "cache"))
    write = {"minicpm": partial(tiny_minicpm.write, "o4.5"), "penguinvl": tiny_penguinvl.write}[family]
    ask(write(tmp_path), quantization)
    digest, [pack] = STORED[family, quantization], packs()
    content = pack.read_bytes()
    assert json.loads(content[:4096]).items() >= {"name": pack.stem, "digest": digest, "layout": 2}.items()
    assert xxhash.xxh3_128_hexdigest(content[4096:]) == digest


def test_a_model_larger_than_memory_runs_from_its_pack_and_is_refused_without_one(folder, monkeypatch, caplog):
    first = ask(folder)
    monkeypatch.setattr(pack_file, "free_memory_bytes", lambda: 2**20)
    assert ask(folder) == first and "exceed the free memory" in caplog.text
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(folder / "config.json"))
    with pytest.raises(StartupError, match="too large for memory"):
        ask(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_weights_past_the_memory_budget_are_read_from_the_offload_folder_with_the_same_bits(folder, tmp_path):
    engine = make_engine(folder, quantization="int8", max_cpu_memory="1MiB", offload_dir=tmp_path / "offload")
    assert answer(engine, [5, 6, 7], max_tokens=3) == ask(folder)
    [pack] = (tmp_path / "offload").glob("*.pack")
    [mapping] = [each for each in psutil.Process().memory_maps() if each.path == str(pack)]
    assert mapping.rss <= 2**20 < pack.stat().st_size


def sized_pack(name, num_bytes, last_used):
    """As the first release left them: no stamp beside it."""
    path = pack_store.pack_folder() / f"{name}.pack"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps({"name": name, "model": name, "precision": "int8"}).encode().ljust(num_bytes))
    os.utime(path, (last_used, last_used))
    return path


def test_a_full_cache_loses_its_least_recently_used_packs_but_none_that_is_mapped(folder, monkeypatch):
    running = make_engine(folder, quantization="int4")
    [mapped] = packs()
    os.utime(mapped.with_suffix(".stamp"), (1, 1))
    ask(folder)
    [used] = set(packs()) - {mapped}
    os.utime(used.with_suffix(".stamp"), (2, 2))
    oldest, older, newer = (sized_pack(f"at-{second}", 2**20, second) for second in (3, 4, 5))
    ask(folder)
    gc.collect()
    num_stored = sum(path.stat().st_size for path in packs())
    monkeypatch.setenv("WHIMBREL_CACHE_SIZE", str(num_stored))
    pack_store.make_space(2**20 + 1)
    assert [path.exists() for path in (mapped, used, oldest, older, newer)] == [True, True, False, False, True]
    running.close()


def test_a_model_past_the_cap_costs_a_warning_and_no_other_pack(folder, monkeypatch, caplog):
    other = sized_pack("other", 5000, 1)
    monkeypatch.setenv("WHIMBREL_CACHE_SIZE", "1MiB")
    ask(folder)
    assert packs() == [other] and "do not fit under WHIMBREL_CACHE_SIZE" in caplog.text


def test_the_default_cap_gives_way_to_the_model_that_is_starting(folder, monkeypatch):
    other = sized_pack("other", 5000, 1)
    monkeypatch.setattr(pack_store, "_DEFAULT_SHARE_OF_DISK", 0)
    ask(folder)
    assert len(packs()) == 1 and not other.exists()


def test_a_cache_that_is_off_is_never_made(folder, monkeypatch, caplog):
    monkeypatch.setenv("WHIMBREL_CACHE_SIZE", "off")
    first = ask(folder)
    assert not cache_folder.cache_folder().exists() and caplog.text == ""
    monkeypatch.setenv("WHIMBREL_CACHE_SIZE", "plenty")
    with pytest.raises(StartupError, match="WHIMBREL_CACHE_SIZE must be a size"):
        ask(folder)
    monkeypatch.delenv("WHIMBREL_CACHE_SIZE")
    assert ask(folder) == first


def test_the_cache_command_verifies(folder, capsys):
    ask(folder)
    whole = packs()
    sized_pack("without-a-digest", 5000, 1)
    assert main(["cache", "verify"]) == 0
    assert packs() == whole and "1 of 2 packs" in capsys.readouterr().out


def test_the_cache_command_lists_and_clears(folder, capsys):
    engine = make_engine(folder, quantization="int4")
    first = answer(engine, [5, 6, 7])
    sized_pack("older-release", 5000, 1)
    assert main(["cache"]) == 0
    listed = capsys.readouterr().out
    assert f"int4     {folder}" in listed and "int8     older-release" in listed
    assert main(["cache", "clear"]) == 0 and packs() == []
    assert answer(engine, [5, 6, 7]) == first
