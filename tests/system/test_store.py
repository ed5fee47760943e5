"""`whimbrel pull`, `list` and `rm`, and the refusal of a model that cannot fit. Every cache here is the test's own."""

import json
import os

import pytest

from tests.system.test_names import pull as ollama_pull
from whimbrel.checkpoints.hub_cache import CachedRepository
from whimbrel.checkpoints.names import find_model
from whimbrel.cli.main import main
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.cpu import pack_store
from whimbrel.serving import fit
from whimbrel.serving.loading import find_checkpoint
from whimbrel.serving.settings import ModelSettings

NAME = "owner/model"
GIB = 2**30
SIZES = dict(vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
CHECKPOINT = {"config.json": json.dumps({"model_type": "llama"} | SIZES), "model.safetensors": "w" * 3000}
SPLIT = [f"Q6_K/Bird-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUFS = ["Bird-Q2_K.gguf", "Bird-Q4_K_M.gguf", "Bird-Q8_0.gguf", *SPLIT, "mmproj-F16.gguf"]


@pytest.fixture(autouse=True)
def own_folders(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("WHIMBREL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def whimbrel(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        got = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert got == status, err
        return err if status else out

    return run


def pack_of(model):
    pack_store.pack_folder().mkdir(parents=True, exist_ok=True)
    path = pack_store.pack_folder() / f"{len(pack_store.stored_packs())}.pack"
    path.write_text(json.dumps({"model": str(model), "precision": "int8"}).ljust(pack_store.HEADER_BYTES))
    return path


def rows(listing):
    return [" ".join(line.split()) for line in listing.partition("\n\n")[0].splitlines()[1:]]


def test_a_model_is_pulled_updated_listed_and_removed_without_a_trace(hub, whimbrel):
    hub.publish(NAME, CHECKPOINT)
    whimbrel("pull", NAME)
    commit = hub.publish(NAME, CHECKPOINT | {"model.safetensors": "v" * 3000})
    assert f"at commit {commit[:7]}" in whimbrel("pull", f"hf.co/{NAME}")
    pack = pack_of(find_model(NAME).folder)
    assert rows(whimbrel("list")) == [f"{NAME} hub 6.0 KiB 4.0 KiB (int8)"]
    assert "remove 6.0 KiB of downloads" in whimbrel("rm", NAME, "--dry-run")
    assert pack.exists()
    assert whimbrel("rm", f"https://huggingface.co/{NAME}").endswith("Removed 10.0 KiB.\n")
    assert not pack.exists()
    assert not CachedRepository(NAME).folder.exists()
    assert "no model on this disk" in whimbrel("list")
    assert "is not on this disk" in whimbrel("rm", NAME, status=1)


def test_one_gguf_goes_and_the_others_keep_their_projector(hub, whimbrel):
    hub.publish(NAME, GGUFS)
    packs = [pack_of(find_model(f"{NAME}:{tag}").gguf[0]) for tag in ("Q8_0", "Q6_K", "Q2_K")]
    assert [row.split()[0] for row in rows(whimbrel("list"))] == [f"{NAME}:{tag}" for tag in ("Q2_K", "Q8_0", "Q6_K")]
    assert "name some of" in whimbrel("rm", NAME, status=1)
    assert f"which has {NAME}:Q2_K" in whimbrel("rm", f"{NAME}:Q8_0", f"{NAME}:Q4_0", status=1)
    whimbrel("rm", f"{NAME}:q8_0", f"{NAME}:{SPLIT[1]}")
    assert [pack.exists() for pack in packs] == [False, False, True]
    hub.requests.clear()
    assert find_model(f"{NAME}:Q2_K").mmproj.read_text() == "content of mmproj-F16.gguf"
    assert not hub.requests
    whimbrel("rm", NAME)
    assert not CachedRepository(NAME).folder.exists()


def test_what_the_user_put_in_the_hubs_cache_stays(hub, whimbrel, tmp_path):
    hub.publish(NAME, CHECKPOINT)
    snapshot = find_model(NAME).folder
    (tmp_path / "mine.gguf").write_text("mine")
    (snapshot / "linked.gguf").symlink_to(tmp_path / "mine.gguf")
    (snapshot / "config.json").unlink()
    (snapshot / "config.json").write_text("edited")
    (CachedRepository(NAME).folder / "blobs" / f"{'a' * 64}.1234abcd.incomplete").touch()
    assert "hub, unfinished" in whimbrel("list")
    whimbrel("rm", NAME)
    left = [path for path in CachedRepository(NAME).folder.rglob("*") if not path.is_dir()]
    assert sorted(path.read_text() for path in left) == ["edited", "mine"]


@pytest.mark.parametrize(
    ("name", "origin"),
    [("bird", "bird"), ("bird/config.json", "bird"), ("./ggufs:Q8_0", "ggufs/Bird-Q8_0.gguf"), ("gone", "gone")],
)
def test_of_the_users_own_model_only_the_packs_go(whimbrel, tmp_path, name, origin):
    files = [tmp_path / path for path in ("bird/config.json", "bird/model.safetensors", "ggufs/Bird-Q8_0.gguf")]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    pack, other = pack_of(tmp_path / origin), pack_of(tmp_path / "other")
    assert f"{tmp_path / origin} local {'gone' if name == 'gone' else '4 B'} 4.0 KiB (int8)" in rows(whimbrel("list"))
    whimbrel("rm", name)
    assert (pack.exists(), other.exists()) == (False, True)
    assert all(file.exists() for file in files)


def test_of_ollamas_model_only_the_packs_go_and_not_while_they_are_in_use(whimbrel, tmp_path):
    (blob,) = ollama_pull(tmp_path / "ollama", "registry.ollama.ai/library/bird/latest", model="a")
    pack = pack_of(blob)
    assert rows(whimbrel("list")) == ["ollama:bird:latest Ollama 0 B 4.0 KiB (int8)"]
    with pack.open("rb") as stream:
        pack_store.hold(stream)
        assert "is in use" in whimbrel("rm", "ollama:bird", status=1)
    assert "`ollama rm bird:latest`" in whimbrel("rm", "ollama:bird")
    assert (pack.exists(), blob.exists()) == (False, True)
    assert "ollama pull" in whimbrel("pull", "ollama:fish", status=1)


@pytest.mark.parametrize(("answer", "status"), [("", 1), ("y", 0)])
def test_on_a_terminal_rm_asks_first(whimbrel, tmp_path, monkeypatch, answer, status):
    pack = pack_of(tmp_path / "gone")
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    with open(terminal) as stdin, open(keyboard):
        monkeypatch.setattr("sys.stdin", stdin)
        whimbrel("rm", "gone", status=status)
    assert pack.exists() == bool(status)


@pytest.mark.parametrize(
    ("free", "words"),
    [(12, "--quantization int8 they would take about 8.5 KiB"), (6, "--quantization int4"), (2, "a smaller model")],
)
def test_a_checkpoint_that_cannot_fit_is_not_downloaded(hub, whimbrel, monkeypatch, free, words):
    monkeypatch.setattr(fit, "free_memory_bytes", lambda: free * 1024)
    hub.publish(NAME, CHECKPOINT | {"model.safetensors": "w" * 16 * 1024})
    with pytest.raises(StartupError, match=f"need about 16.0 KiB of memory, and {free}.0 KiB is free.*{words}"):
        find_checkpoint(ModelSettings(model=NAME), EngineSettings(device="cpu"))
    assert hub.downloads == ["config.json"]
    assert "hub, unfinished" in whimbrel("list")
    whimbrel("pull", NAME, *(["--force"] if free == 2 else ["-q", "int4"]))
    whimbrel("pull", NAME)  # what is there is not refused


def test_a_gguf_that_cannot_fit_comes_with_the_largest_that_would(hub, whimbrel, monkeypatch):
    monkeypatch.setattr(fit, "free_memory_bytes", lambda: 7 * GIB)
    hub.publish(NAME, GGUFS)
    hub.sizes = {path: size * GIB for path, size in zip(GGUFS, (2, 4, 8, 3, 3, 1), strict=True)}
    assert f"{NAME}:Q4_K_M would take 5.0 GiB" in whimbrel("pull", f"{NAME}:Q8_0", status=1)
    assert not hub.downloads


def test_a_download_that_the_disk_cannot_hold_does_not_begin(hub, whimbrel):
    hub.publish(NAME, GGUFS)
    hub.sizes["Bird-Q4_K_M.gguf"] = 2**60
    assert "and the disk has" in whimbrel("pull", NAME, "--force", status=1)
    assert not hub.downloads
