"""The model families, by the `model_type` of their config."""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from whimbrel.checkpoints.configs.decoder import ModelConfig
from whimbrel.core.errors import StartupError
from whimbrel.core.request import Modality
from whimbrel.core.tasks import Task


@dataclass(frozen=True)
class Family:
    """Classes are named and not imported, since the front end and the worker each need only their own."""

    model: str  # "module:Class" under whimbrel.models.families
    config: str  # "module:Class" under whimbrel.checkpoints.configs
    processor: str | None = None  # "module:Class" under whimbrel.prompts.processors
    modalities: tuple[Modality, ...] = ()
    tasks: tuple[Task, ...] = ("generate",)  # the first holds unless a checkpoint says otherwise
    mtp: str | None = None  # "module:Class" like `model`, of the block with which a checkpoint may guess tokens ahead

    def without_towers(self) -> "Family":
        return replace(self, processor=None, modalities=())

    def config_class(self) -> type[ModelConfig]:
        return _find("whimbrel.checkpoints.configs", self.config)

    def model_class(self) -> Any:
        return _find("whimbrel.models.families", self.model)

    def mtp_class(self) -> Any:
        return self.mtp and _find("whimbrel.models.families", self.mtp)

    def processor_class(self) -> Any:
        return self.processor and _find("whimbrel.prompts.processors", self.processor)


_IMAGES: tuple[Modality, ...] = ("image",)
_PICTURES: tuple[Modality, ...] = ("image", "video")
_ALL_MEDIA: tuple[Modality, ...] = ("image", "audio", "video")
_DECODER_TASKS: tuple[Task, ...] = ("generate", "embed", "score")
_ENCODER_TASKS: tuple[Task, ...] = ("embed", "score")

FAMILIES = {
    "llama": Family("llama:Llama", "llama:LlamaConfig", tasks=_DECODER_TASKS),
    "qwen2": Family("qwen:Qwen2", "qwen:Qwen2Config", tasks=_DECODER_TASKS),
    "qwen3": Family("qwen:Qwen3", "qwen:Qwen3Config", tasks=_DECODER_TASKS),
    "qwen3_moe": Family("qwen:Qwen3Moe", "qwen:Qwen3MoeConfig"),
    "qwen3_5_text": Family("qwen3_5:Qwen35", "qwen3_5:Qwen35TextConfig"),
    "qwen3_5_moe_text": Family("qwen3_5:Qwen35", "qwen3_5:Qwen35MoeTextConfig"),
    "qwen3_next": Family("qwen3_5:Qwen35", "qwen3_5:Qwen3NextConfig"),
    "lfm2": Family("lfm2:Lfm2", "lfm2:Lfm2Config"),
    "lfm2_moe": Family("lfm2:Lfm2", "lfm2:Lfm2MoeConfig"),
    "granitemoehybrid": Family("granite_hybrid:GraniteHybrid", "granite_hybrid:GraniteHybridConfig"),
    "nemotron_h": Family("nemotron_h:NemotronH", "nemotron_h:NemotronHConfig"),
    "gpt_oss": Family("gpt_oss:GptOss", "gpt_oss:GptOssConfig"),
    "gemma2": Family("gemma:Gemma2", "gemma:Gemma2Config"),
    "gemma3_text": Family("gemma:Gemma3", "gemma:Gemma3TextConfig"),
    "mistral": Family("mistral:Mistral", "mistral:MistralConfig"),
    "ministral": Family("mistral:Mistral", "mistral:MistralConfig"),
    "ministral3": Family("mistral:Mistral", "mistral:Ministral3Config"),
    "mixtral": Family("mistral:Mixtral", "mistral:MixtralConfig"),
    "phi3": Family("phi3:Phi3", "phi3:Phi3Config"),
    "smollm3": Family("smollm3:SmolLM3", "smollm3:SmolLM3Config"),
    "granite": Family("granite:Granite", "granite:GraniteConfig"),
    "granitemoe": Family("granite:GraniteMoe", "granite:GraniteMoeConfig"),
    "granitemoeshared": Family("granite:GraniteMoe", "granite:GraniteMoeConfig"),
    "glm4_moe_lite": Family("glm4_moe_lite:Glm4MoeLite", "glm4_moe_lite:Glm4MoeLiteConfig"),
    "gpt2": Family("gpt2:GPT2", "gpt2:GPT2Config"),
    "idefics3": Family("idefics3:Idefics3", "idefics3:Idefics3Config", "idefics3:Idefics3Processor", _IMAGES),
    "smolvlm": Family("idefics3:Idefics3", "idefics3:Idefics3Config", "smolvlm:SmolVLMProcessor", _PICTURES),
    "qwen2_vl": Family("qwen2_vl:Qwen2VL", "qwen2_vl:Qwen2VLConfig", "qwen2_vl:Qwen2VLProcessor", _PICTURES),
    "qwen2_5_vl": Family("qwen2_vl:Qwen25VL", "qwen2_vl:Qwen25VLConfig", "qwen2_vl:Qwen2VLProcessor", _PICTURES),
    "qwen3_vl": Family("qwen3_vl:Qwen3VL", "qwen3_vl:Qwen3VLConfig", "qwen3_vl:Qwen3VLProcessor", _PICTURES),
    "qwen3_vl_moe": Family("qwen3_vl:Qwen3VLMoe", "qwen3_vl:Qwen3VLMoeConfig", "qwen3_vl:Qwen3VLProcessor", _PICTURES),
    "qwen3_5": Family("qwen3_vl:Qwen35VL", "qwen3_5:Qwen35Config", "qwen3_vl:Qwen3VLProcessor", _PICTURES),
    "qwen3_5_moe": Family("qwen3_vl:Qwen35VL", "qwen3_5:Qwen35MoeConfig", "qwen3_vl:Qwen3VLProcessor", _PICTURES),
    "gemma4": Family("gemma4.model:Gemma4", "gemma4:Gemma4Config", "gemma4:Gemma4Processor", _ALL_MEDIA),
    "gemma4_unified": Family(
        "gemma4.model:Gemma4Unified", "gemma4:Gemma4UnifiedConfig", "gemma4:Gemma4UnifiedProcessor", _ALL_MEDIA
    ),
    "gemma3": Family("gemma3_vision:Gemma3WithVision", "gemma3_vision:Gemma3Config", "gemma3:Gemma3Processor", _IMAGES),
    "mistral3": Family("pixtral:Mistral3", "pixtral:Mistral3Config", "pixtral:PixtralProcessor", _IMAGES),
    "lfm2_vl": Family("lfm2_vl:Lfm2VL", "lfm2_vl:Lfm2VLConfig", "lfm2_vl:Lfm2VLProcessor", _IMAGES),
    "lighton_ocr": Family("pixtral:LightOnOcr", "pixtral:LightOnOcrConfig", "pixtral:LightOnOcrProcessor", _IMAGES),
    "llama4": Family("llama4:Llama4", "llama4:Llama4Config", "llama4:Llama4Processor", _IMAGES),
    "mllama": Family("mllama:Mllama", "mllama:MllamaConfig", "mllama:MllamaProcessor", _IMAGES),
    "minicpmv": Family("minicpm:MiniCPM", "minicpm:MiniCPMConfig", "minicpm:MiniCPMProcessor", _PICTURES),
    "minicpmo": Family("minicpm:MiniCPM", "minicpm:MiniCPMConfig", "minicpm:MiniCPMProcessor", _ALL_MEDIA),
    "penguinvl_qwen3": Family(
        "penguinvl:PenguinVL", "penguinvl:PenguinVLConfig", "penguinvl:PenguinVLProcessor", _PICTURES
    ),
    "bert": Family("bert:Bert", "encoder:BertConfig", tasks=_ENCODER_TASKS),
    "roberta": Family("bert:Bert", "encoder:RobertaConfig", tasks=_ENCODER_TASKS),
    "xlm-roberta": Family("bert:Bert", "encoder:RobertaConfig", tasks=_ENCODER_TASKS),
    "modernbert": Family("modernbert:ModernBert", "encoder:ModernBertConfig", tasks=_ENCODER_TASKS),
    "nomic_bert": Family("nomic_bert:NomicBert", "encoder:NomicBertConfig", tasks=("embed",)),
    "whisper": Family("whisper:Whisper", "whisper:WhisperConfig", modalities=("audio",), tasks=("transcribe",)),
}
FAMILIES |= {
    name: replace(family, mtp="qwen3_5_mtp:Qwen35Mtp")
    for name, family in FAMILIES.items()
    if name.startswith(("qwen3_5", "qwen3_next"))
}
# The decoder of a multimodal family, saved alone.
FAMILIES |= {
    f"{name}_text_model" if name == "mllama" else f"{name}_text": FAMILIES[name].without_towers()
    for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma4_unified", "llama4", "mllama")
}
# Where one `model_type` stands for several decoders: by that and the `model_type` of its `text_config`.
_BY_DECODER = {
    ("mistral3", "ministral3"): replace(FAMILIES["mistral3"], config="pixtral:Ministral3WithVisionConfig"),
    ("mistral3", "qwen3"): FAMILIES["lighton_ocr"],  # as LightOnOCR is published
}
_TOWER_KEYS = ("vision_config", "audio_config", "vision_encoder_config", "vision_encoder")


def family_of(config: dict[str, Any]) -> Family:
    model_type = config.get("model_type")
    text_config = config.get("text_config")
    decoder_type = text_config.get("model_type") if isinstance(text_config, dict) else None
    family = _BY_DECODER.get((str(model_type), str(decoder_type))) or FAMILIES.get(str(model_type))
    if family is None:
        raise StartupError(
            f"The architecture {config.get('architectures') or ''} (model_type {model_type!r}) is not supported. "
            f"Choose a model of type {', '.join(sorted(FAMILIES))}."
        )
    has_towers = any(config.get(key) is not None for key in _TOWER_KEYS)
    return family if has_towers or family.processor is None else family.without_towers()


def _find(package: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"{package}.{module}"), attribute)
