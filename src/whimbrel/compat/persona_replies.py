"""The fields that the persona server's clients read in /health and in a reply."""

from typing import Any, Self

from msgspec import Struct

from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.system_prompt import SystemPrompt


class Timing(Struct):
    elapsed_seconds: float


class SystemPromptUse(Struct):
    default_injected: bool
    sha256: str | None

    @classmethod
    def of(cls, injected: SystemPrompt | None) -> Self:
        return cls(injected is not None, injected.sha256 if injected else None)


class PersonaState(Struct, kw_only=True):
    backend: str = "whimbrel"
    model: str
    modalities: list[str]
    context_tokens: int
    attention_implementation: str = "paged"
    default_system_prompt: bool
    system_prompt_file: str | None
    system_prompt_sha256: str | None
    system_prompt_bytes: int
    system_prompt_chars: int
    system_prompt_lines: int
    image_max_soft_tokens: int | None
    lora_scale: float | None
    lora_modules: int
    adapter_tensor_count: int
    adapter_nonzero_tensors: int
    load_seconds: float
    cuda_available: bool
    cuda_allocated_bytes: int | None
    device_map: dict[str, str]

    @classmethod
    def of(cls, served: ServedModel, load_seconds: float, **more: Any) -> Self:
        """`more` are the fields of a subclass."""
        prompt, adapters, device = served.system_prompt, served.adapters, served.info.device
        return cls(
            model=served.names[0],
            modalities=["text", *served.prompts.modalities],
            context_tokens=served.info.context_tokens,
            default_system_prompt=prompt is not None,
            system_prompt_file=prompt.file_name if prompt else None,
            system_prompt_sha256=prompt.sha256 if prompt else None,
            system_prompt_bytes=prompt.num_bytes if prompt else 0,
            system_prompt_chars=len(prompt.text) if prompt else 0,
            system_prompt_lines=len(prompt.text.splitlines()) if prompt else 0,
            image_max_soft_tokens=served.prompt_settings.max_image_tokens,
            lora_scale=adapters.scales.get(0, 0.0) if adapters.infos else None,
            lora_modules=sum(info.num_modules for info in adapters.infos),
            adapter_tensor_count=sum(info.num_tensors for info in adapters.infos),
            adapter_nonzero_tensors=sum(info.num_nonzero_tensors for info in adapters.infos),
            load_seconds=round(load_seconds, 3),
            cuda_available=device == "cuda",
            cuda_allocated_bytes=None if device == "cuda" else 0,
            device_map={"": device},
            **more,
        )
