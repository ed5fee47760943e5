"""The question that a decoder is asked about a query and a document."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.encoder import EncoderConfig
from whimbrel.core.errors import StartupError
from whimbrel.prompts.allowance import Allowance
from whimbrel.prompts.sandbox import SandboxedTemplate

# Qwen3-Reranker was trained on these very words, and its first files do not hold them.
_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_LIMITS = 2**20, 10.0  # characters and seconds


class RerankTemplate(NamedTuple):
    """Texts with {query} and {document} in them."""

    plain: str
    instructed: str  # which also has {instruction}


def rerank_template(checkpoint: Checkpoint, source: str | None, variables: Mapping[str, str]) -> RerankTemplate | None:
    """None for any but a decoder that reranks. `source` is its chat template, which may know the roles of a pair."""
    if checkpoint.task != "score" or isinstance(checkpoint.typed_config, EncoderConfig):
        return None
    pair = [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    plain = _rendered(source, pair, variables)
    if "{query}" in plain and "{document}" in plain:
        return RerankTemplate(
            plain, _rendered(source, [{"role": "system", "content": "{instruction}"}, *pair], variables)
        )
    if checkpoint.config["model_type"] != "qwen3":
        raise StartupError(
            f"{checkpoint.folder} does not say how to ask about a pair. Give a template that writes the roles "
            "query and document with --chat-template."
        )
    return RerankTemplate(_QWEN3.replace("{instruction}", _QWEN3_INSTRUCTION), _QWEN3)


def _rendered(source: str | None, messages: list[dict[str, str]], variables: Mapping[str, str]) -> str:
    """Empty if there is no such template. An ordinary one may write any role that it is given, so it does not count."""
    if not source or not all(re.search(rf"""["'.]{role}\b""", source) for role in ("query", "document")):
        return ""
    context = {**variables, "messages": messages, "add_generation_prompt": False}
    try:
        return SandboxedTemplate(source).render(context, Allowance(*_LIMITS))
    except Exception as error:  # a template is a program, and can fail in any way
        raise StartupError(f"The reranker's chat template fails on a query and a document: {error!s:.300}") from None
