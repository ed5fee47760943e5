"""Find a model by hub name or folder, and read what describes it."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import Struct

from whimbrel.core.errors import StartupError
from whimbrel.core.families import Family, family_of
from whimbrel.core.store import remembered

_DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["model*.safetensors"]


class Checkpoint(Struct, frozen=True):
    """Plain data, so that a worker needs neither the hub nor transformers to build the model."""

    folder: str
    config: dict[str, Any]  # with transformers' defaults filled in
    generation_config: dict[str, Any]

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        for source in (self.generation_config, self.config, self.config.get("text_config") or {}):
            if (ids := source.get("eos_token_id")) is not None:
                return tuple(ids) if isinstance(ids, list) else (ids,)
        return ()


def open_checkpoint(model: str, revision: str | None = None, with_weights: bool = True) -> Checkpoint:
    """Download the model unless it is a folder. No code of the checkpoint's is fetched or run."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = _download(model, revision, with_weights)
    config = read_json(folder / "config.json")
    if family_of(config).in_transformers:
        config = _with_defaults(config, folder)
    generation_file = folder / "generation_config.json"
    return Checkpoint(str(folder.resolve()), config, read_json(generation_file) if generation_file.exists() else {})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path.parent} has no {path.name}; give the folder of a Hugging Face checkpoint.") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read ({error}); download it again.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object; download it again.")
    return content


def _with_defaults(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    if isinstance(text := config.get("text_config"), dict) and "attn_temperature_tuning" in text:
        # Llama 4 was published with 4 for true, which transformers has since come to refuse.
        config = config | {"text_config": text | {"attn_temperature_tuning": bool(text["attn_temperature_tuning"])}}

    def ask_transformers() -> bytes:
        from transformers import CONFIG_MAPPING

        try:
            return CONFIG_MAPPING[config["model_type"]].from_dict(config).to_json_string(use_diff=False).encode()
        except Exception as error:  # each config class rejects values in a way of its own
            raise StartupError(f"{folder / 'config.json'} is not a valid config: {error}") from None

    # Asking imports torch, which takes seconds and 600 MB that a text model has no other use for.
    return json.loads(remembered(f"config {version('transformers')} {json.dumps(config)}", ask_transformers))


def _download(name: str, revision: str | None, with_weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from tqdm.auto import tqdm

    class Patient(tqdm):
        """Shows only once there is something to wait for, so a model that is already here starts quietly."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["delay"] = 1
            super().__init__(*args, **options)

        def display(self, *args: Any, **options: Any) -> None:  # the hub calls `refresh`, which ignores the delay
            if self.format_dict["elapsed"] >= 1:
                super().display(*args, **options)

    def fetch(patterns: list[str]) -> Path:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["onnx/*"], tqdm_class=Patient
            )
        )

    try:
        folder = fetch(_DESCRIPTIONS)
        family_of(read_json(folder / "config.json"))  # refuse an unknown architecture before the large files
        return fetch(_DESCRIPTIONS + _WEIGHTS) if with_weights else folder
    except errors.GatedRepoError:
        advice = f"{name} is gated: accept its terms at huggingface.co/{name}, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        advice = f"{name} has no revision {revision!r}; check --revision."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        advice = f"{name!r} is neither a folder nor a model on the Hugging Face hub; check its spelling."
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        advice = f"{name!r} is not a folder and could not be downloaded ({cause}); check its spelling and the network."
    raise StartupError(advice)
