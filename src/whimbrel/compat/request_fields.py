"""What other servers take in OpenAI's requests. Each such field is translated, refused, or ignored with a notice."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import Any

from whimbrel.core.errors import RequestError

_MAX_NAMED_FIELDS = 16
_MAX_BIAS_PAIRS = 2**16  # that are translated one by one; a longer list is refused as no object
_ALIASES = {
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "num_predict": "max_tokens",
    "random_seed": "seed",
    "stop_sequences": "stop",
}
# Not implemented. Each would change the answer, except at the values listed.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "adaptive_target": (-1,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "banned_strings": ([], ""),
    "banned_tokens": ([], ""),
    "chat_template": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynamic_temperature": (False,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar_lazy": (False,),
    "guidance_scale": (1,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "modalities": (["text"],),
    "multi_modal_data": ({},),
    "n_indent": (0,),
    "n_probs": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "return_tokens_as_token_ids": (False,),
    "smoothing_factor": (0,),
    "structural_tag": (),
    "suffix": ("",),
    "t_max_predict_ms": (-1, 0),
    "tfs": (1,),
    "tfs_z": (1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}
# These change no answer here, or only tune a sampler that is refused above unless it is off.
_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("prediction", "request_id", "priority", "keep_alive", "cache_prompt", "id_slot", "n_keep", "n_cache_reuse"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent"),
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "adaptive_decay"),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_PENALTIES = {"repetition_penalty": 1, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def translate_fields(content: Mapping[str, Any], own: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """A body in the `own` fields of its route, and the names of those that are left out. Raises RequestError."""
    fields = dict(content)
    if isinstance(fields.get("extra_body"), dict):  # an SDK's argument, sent as it stands
        fields = fields.pop("extra_body") | fields
    for alias, name in _ALIASES.items():
        if fields.get(name) is None and fields.get(alias) is not None:
            fields[name] = fields.pop(alias)
    _read_sampling_habits(fields)
    if "enable_thinking" in own:
        _read_thinking(fields)
    for name, idle_values in _UNSUPPORTED.items():
        if name not in own and (value := fields.pop(name, None)) is not None and value not in idle_values:
            raise RequestError(f"{name} is not supported; leave it out.", name)
    return fields, note_ignored(unknown_fields(fields, own, _WITHOUT_EFFECT), own)


def unknown_fields(content: Mapping[str, Any], own: Collection[str], without_effect: Collection[str]) -> list[str]:
    """The first few."""
    given = (name for name, value in content.items() if value is not None)
    return list(islice((name for name in given if name not in own and name not in without_effect), _MAX_NAMED_FIELDS))


def note_ignored(names: Iterable[str], own: Collection[str]) -> list[str]:
    """Log what a request has that is left out, and give the first few names in a form that a header can carry."""
    ignored = [_printable(name) for name in islice(dict.fromkeys(names), _MAX_NAMED_FIELDS)]
    if ignored:
        _warn_once(tuple(ignored), tuple(own))
    return ignored


def _read_sampling_habits(fields: dict[str, Any]) -> None:
    do_sample = fields.pop("do_sample", None)
    if do_sample not in (None, True, False):
        raise RequestError(f"do_sample must be true or false, not {do_sample!r:.60}.", "do_sample")
    if do_sample is not None and not do_sample:
        fields["temperature"] = 0
    if fields.pop("best_of", None) not in (None, 1, fields.get("n")):
        raise RequestError("best_of is supported only where it equals n; leave it out.", "best_of")
    window = fields.pop("repeat_last_n", None)
    if window == 0:
        fields |= _PENALTIES
    elif window not in (None, -1) and any(fields.get(name) not in (None, idle) for name, idle in _PENALTIES.items()):
        raise RequestError(
            "Penalties cover the whole context, so repeat_last_n must be -1, or 0 to turn them off.", "repeat_last_n"
        )
    if isinstance(fields.get("logit_bias"), list) and len(fields["logit_bias"]) <= _MAX_BIAS_PAIRS:
        fields["logit_bias"] = dict(map(_bias_entry, fields["logit_bias"]))


def _bias_entry(pair: object) -> tuple[str, object]:
    """llama.cpp's, where false bans the token."""
    match pair:
        case [int(token_id), bias]:
            return str(token_id), -100 if bias is False else bias
    raise RequestError("logit_bias must map token ids to numbers, or list pairs of them.", "logit_bias")


def _read_thinking(fields: dict[str, Any]) -> None:
    """Ollama's `think`, OpenRouter's `reasoning` and DeepSeek's `thinking`. Any other form stays, as ignored."""
    for name in ("think", "reasoning", "thinking"):
        meant: object
        match given := fields.get(name):
            case False | {"enabled": False} | {"type": "disabled"}:
                own_name, meant = "enable_thinking", False
            case str(effort) | {"effort": str(effort)} if effort in _EFFORTS:
                own_name, meant = "reasoning_effort", effort
            case True | {"enabled": True} | {"type": "enabled" | "adaptive"}:
                own_name, meant = "enable_thinking", True
            case _:
                continue
        del fields[name]
        if fields.get(own_name) is None:
            fields[own_name] = meant
        if isinstance(given, dict):
            fields |= {f"{name}.{key}": given[key] for key in ("budget_tokens", "max_tokens") if key in given}


def _printable(name: str) -> str:
    """For a header and the log."""
    return re.sub(r"[^\w.-]", "?", name[:40], flags=re.ASCII) or "?"


@lru_cache(256)
def _warn_once(ignored: tuple[str, ...], own: tuple[str, ...]) -> None:
    described = []
    for name in ignored:
        close = get_close_matches(name.lower(), own, n=1, cutoff=0.8)
        described.append(f"{name} (did you mean {close[0]}?)" if close else name)
    logging.getLogger("whimbrel").warning("A request has fields that are ignored: %s", ", ".join(described))
