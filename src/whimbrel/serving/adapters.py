"""Which adapters a request runs with: by a server's names and ids, or by a LoRARequest."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whimbrel.checkpoints.adapters import adapter_uses, read_adapter
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import AdapterInfo, AdapterUse
from whimbrel.core.settings import MAX_LORA_SCALE, EngineSettings

_ADAPTER_FILES = ("adapter_*", "chat_template.*", "tokenizer_config.json")


@dataclass(frozen=True)
class LoRARequest:
    """The PEFT adapter in the folder `lora_path`. It is known by its content: the name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class AdapterFolders:
    """Reads a folder again only when its files have changed, since that means hashing all of it."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[object, AdapterInfo]] = {}

    def read(self, request: LoRARequest) -> AdapterInfo:
        if not isinstance(request, LoRARequest) or not isinstance(request.lora_path, str | os.PathLike):
            raise RequestError(f"lora_request must be a LoRARequest(name, id, path), not {request!r:.100}.", "lora")
        folder = Path(request.lora_path).expanduser().absolute()
        try:
            stats = [file.stat() for pattern in _ADAPTER_FILES for file in sorted(folder.glob(pattern))]
            stamp = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
            if folder not in self._known or self._known[folder][0] != stamp:
                self._known[folder] = stamp, read_adapter(str(request.lora_name), str(folder)).info
        except (StartupError, OSError) as error:
            raise RequestError(str(error), "lora") from None
        return self._known[folder][1]


class ServedAdapters:
    """The adapters that were loaded at the start. An adapter's id is its place among them."""

    def __init__(self, settings: EngineSettings, infos: Sequence[AdapterInfo]) -> None:
        self.infos = tuple(infos)
        first_named = int(settings.lora is not None)
        self.ids_by_name = {info.name: place for place, info in enumerate(infos) if place >= first_named}
        # By id, for requests that bring no scales of their own.
        self.scales: dict[int, float] = {0: settings.lora_scale} if settings.lora else {}

    def choose(self, model: str | None = None, entries: Any = None) -> tuple[AdapterUse, ...]:
        """`entries` replace the server's scales. The adapter that `model` names is at 1, unless they list it."""
        named = {self.ids_by_name[model]: 1.0} if model in self.ids_by_name else {}
        scales = self.scales | named if entries is None else named | self.read_scales(entries)
        return adapter_uses((self.infos[place].digest, scale) for place, scale in scales.items())

    def read_scales(self, entries: Any) -> dict[int, float]:
        """From llama.cpp's form, a list of {"id", "scale"}."""
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise RequestError('Adapters are given as a list, such as [{"id": 0, "scale": 0.5}].', "lora")
        scales: dict[int, float] = {}
        for entry in entries:
            place, scale = entry.get("id"), entry.get("scale")
            if type(place) is not int or not 0 <= place < len(self.infos):
                known = "/lora-adapters lists the ids" if self.infos else "start the server with --lora"
                raise RequestError(f"No adapter has the id {place!r:.60}; {known}.", "lora")
            if not isinstance(scale, int | float) or isinstance(scale, bool) or not abs(scale) <= MAX_LORA_SCALE:
                wanted = f"a number from {-MAX_LORA_SCALE} to {MAX_LORA_SCALE}"
                raise RequestError(f"The scale of adapter {place} must be {wanted}, not {scale!r:.60}.", "lora")
            if place in scales:
                raise RequestError(f"Adapter {place} is listed twice; give it one scale.", "lora")
            scales[place] = float(scale)
        return scales
