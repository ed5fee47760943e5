"""The model families, by the `model_type` of their config."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from whimbrel.core.errors import StartupError
from whimbrel.core.request import Modality


@dataclass(frozen=True)
class Family:
    """Classes are named and not imported, since the front end and the worker each need only their own."""

    model: str  # "module:Class" under whimbrel.models.families
    processor: str | None = None  # "module:Class" under whimbrel.prompts.processors
    modalities: tuple[Modality, ...] = ()
    in_transformers: bool = True  # if not, config.json is read as it stands

    def model_class(self) -> Any:
        return _find("whimbrel.models.families", self.model)

    def processor_class(self) -> Any:
        return self.processor and _find("whimbrel.prompts.processors", self.processor)


FAMILIES = {
    "llama": Family("llama:Llama"),
    "qwen2": Family("qwen:Qwen2"),
    "qwen3": Family("qwen:Qwen3"),
    "qwen3_moe": Family("qwen:Qwen3Moe"),
    "idefics3": Family("idefics3:Idefics3", "idefics3:Idefics3Processor", ("image",)),
    "smolvlm": Family("idefics3:Idefics3", "smolvlm:SmolVLMProcessor", ("image", "video")),
    "qwen2_vl": Family("qwen2_vl:Qwen2VL", "qwen2_vl:Qwen2VLProcessor", ("image", "video")),
    "qwen2_5_vl": Family("qwen2_vl:Qwen25VL", "qwen2_vl:Qwen2VLProcessor", ("image", "video")),
    "gemma4": Family("gemma4.model:Gemma4", "gemma4:Gemma4Processor", ("image", "audio", "video")),
    "gemma4_unified": Family(
        "gemma4.model:Gemma4Unified", "gemma4:Gemma4UnifiedProcessor", ("image", "audio", "video")
    ),
    "llama4": Family("llama4:Llama4", "llama4:Llama4Processor", ("image",)),
    "mllama": Family("mllama:Mllama", "mllama:MllamaProcessor", ("image",)),
    "minicpmv": Family("minicpm:MiniCPM", "minicpm:MiniCPMProcessor", ("image", "video"), False),
    "minicpmo": Family("minicpm:MiniCPM", "minicpm:MiniCPMProcessor", ("image", "audio", "video"), False),
    "penguinvl_qwen3": Family("penguinvl:PenguinVL", "penguinvl:PenguinVLProcessor", ("image", "video"), False),
}


def family_of(config: dict[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(
            f"The architecture {config.get('architectures') or ''} (model_type {model_type!r}) is not supported. "
            f"Choose a model of type {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]


def _find(package: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"{package}.{module}"), attribute)
