"""Find the files of a model that Ollama has pulled to this disk."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from whimbrel.checkpoints.selection import enumerated
from whimbrel.core.errors import StartupError

logger = logging.getLogger(__name__)

# A user's own, then those of the service as Ollama's installer, distributions and the snap set it up.
_STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
_DEFAULT_PREFIX = ("registry.ollama.ai", "library")  # the host and the namespace of a short name
_HOW_TO_PULL = "Only `ollama pull` fetches from its library; `whimbrel pull OWNER/REPO:Q4_K_M` fetches from the hub."
_UNUSED_LAYERS = {"system": "system prompt", "messages": "messages", "params": "parameters", "template": "template"}


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str

    @property
    def kind(self) -> str:
        return self.media_type.rpartition(".")[2]


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None  # a model that runs in Ollama's cloud has none


def pulled_models() -> dict[str, list[Path]]:
    """The files of each model that can be started, its GGUF first."""
    models = {}
    for manifest in (manifest for store in _stores() for manifest in _manifests(store)):
        name = _short_name(manifest.parts[-4:])
        with suppress(StartupError):
            models[name] = list(filter(None, find_ollama_model(name, is_quiet=True)))
    return models


def find_ollama_model(name: str, is_quiet: bool = False) -> tuple[Path, Path | None]:
    """The model's GGUF and its projector. `name` is as `ollama list` prints it."""
    store, manifest = _find_manifest(name)
    try:
        layers = msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers or []
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"{manifest} cannot be read ({error}); run `ollama pull {name}`.") from None
    blobs = {layer.kind: store / "blobs" / Path(layer.digest.replace(":", "-")).name for layer in layers}
    if "model" not in blobs:
        raise StartupError(f"Ollama's {name} has no GGUF file on this disk.")
    if "adapter" in blobs:
        raise StartupError(f"Ollama's {name} has an adapter; name {blobs['model']} with --lora {blobs['adapter']}.")
    for kind in ("model", "projector"):
        if kind in blobs and not os.path.isfile(blobs[kind]):
            raise StartupError(f"{blobs[kind]} is missing or may not be read; run `ollama pull {name}`.")
    unused = [words for kind, words in _UNUSED_LAYERS.items() if kind in blobs]
    if unused and not is_quiet:
        logger.warning(f"Only the GGUF of {name} is read, and not what its Modelfile adds: {', '.join(unused)}.")
    return blobs["model"], blobs.get("projector")


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [Path(os.path.expanduser(store)).absolute() for store in ([chosen] if chosen else _STORES)]


def _find_manifest(name: str) -> tuple[Path, Path]:
    stores = _stores()
    pulled = []
    for store in stores:
        for manifest in _manifests(store):
            parts = manifest.parts[-4:]
            if [part.lower() for part in parts] == _manifest_parts(name):
                return store, manifest
            pulled.append(_short_name(parts))
    if pulled:
        raise StartupError(f"Ollama has no {name} on this disk. It has {enumerated(pulled)}. {_HOW_TO_PULL}")
    raise StartupError(
        f"No model of Ollama's can be read in {', '.join(map(str, stores))}; set OLLAMA_MODELS to its folder, "
        f"and check that you may read it. {_HOW_TO_PULL}"
    )


def _manifests(store: Path) -> list[Path]:
    try:
        return sorted(store.glob("manifests/*/*/*/[!.]*"))
    except OSError:
        return []


def _manifest_parts(name: str) -> list[str]:
    """Host, namespace, model and tag."""
    *prefix, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    return [*_DEFAULT_PREFIX[: max(2 - len(prefix), 0)], *prefix, model, tag or "latest"]


def _short_name(parts: tuple[str, ...]) -> str:
    name = f"{'/'.join(parts[:3])}:{parts[3]}"
    return name.removeprefix(f"{_DEFAULT_PREFIX[0]}/").removeprefix(f"{_DEFAULT_PREFIX[1]}/")
