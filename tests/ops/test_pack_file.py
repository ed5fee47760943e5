import os
import shutil
import sys

import psutil
import pytest

from tests.driving import answer, make_engine
from whimbrel.cli.main import main
from whimbrel.core import store
from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu import pack_file
from whimbrel.ops.cpu.packing import Packer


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
    monkeypatch.setattr(store, "file_digest", None)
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
