"""How much one request may ask for, at any entry point."""

import json
from dataclasses import dataclass
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import MAX_CHOICES, MAX_LOGPROBS, OutputConstraint, SamplingParams
from whimbrel.core.settings import Settings, flag_name, number, option, whole_number

_COUNTED_LEVELS = 64
_COUNTED_VALUES = 2**20  # of one level; a caller's own data may even contain itself
_COUNTS = (
    "max_messages",
    "max_inputs",
    "max_listed_tokens",
    "max_reply_entries",
    "max_schema_length",
    "max_prompt_characters",
)
# These limits guard a server from strangers. One's own job has them as high as they go, unless it names them.
OFFLINE_DEFAULTS: dict[str, Any] = dict.fromkeys(_COUNTS, 2**31 - 1) | {
    "max_template_seconds": 86400,
    "max_decode_seconds": 1e6,
    "max_recording_seconds": 1e9,
    "max_request_media_bytes": 2**50,
    "limit_mm_per_prompt": dict.fromkeys(("image", "audio", "video"), 2**31 - 1),
}


def _logprob_count(value: Any) -> int:
    """As in vLLM, -1 asks for the most."""
    count = whole_number(-1)(value)
    return MAX_LOGPROBS if count < 0 else min(count, MAX_LOGPROBS)


@dataclass(frozen=True)
class Limits(Settings):
    max_messages: int = option(2**14, "most messages in a conversation", whole_number(1))
    max_n: int = option(128, "most answers to one prompt", whole_number(1, MAX_CHOICES))
    max_answers: int = option(1024, "most answers in one request: its prompts times n", whole_number(1))
    max_inputs: int = option(2**14, "most texts to embed, or documents to rank, in one request", whole_number(1))
    max_stop_strings: int = option(64, "most stop strings in a request", whole_number(0))
    max_stop_length: int = option(1024, "most characters in a stop string", whole_number(1))
    max_listed_tokens: int = option(
        2**20, "most entries of logit_bias and stop_token_ids, times the request's answers", whole_number(0)
    )
    max_logprobs: int = option(100, "most alternatives that are listed for a token", _logprob_count)
    max_reply_entries: int = option(2**22, "most logprobs, or repeated prompt tokens, in a reply", whole_number(1))
    max_schema_length: int = option(2**20, "most characters in a schema, regex, grammar or `tools`", whole_number(1))
    max_recording_seconds: float = option(12 * 3600.0, "longest recording to transcribe", number(0.01, 1e9))

    def check_messages(self, messages: Any, tools: Any = None) -> None:
        """What is malformed is left for their readers to refuse."""
        if isinstance(messages, list | tuple):
            self._check("max_messages", len(messages), "The conversation has {} messages", "messages")
        if tools:
            self.check_schema_size(tools, "tools")
            try:
                text = json.dumps(tools, ensure_ascii=False, separators=(",", ":"), default=str)
            except (TypeError, ValueError, RecursionError):
                return
            self._check("max_schema_length", len(text), "tools has {} characters as JSON", "tools")

    def check_schema_size(self, value: Any, param: str) -> None:
        """Refuse data that is surely too long as text, since writing it out would hold up every stream."""
        num_characters, level = 0, [value]
        for _ in range(_COUNTED_LEVELS):
            containers = [each for each in level if isinstance(each, dict | list)]
            num_characters += sum(map(len, containers)) - len(containers)  # the commas
            num_characters += sum(len(each) for each in level if isinstance(each, str))
            self._check("max_schema_length", num_characters, param + " has {} characters or more", param)
            level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
            if not level or len(level) > _COUNTED_VALUES:
                break

    def check_inputs(self, num_inputs: int, param: str) -> None:
        self._check("max_inputs", num_inputs, param + " has {} entries", param)

    def check_stop_count(self, num_strings: int) -> None:
        self._check("max_stop_strings", num_strings, "stop has {} strings", "stop")

    def check_constraint(self, constraint: OutputConstraint, param: str) -> None:
        given = (constraint.json, constraint.regex, constraint.grammar, *(constraint.choice or ()))
        texts = [text for text in given if text is not None]
        self._check("max_schema_length", sum(map(len, texts)) + len(texts) - 1, param + " has {} characters", param)

    def check_sampling(self, sampling: SamplingParams, num_prompts: int = 1, logprobs_param: str = "logprobs") -> None:
        self._check("max_n", sampling.n, "n is {}", "n")
        self._check("max_answers", num_prompts * sampling.n, "The prompts times n make {} answers", "prompt")
        self.check_stop_count(len(sampling.stop))
        self._check("max_stop_length", max(map(len, sampling.stop), default=0), "A stop has {} characters", "stop")
        # Each answer takes its own copy to its worker.
        num_listed = num_prompts * sampling.n * (len(sampling.logit_bias) + len(sampling.stop_token_ids))
        finding = "logit_bias and stop_token_ids, times the answers, have {} entries"
        self._check("max_listed_tokens", num_listed, finding, "logit_bias" if sampling.logit_bias else "stop_token_ids")
        for param, count in ((logprobs_param, sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
            self._check("max_logprobs", count or 0, param + " is {}", param)

    def check_reply(self, num_entries: int, param: str) -> None:
        self._check("max_reply_entries", num_entries, f"With {param}, the reply lists {{}} entries or more", param)

    def _check(self, name: str, amount: int, finding: str, param: str) -> None:
        if amount > (limit := getattr(self, name)):
            raise RequestError(f"{finding.format(amount)}, and the limit is {limit} ({flag_name(name)}).", param)
