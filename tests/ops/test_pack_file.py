import json
import os
import shutil
import sys
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import xxhash

from tests.driving import answer, make_engine
from tests.models import tiny_minicpm, tiny_penguinvl
from whimbrel.cli.main import main
from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu import pack_file
from whimbrel.ops.cpu.packing import Packer
from whimbrel.system import cache_folder


@pytest.fixture
def folder(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "model")


def ask(folder, quantization="int8", **settings):
    return answer(make_engine(folder, quantization=quantization, **settings), [5, 6, 7], max_tokens=3)


def packs():
    return sorted(pack_file.pack_folder().glob("*.pack"))


def test_a_second_start_neither_packs_nor_hashes_the_checkpoint(folder, monkeypatch):
    first = ask(folder)
    monkeypatch.setattr(pack_file, "_write", None)
    monkeypatch.setattr(cache_folder, "file_digest", None)
    assert ask(folder) == first


def test_a_pack_is_named_by_content_precision_and_layout(folder, tmp_path, monkeypatch):
    first = ask(folder)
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
    pack.write_bytes(DAMAGE[damage](whole))
    assert ask(folder) == first and pack.read_bytes() == whole


def test_an_interrupted_start_leaves_no_pack(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    ask(folder, None)
    monkeypatch.setattr(Packer, "_column_factors", interrupt)
    monkeypatch.setenv("WHIMBREL_ISA", "portable")  # no self-check, which packs too
    with pytest.raises(KeyboardInterrupt):
        ask(folder)
    assert len([path for path in pack_file.pack_folder().iterdir() if path.suffix != ".lock"]) == 1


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
    assert [path for path in pack_file.pack_folder().iterdir() if path.suffix != ".lock"] == []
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


def test_a_second_start_writes_nothing_so_both_folders_may_be_read_only(folder, tmp_path, caplog):
    first = ask(folder)
    modes = {path: path.stat().st_mode for path in tmp_path.rglob("*")}
    for path in modes:
        path.chmod(0o555)
    ask(folder)  # the weights have a new change time, and root may note their digest again
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    try:
        assert ask(folder) == first and caplog.text == ""
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == stamps
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


# The name and digest of packs that users have stored. If the bytes must change, raise LAYOUT_VERSION.
STORED = {
    ("minicpm", None): ("6c70ae3b6e65a26ffdf0905c5d4fefa9", "08cbb20bbe4463114cda9fc60bfbf3b0"),
    ("minicpm", "int8"): ("dce39e180ef2c7b1e0d505ff48c72cf6", "6ad2c303d50c3a8897d13714d8b8f536"),
    ("minicpm", "int4"): ("68ec5bbb1f7e4181a110550ce547f2b9", "feff555837ee26011a858711bd456504"),
    ("penguinvl", "int4"): ("1787bbdffc26c2db3793e692c145f385", "74bfb6049c530f1025c9bbcb9ec8bc0b"),
}


@pytest.mark.parametrize(("family", "quantization"), STORED)
def test_the_stored_format_has_not_changed(tmp_path, monkeypatch, family, quantization):
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(tmp_path / "cache"))
    write = {"minicpm": partial(tiny_minicpm.write, "o4.5"), "penguinvl": tiny_penguinvl.write}[family]
    ask(write(tmp_path), quantization)
    name, digest = STORED[family, quantization]
    content = (tmp_path / "cache" / "packs" / f"{name}.pack").read_bytes()
    assert json.loads(content[:4096]).items() >= {"name": name, "digest": digest, "layout": 1}.items()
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


def test_the_cache_command_lists_and_clears(folder, capsys):
    engine = make_engine(folder, quantization="int4")
    first = answer(engine, [5, 6, 7])
    assert main(["cache"]) == 0
    assert f"int4     {folder}" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and packs() == []
    assert answer(engine, [5, 6, 7]) == first
