"""Compare an engine's logprobs with those of transformers in float32."""

from functools import cache, lru_cache

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

# Float32 against float32: only the order of the sums differs.
EXACT = 2e-3

# When tests share the cores, a second thread spends ten times the work of a tiny model on waiting.
torch.set_num_threads(1)


@lru_cache(maxsize=2)
def reference_model(folder):
    config = AutoConfig.from_pretrained(folder)
    is_multimodal = hasattr(config, "vision_config")
    maker = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    options = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}  # the others skip its soft cap
    return maker.from_pretrained(folder, dtype=torch.float32, **options).requires_grad_(False)


@cache
def reference_processor(folder):
    return AutoProcessor.from_pretrained(folder)


def reference_logprobs(folder, token_ids, **media):
    """[tokens, vocabulary]: row i is the distribution of token i + 1."""
    return reference_model(folder)(input_ids=torch.tensor([token_ids]), **media).logits[0].log_softmax(-1).numpy()


def errors(answer, prompt_ids, expected):
    """How far each logprob of an answer, the prompt's and the listed alternatives too, is from `expected`."""
    entries = [*(answer.prompt_logprobs or []), *answer.logprobs]
    token_ids = [*prompt_ids, *answer.token_ids][-len(entries) :]
    found = []
    for entry, token_id, row in zip(entries, token_ids, expected[-len(entries) - 1 : -1], strict=True):
        found += [entry.logprob - row[token_id], *(entry.top_logprobs - row[entry.top_token_ids])]
    return np.abs(found)
