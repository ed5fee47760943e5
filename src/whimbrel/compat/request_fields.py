"""Fields that other servers take in OpenAI's requests, and that are not implemented here."""

from collections.abc import Container, Mapping
from typing import Any

from whimbrel.core.errors import RequestError

# Each would change the answer, except at the values listed.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "do_sample": (True,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "modalities": (["text"],),
    "multi_modal_data": ({},),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "tfs_z": (1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}


def refuse_unsupported(content: Mapping[str, Any], supported: Container[str]) -> None:
    for name, value in content.items():
        if name in _UNSUPPORTED and name not in supported and value is not None and value not in _UNSUPPORTED[name]:
            raise RequestError(f"{name} is not supported; leave it out.", name)
