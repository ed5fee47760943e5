"""Downloads that fail. The hub's client is replaced by its errors, and its cache is real."""

import errno

import huggingface_hub
import pytest

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import StartupError

NAME, COMMIT = "owner/model", "c" * 40
READ_ONLY = OSError(errno.EROFS, "Read-only file system", "hub")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A model in the cache, as yet without its weights."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    (folder := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    (folder / "config.json").write_text('{"model_type": "minicpmv"}')
    return folder


def fail_with(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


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
def test_a_failed_download_names_its_cause_and_the_remedy(snapshot, monkeypatch, error, message):
    fail_with(monkeypatch, error)
    with pytest.raises(StartupError, match=message):
        open_checkpoint(NAME)


def test_a_model_in_a_read_only_cache_is_used_with_a_warning(snapshot, monkeypatch, caplog):
    (snapshot / "model.safetensors").touch()
    fail_with(monkeypatch, READ_ONLY)
    assert open_checkpoint(NAME).folder == str(snapshot)
    assert "could not be brought up to date" in caplog.text
    with pytest.raises(StartupError, match="Read-only"):
        open_checkpoint(NAME, revision="another")


def test_a_damaged_file_in_the_cache_comes_with_the_command_that_replaces_it(snapshot):
    (snapshot / "config.json").write_text('{"model_ty')
    with pytest.raises(StartupError, match=f"hf download {NAME} config.json --revision {COMMIT} --force-download"):
        open_checkpoint(str(snapshot))
