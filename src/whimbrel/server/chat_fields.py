"""The fields that Messages and Responses take as chat completions do, though neither API has them all."""

from typing import Annotated, Any

from whimbrel.server.request_body import ModelBody, items_as
from whimbrel.serving.served_model import ServedModel


class SamplingFields(ModelBody, kw_only=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    truncate_prompt_tokens: int | None = None


_SAMPLING_NAMES = [name for name in SamplingFields.__struct_fields__ if name not in ModelBody.__struct_fields__]


class ChatFields(SamplingFields, kw_only=True):
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    lora: Annotated[list[Any], items_as("AdapterScale")] | None = None

    def request_fields(self, served: ServedModel, **sampling: Any) -> dict[str, Any]:
        """Those of a ChatRequest. `sampling` has the arguments of SamplingParams that a protocol names in its way."""
        own = {name: getattr(self, name) for name in _SAMPLING_NAMES if getattr(self, name) is not None}
        return {
            "sampling": served.sampling(**sampling | own),
            "adapters": served.adapters.choose(self.model, self.lora),
            "cache_salt": self.cache_salt,
            "is_streamed": bool(self.stream),
            "chat_template_kwargs": self.chat_template_kwargs or {},
            "mm_processor_kwargs": self.mm_processor_kwargs,
        }
