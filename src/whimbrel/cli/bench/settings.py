"""The benchmark's flags."""

from dataclasses import dataclass
from typing import Any

from whimbrel.core.settings import Settings, number, one_of, option, switch, whole_number


def _engine_name(value: Any) -> str:
    name = "whimbrel" if str(value).lower() in ("cleanvllm-0.6b", "cleanvllm-30b") else value
    return one_of("whimbrel", "vllm", "transformers", "all")(name)


@dataclass(frozen=True)
class BenchSettings(Settings):
    model: str | None = option(None, "a name on the Hugging Face hub, or a folder")
    engine: str = option("whimbrel", "whimbrel, vllm, transformers or all", _engine_name)
    num_seqs: int = option(256, "prompts", whole_number(1, 10**6))
    min_input_len: int = option(100, "tokens of the shortest prompt", whole_number(1))
    max_input_len: int = option(1024, "tokens of the longest prompt", whole_number(1))
    max_output_len: int = option(1024, "tokens of every answer", whole_number(1))
    temperature: float = option(0.6, "0 is greedy", number(0, 100))
    seed: int = option(0, "of the prompts and the sampling", whole_number(0))
    tqdm: bool = option(False, "show a progress bar", switch)
    markdown: bool = option(True, "print the table as Markdown", switch)
    json: bool = option(False, "print the results as JSON in place of the table", switch)
