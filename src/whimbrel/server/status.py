"""The server's full state, for /health and --state-file."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import msgspec

from whimbrel.core.errors import StartupError
from whimbrel.server.state import ServerState


def worker_states(state: ServerState) -> list[dict[str, Any]]:
    return [
        {"id": worker.id, "pid": worker.pid, "state": worker.state, "load": msgspec.to_builtins(worker.load)}
        for worker in state.cluster.workers()
    ]


def full_state(state: ServerState) -> dict[str, Any]:
    """Of a server that has loaded its model."""
    service, prompt = state.service, state.system_prompt
    assert service
    adapters, device = service.adapters, service.info.device
    return {
        "status": "ok",
        "backend": "whimbrel",
        "model": state.settings.names[0],
        "modalities": ["text", *service.prompts.modalities],
        "context_tokens": service.info.context_tokens,
        "attention_implementation": "paged",
        "default_system_prompt": prompt is not None,
        "system_prompt_file": prompt and prompt.file_name,
        "system_prompt_sha256": prompt and prompt.sha256,
        "system_prompt_bytes": prompt.num_bytes if prompt else 0,
        "system_prompt_chars": len(prompt.text) if prompt else 0,
        "system_prompt_lines": len(prompt.text.splitlines()) if prompt else 0,
        "image_max_soft_tokens": state.max_image_tokens,
        "lora_scale": adapters.scales.get(0, 0.0) if adapters.infos else None,
        "lora_modules": sum(info.num_modules for info in adapters.infos),
        "adapter_tensor_count": sum(info.num_tensors for info in adapters.infos),
        "adapter_nonzero_tensors": sum(info.num_nonzero_tensors for info in adapters.infos),
        "load_seconds": round(state.load_seconds or 0, 3),
        "cuda_available": device == "cuda",
        "cuda_allocated_bytes": None if device == "cuda" else 0,
        "device_map": {"": device},
        "workers": worker_states(state),
    }


def clear_state_file(state: ServerState) -> None:
    """Launchers wait for the file to appear, so that of an earlier run must go."""
    if state.settings.state_file:
        path = Path(state.settings.state_file)
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a plain file; name one with --state-file.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _draft_of(path).touch()
            _draft_of(path).unlink()
            path.unlink(missing_ok=True)
        except OSError as error:
            raise StartupError(f"{path} cannot be written ({error.strerror}); name another --state-file.") from None


def write_state_file(state: ServerState, status: str = "ok") -> None:
    """A reader sees the old content or the new, never a part. The server outlives a failure, such as a full disk."""
    if state.settings.state_file and state.service:
        path = Path(state.settings.state_file)
        try:
            _draft_of(path).write_text(json.dumps(full_state(state) | {"status": status}, indent=2) + "\n")
            os.replace(_draft_of(path), path)
        except OSError as error:
            logging.getLogger("whimbrel").warning("The state file %s cannot be written: %s.", path, error.strerror)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")
