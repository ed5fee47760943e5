"""Names of models that are on this disk."""

import json

import pytest

from whimbrel.checkpoints.names import ModelFiles, find_model
from whimbrel.core.errors import StartupError

SPLIT = [f"Bird-Q6_K-0000{part}-of-00003.gguf" for part in (1, 2, 3)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my models").mkdir()
    return tmp_path / "my models"


def touch(folder, *names):
    paths = tuple(folder / name for name in names)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def pull(store, path, **blobs):
    layers = [dict(mediaType=f"application/vnd.ollama.image.{kind}", digest=f"sha256:{blobs[kind]}") for kind in blobs]
    (manifest,) = touch(store, f"manifests/{path}")
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return touch(store, *(f"blobs/sha256-{digest}" for digest in blobs.values()))


@pytest.mark.parametrize("name", ["my models", "./my models/", "~/my models/a:b [1].GGUF", "my models/a:b [1].GGUF"])
def test_a_file_is_found_by_its_name_or_its_folders(folder, name):
    model = touch(folder, "a:b [1].GGUF")
    touch(folder, "._a:b [1].GGUF", "config.json", "imatrix.gguf")
    assert find_model(name) == ModelFiles(folder, model)


@pytest.mark.parametrize("name", ["", "/config.json", "/model.safetensors"])
def test_a_checkpoint_is_preferred_to_a_gguf_beside_it(folder, name):
    touch(folder, "config.json", "model.safetensors", "converted.gguf")
    assert find_model(f"{folder}{name}") == ModelFiles(folder)


def test_of_several_models_in_a_folder_one_must_be_named(folder):
    models = touch(folder, "Bird-Q4_K_M.gguf", "Bird-Q8_0.gguf")
    with pytest.raises(StartupError, match=r"holds 2 models; name one of Bird-Q4_K_M\.gguf, Bird-Q8_0\.gguf"):
        find_model(str(folder))
    assert find_model(f"{folder}:Q8_0").gguf == models[1:]


@pytest.mark.parametrize("name", ["", f"Q6_K/{SPLIT[0]}", f"Q6_K/{SPLIT[1]}"])
def test_a_split_is_all_of_its_parts(folder, name):
    parts = touch(folder / "Q6_K", *SPLIT)
    (mmproj,) = touch(folder, "mmproj-F16.gguf")
    assert find_model(str(folder / name)) == ModelFiles(folder / "Q6_K", parts, mmproj)
    parts[2].unlink()
    with pytest.raises(StartupError, match=rf"{SPLIT[2]} is missing\. It is one of the 3 parts"):
        find_model(str(folder / name))


@pytest.mark.parametrize(
    ("others", "found"),
    [
        (["mmproj-model-f16.gguf", "Bird-2B-Q8_0.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-model-f16.gguf", "Fish-7B-Q4_0.gguf"], None),
        (["mmproj-Fish-7B-f16.gguf", "Fish-7B-Q4_0.gguf"], None),
        (["mmproj-Fish-7B-Q8_0.gguf", "Fish-7B-Q4_0.gguf", "mmproj-bird-2b-f16.gguf"], "mmproj-bird-2b-f16.gguf"),
        (["Bird-2B.mmproj-f32.gguf", "Bird-2B.mmproj-Q8_0.gguf"], "Bird-2B.mmproj-Q8_0.gguf"),
    ],
)
def test_an_mmproj_beside_the_model_is_found_unless_it_may_be_anothers(folder, others, found):
    model, *_ = touch(folder, "Bird-2B-Q4_K_M.gguf", *others)
    assert find_model(str(model)).mmproj == (found and folder / found)


def test_the_mmproj_that_is_named_wins(folder, tmp_path):
    touch(folder, "Bird.gguf", "mmproj.gguf")
    (own,) = touch(tmp_path, "eyes.gguf")
    assert find_model(str(folder), mmproj="eyes.gguf").mmproj == own
    assert find_model(str(folder), mmproj="none").mmproj is None
    with pytest.raises(StartupError, match=r"--mmproj names ears\.gguf"):
        find_model(str(folder), mmproj="ears.gguf")


@pytest.mark.parametrize(
    "name",
    [
        *("bird.gguf", "files/bird.GGUF", "files/model.safetensors", "./bird", "../bird", "/bird", "~/bird", "a/b/c"),
        *("files/bird/", "C:\\models\\bird", "models/bird", "models/bird:Q8_0", "./bird:Q8_0", "llama3.2:3b", " "),
    ],
)
def test_what_looks_like_a_path_never_goes_to_the_hub(folder, tmp_path, hub, name):
    (tmp_path / "models").mkdir()
    with pytest.raises(StartupError, match=r"does not exist|write ollama:|is empty"):
        find_model(name)
    assert not hub.requests


def test_ollamas_models_are_found_as_it_lists_them(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    model, mmproj, _ = pull(tmp_path, "registry.ollama.ai/library/bird/2b", model="a", projector="b", system="c")
    latest = pull(tmp_path, "registry.ollama.ai/someone/bird/latest", model="d")
    from_hub = pull(tmp_path, "hf.co/Owner/Bird-GGUF/Q8_0", model="e")
    assert find_model("ollama:bird:2b") == ModelFiles(tmp_path / "blobs", (model,), mmproj)
    assert "system prompt" in caplog.text
    assert find_model("ollama:someone/bird").gguf == latest
    assert find_model("ollama:hf.co/owner/bird-gguf:q8_0").gguf == from_hub
    with pytest.raises(StartupError, match=r"no bird on this disk.*Bird-GGUF:Q8_0, bird:2b, someone/bird:latest"):
        find_model("ollama:bird")
    model.unlink()
    with pytest.raises(StartupError, match=r"sha256-a is missing.*ollama pull bird:2b"):
        find_model("ollama:bird:2b")


def test_an_adapter_of_ollamas_is_not_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    pull(tmp_path, "registry.ollama.ai/library/tuned/latest", model="a", adapter="b")
    with pytest.raises(StartupError, match=r"sha256-a with --lora .*sha256-b"):
        find_model("ollama:tuned")
