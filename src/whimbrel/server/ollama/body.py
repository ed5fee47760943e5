"""From the bodies of Ollama's /api/chat and /api/generate to requests."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any, Literal

from msgspec import Struct, field

from whimbrel.compat.request_fields import unknown_fields
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import OutputConstraint
from whimbrel.prompts.placed_part import PlacedPart
from whimbrel.server.conversation import Conversation, Parts
from whimbrel.server.request_body import Body, Json, ModelBody
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import ServedModel

# How Ollama loads a model, which here is the server's business.
_LOAD_OPTIONS = (
    *("numa", "num_batch", "num_gpu", "main_gpu", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mmap"),
    *("use_mlock", "embedding_only", "num_thread"),
)


class OllamaOptions(Body, kw_only=True):
    num_predict: int | None = None  # none above 0 sets a limit
    num_ctx: int | None = None  # only says how far `truncate` cuts
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None

    def sampling_arguments(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "min_p", "seed", "stop")}
        arguments["max_tokens"] = self.num_predict if (self.num_predict or 0) > 0 else None
        if self.repeat_last_n == 0:
            return arguments | {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
        return arguments | {
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repeat_penalty or None,
        }


class OllamaBody(ModelBody, kw_only=True):
    options: Json = field(default_factory=dict)
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    truncate: bool = False  # Ollama's default is true
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    cache_salt: str | None = None

    def request(self, served: ServedModel, left_out: list[str]) -> ChatRequest | TextRequest:
        """Adds to `left_out`."""
        raise NotImplementedError

    def left_out(self, content: Json) -> list[str]:
        """Of `content`, which this was read from."""
        options = unknown_fields(self.options, OllamaOptions.__struct_fields__, _LOAD_OPTIONS)
        if self.options.get("repeat_last_n") not in (None, -1, 0):  # penalties cover the whole context
            options.append("repeat_last_n")
        if self.options.get("num_ctx") and not self.truncate:
            options.append("num_ctx")
        names = unknown_fields(content, self.__struct_fields__, ())
        names += [] if self.keep_alive is None else ["keep_alive"]
        return names + [f"options.{name}" for name in options]

    def _request_fields(self, served: ServedModel) -> dict[str, Any]:
        options = OllamaOptions.read(self.options)
        shape = {"json_object": True} if self.format == "json" else {"json": self.format or None}
        sampling = served.sampling(
            **options.sampling_arguments(),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            structured_outputs=OutputConstraint.read(shape, "format"),
            truncate_prompt_tokens=(options.num_ctx or -1) if self.truncate else None,
        )
        return {
            "sampling": sampling,
            "adapters": served.adapters.choose(self.model),
            "cache_salt": self.cache_salt,
            "is_streamed": self.stream is not False,
            "constraint_param": "format",
            "logprobs_param": "top_logprobs",
        }

    def _chat_request(self, served: ServedModel, conversation: Conversation, tools: Any = None) -> ChatRequest:
        think = {"true": True, "false": False}.get(str(self.think).lower(), self.think)
        return ChatRequest(
            **self._request_fields(served),
            messages=conversation.messages(),
            continue_final_message=conversation.ends_in_answer_text,
            tools=tools,
            enable_thinking=think if isinstance(think, bool) else None,
            reasoning_effort=think if isinstance(think, str) else None,
        )


class OllamaFunction(Struct, omit_defaults=True):
    name: str
    arguments: Json | str | None = None
    index: int | None = None


class OllamaCall(Struct):
    function: OllamaFunction
    id: str | None = None


class OllamaTurn(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(OllamaBody, kw_only=True):
    messages: list[OllamaTurn] = field(default_factory=list)
    tools: list[Json] | None = None

    def request(self, served: ServedModel, left_out: list[str]) -> ChatRequest:
        served.limits.check_messages(self.messages)
        conversation = Conversation(served.prompts.modalities)
        open_calls = _OpenCalls(())
        for index, turn in enumerate(self.messages):
            place = f"messages[{index}]"
            parts = _parts(turn.content, turn.images, f"{place}.images")
            match turn.role.lower():
                case "system" | "developer":
                    conversation.add_instructions(parts)
                case "user":
                    conversation.add_question(parts)
                case "assistant":
                    open_calls = _OpenCalls(_add_answer(conversation, turn, parts, index))
                case "tool":
                    conversation.add_result(open_calls.close(turn) or f"call{index}", parts)
                case _:
                    fault = f"{place}.role must be system, user, assistant or tool, not {turn.role!r:.60}."
                    raise RequestError(fault, place)
        left_out += conversation.left_out
        return self._chat_request(served, conversation, self.tools)


class OllamaGenerateBody(OllamaBody, kw_only=True):
    prompt: str = ""
    system: str = ""
    images: list[str] | None = None
    raw: bool = False
    # These are refused unless they are empty.
    suffix: str = ""
    template: str = ""
    context: list[Any] | None = None

    def request(self, served: ServedModel, left_out: list[str]) -> ChatRequest | TextRequest:
        for name in ("suffix", "template"):
            if getattr(self, name):
                raise RequestError(f"{name} is not supported; write the whole prompt, and set raw.", name)
        if self.context:
            raise RequestError("context is not supported; send the conversation to /api/chat.", "context")
        if self.raw and self.system:
            raise RequestError("A raw prompt has no place for system; write it into the prompt.", "system")
        if self.raw or served.prompts.chat_template is None:  # as Ollama treats a model without a template
            images = {"image": [f"data:;base64,{data}" for data in self.images]} if self.images else None
            prompt = "\n\n".join(filter(None, (self.system, self.prompt)))
            return TextRequest(**self._request_fields(served), prompts=[prompt], multi_modal_data=images)
        conversation = Conversation(served.prompts.modalities)
        conversation.add_instructions([self.system])
        conversation.add_question(_parts(self.prompt, self.images, "images"))
        return self._chat_request(served, conversation)


def _parts(text: str | None, images: list[str] | None, param: str) -> Parts:
    placed = [PlacedPart(f"{param}[{at}]", {"type": "image", "data": data}) for at, data in enumerate(images or ())]
    return [*placed, text or ""]


def _add_answer(conversation: Conversation, turn: OllamaTurn, parts: Parts, index: int) -> list[tuple[str, str]]:
    """Returns the id and the name of each call. Most clients send no ids, and templates need them."""
    conversation.add_thinking(turn.thinking or "")
    conversation.add_answer(parts)
    calls = []
    for at, call in enumerate(turn.tool_calls or ()):
        call_id = call.id or f"call{index}_{at}"
        conversation.add_call(call_id, call.function.name, call.function.arguments or {})
        calls.append((call_id, call.function.name))
    return calls


class _OpenCalls:
    """Those of an answer that have no result yet. A result may give the id of its call, the name, both or neither."""

    def __init__(self, calls: Sequence[tuple[str, str]]) -> None:
        self._ids = {place: call_id for place, (call_id, _) in enumerate(calls)}
        self._places: defaultdict[tuple[str, str], list[int]] = defaultdict(list)  # by what a result gives
        for place, (call_id, name) in reversed(list(enumerate(calls))):  # so that the first is popped first
            for given in product((call_id, ""), (name, "")):
                self._places[given].append(place)

    def close(self, result: OllamaTurn) -> str | None:
        """Returns the id of the first open call that it can answer."""
        places = self._places[result.tool_call_id or "", result.tool_name or ""]
        while places:
            if call_id := self._ids.pop(places.pop(), None):
                return call_id
        return result.tool_call_id
