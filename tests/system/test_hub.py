"""Downloads, by the hub's real client from a hub of our own."""

import errno
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from whimbrel.checkpoints.checkpoint import Checkpoint, GgufFiles, open_checkpoint
from whimbrel.checkpoints.hub_cache import CachedRepository, cache_root
from whimbrel.checkpoints.names import find_model
from whimbrel.cluster.node_files import on_this_machine
from whimbrel.cluster.pin import files_read_by_workers
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings

NAME = "owner/model"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CHECKPOINT = ["config.json", "tokenizer.json", *SHARDS]
SPLIT = [f"Q6_K/Bird-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)]
QUANTS = [f"Bird-{tag}.gguf" for tag in ("BF16", "F16", "IQ4_XS", "Q4_0", "Q4_K_M", "UD-Q4_K_M", "UD-Q5_K_XL", "Q8_0")]
NO_MODELS = ["config.json", "imatrix_unsloth.gguf", "mtp-Bird-Q2_K.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"]
READ_ONLY = OSError(errno.EROFS, "Read-only file system", "hub")


def version(number):
    return {path: f"{path} {number}" for path in CHECKPOINT}


def fail_with(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_the_cache_is_where_the_hubs_client_keeps_it():
    assert str(cache_root()) == constants.HF_HUB_CACHE


def test_a_checkpoint_comes_without_its_other_formats(hub):
    hub.publish(NAME, [*CHECKPOINT, "consolidated.safetensors", "onnx/config.json", "model.py", "model-Q8_0.gguf"])
    assert find_model(NAME).gguf == ()
    assert sorted(hub.downloads) == sorted(CHECKPOINT)


def test_a_checkpoint_that_fails_its_check_costs_no_weights(hub):
    hub.publish(NAME, version(1) | {"config.json": '{"model_type": "unheard_of"}'})
    with pytest.raises(StartupError, match="unheard_of"):
        open_checkpoint(NAME)
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]


@pytest.mark.parametrize(
    ("name", "model", "mmproj"),
    [
        (NAME, ["Bird-Q4_K_M.gguf"], "mmproj-Q8_0.gguf"),
        (f"https://huggingface.co/{NAME}", ["Bird-Q4_K_M.gguf"], "mmproj-Q8_0.gguf"),
        (f"hf.co/{NAME}:q8_0", ["Bird-Q8_0.gguf"], "mmproj-Q8_0.gguf"),
        (f"{NAME}:F16", ["Bird-F16.gguf"], "mmproj-F16.gguf"),
        (f"{NAME}:Q5_K_XL", ["Bird-UD-Q5_K_XL.gguf"], "mmproj-Q8_0.gguf"),
        (f"{NAME}:UD-Q4_K_M", ["Bird-UD-Q4_K_M.gguf"], "mmproj-Q8_0.gguf"),
        (f"{NAME}:Bird-Q4_0.gguf", ["Bird-Q4_0.gguf"], "mmproj-Q8_0.gguf"),
        (f"{NAME}:Q6_K", SPLIT, "mmproj-Q8_0.gguf"),
        (f"{NAME}:Bird-Q6_K-00001-of-00002.gguf", SPLIT, "mmproj-Q8_0.gguf"),
    ],
)
def test_only_the_chosen_files_of_a_gguf_repository_download(hub, name, model, mmproj):
    hub.publish(NAME, [*QUANTS, *SPLIT, *NO_MODELS])
    files = find_model(name)
    assert [part.read_text() for part in files.gguf] == [f"content of {path}" for path in model]
    assert files.mmproj.name == mmproj
    assert sorted(hub.downloads) == sorted([*model, mmproj])


def test_the_mmproj_may_be_named_or_left_out(hub):
    hub.publish(NAME, [*QUANTS, *NO_MODELS])
    assert find_model(NAME, mmproj="none").mmproj is None
    assert find_model(NAME, mmproj="mmproj-F16.gguf").mmproj.name == "mmproj-F16.gguf"
    assert hub.downloads == ["Bird-Q4_K_M.gguf", "mmproj-F16.gguf"]


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_XS", "Q2_K", "Other.gguf"])
def test_a_tag_that_matches_nothing_lists_what_there_is(hub, tag):
    hub.publish(NAME, [*QUANTS, *NO_MODELS])
    with pytest.raises(StartupError, match=rf"has no {tag}\. It has Bird-BF16\.gguf, "):
        find_model(f"{NAME}:{tag}")
    assert not hub.downloads


@pytest.mark.parametrize("files", [CHECKPOINT, [*QUANTS, *NO_MODELS]])
def test_a_cached_model_does_not_ask_the_hub(hub, files):
    hub.publish(NAME, files)
    first = find_model(NAME)
    hub.requests.clear()
    assert find_model(NAME) == first
    assert not hub.requests


def test_naming_the_branch_brings_a_model_up_to_date(hub):
    old = hub.publish(NAME, version(1))
    find_model(NAME)
    new = hub.publish(NAME, version(2))
    assert find_model(NAME).folder.name == old
    assert find_model(NAME, "main").folder.name == new
    assert find_model(NAME).folder.name == new
    assert find_model(NAME, old).folder.name == old


def test_offline_a_bare_repository_is_the_file_that_the_cache_has(hub, monkeypatch):
    hub.publish(NAME, [*QUANTS, *NO_MODELS])
    cached = find_model(f"{NAME}:Q8_0")
    go_offline(monkeypatch)
    assert find_model(NAME) == find_model(f"{NAME}:Q8_0", "main") == cached
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE"):
        find_model(f"{NAME}:Q4_0")


@pytest.mark.parametrize("lost", [SHARDS[1], "tokenizer.json"])
def test_after_a_failed_update_the_newest_whole_copy_is_used(hub, monkeypatch, caplog, lost):
    hub.publish(NAME, version(1))
    find_model(NAME)
    whole = hub.publish(NAME, version(2))
    find_model(NAME, "main")
    hub.publish(NAME, version(9), branch="other")
    find_model(NAME, "other")
    hub.publish(NAME, version(3))
    hub.refused[lost] = "Refused"
    with pytest.raises(errors.LocalEntryNotFoundError):  # another program, which moves `main` first
        huggingface_hub.snapshot_download(NAME, cache_dir=cache_root())
    assert find_model(NAME).folder.name == whole
    assert "could not be brought up to date" in caplog.text
    go_offline(monkeypatch)
    assert find_model(NAME).folder.name == whole


def test_a_gated_model_needs_no_token_once_it_is_cached(hub):
    hub.publish(NAME, version(1))
    hub.refused = dict.fromkeys(CHECKPOINT, "GatedRepo")
    with pytest.raises(StartupError, match="is gated"):
        find_model(NAME)
    refused, hub.refused = hub.refused, {}
    cached = find_model(NAME)
    hub.publish(NAME, version(2))
    hub.refused = refused
    assert find_model(NAME, "main") == cached


def test_a_wrong_name_or_revision_is_named(hub):
    hub.publish(NAME, CHECKPOINT)
    with pytest.raises(StartupError, match="neither a folder nor a model"):
        find_model("owner/modle")
    with pytest.raises(StartupError, match="no revision 'v2'"):
        find_model(NAME, "v2")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "no room to download owner/model .*HF_HOME"),
        (RuntimeError("IO Error: No space left on device (os error 28)"), "no room to download"),
        (READ_ONLY, "Read-only file system.*HF_HOME"),
        (PermissionError(errno.EACCES, "Permission denied", "hub"), "Permission denied.*HF_HOME"),
        (Exception("peer closed connection"), "peer closed connection.*network"),
        (TimeoutError(), "TimeoutError.*network"),
    ],
)
def test_a_failed_download_names_its_cause_and_the_remedy(hub, monkeypatch, error, message):
    hub.publish(NAME, CHECKPOINT)
    fail_with(monkeypatch, error)
    with pytest.raises(StartupError, match=message):
        find_model(NAME)


def test_a_model_in_a_read_only_cache_of_an_older_client_is_used_with_a_warning(hub, monkeypatch, caplog):
    hub.publish(NAME, CHECKPOINT)
    hub.publish(NAME, version(2), branch="another")
    cached = find_model(NAME)
    shutil.rmtree(CachedRepository(NAME).folder / "trees")
    fail_with(monkeypatch, READ_ONLY)
    assert find_model(NAME) == cached
    assert "could not be brought up to date" in caplog.text
    with pytest.raises(StartupError, match="Read-only"):
        find_model(NAME, "another")


def test_a_damaged_file_in_the_cache_comes_with_the_command_that_replaces_it(hub):
    commit = hub.publish(NAME, version(1) | {"config.json": '{"model_ty'})
    with pytest.raises(StartupError, match=f"hf download {NAME} config.json --revision {commit} --force-download"):
        open_checkpoint(NAME)


def test_another_machine_fetches_the_very_files_of_the_front_end(hub):
    commit = hub.publish(NAME, [*QUANTS, *SPLIT, *NO_MODELS])
    hub.publish(NAME, ["Newer-Q6_K.gguf"])
    there = f"/elsewhere/models--owner--model/snapshots/{commit}"
    gguf = GgufFiles(f"{there}/{SPLIT[0]}", f"{there}/mmproj-F16.gguf")
    here = on_this_machine(Checkpoint(gguf.model, {}, {}, gguf=gguf), with_weights=True)
    pinned = files_read_by_workers(here, EngineSettings())
    assert [file.read_text() for file in pinned] == [f"content of {path}" for path in (*SPLIT, "mmproj-F16.gguf")]
    assert len(hub.downloads) == 3
    with pytest.raises(StartupError, match="copy it to every node"):
        on_this_machine(Checkpoint("/elsewhere/model", {}, {}), with_weights=True)
