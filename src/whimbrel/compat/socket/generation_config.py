"""Read the arguments of transformers' `generate`, which is what a socket request's generation_config holds."""

from collections.abc import Mapping
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import whole_number
from whimbrel.serving.settings import GENERATION_KEYS

_SAMPLING_KEYS = GENERATION_KEYS | {"min_new_tokens": "min_tokens", "stop_strings": "stop", "seed": "seed"}
_OWN_KEYS = {*_SAMPLING_KEYS, "do_sample", "eos_token_id", "max_length", "min_length"}
_WITHOUT_EFFECT = {"use_cache", "cache_implementation", "pad_token_id", "bos_token_id", "transformers_version"}
# What is not implemented, with the value at which it asks for nothing.
_IDLE_VALUES: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("length_penalty", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "diversity_penalty", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("early_stopping", "output_scores", "output_logits", "return_dict_in_generate"), False),
}
_TRANSFORMERS_DEFAULTS = {"do_sample": False, "top_k": 50}


def read_generation_config(asked: Any, defaults: Mapping[str, Any], num_prompt_tokens: int) -> SamplingParams:
    """As in transformers, a null switches a default off, and nothing is sampled unless `do_sample` is true."""
    if not isinstance(asked := {} if asked is None else asked, dict):
        raise RequestError("generation_config must be an object.")
    for key, value in asked.items():
        if value is not None and key not in _OWN_KEYS | _WITHOUT_EFFECT and _IDLE_VALUES.get(key) != value:
            raise RequestError(f"{key:.60} in generation_config is not supported; leave it out.", key)
    config = {key: value for key, value in {**_TRANSFORMERS_DEFAULTS, **defaults, **asked}.items() if value is not None}
    if not isinstance(config.get("do_sample", False), bool):
        raise RequestError("do_sample must be true or false.", "do_sample")
    # A stop string stays in the text that transformers gives.
    arguments: dict[str, Any] = {"max_tokens": None, "include_stop_str_in_output": True}
    arguments |= {_SAMPLING_KEYS[key]: value for key, value in config.items() if key in _SAMPLING_KEYS}
    if not config.get("do_sample"):
        arguments["temperature"] = 0.0
    if (ids := asked.get("eos_token_id")) is not None:
        arguments |= {"ignore_eos": True, "stop_token_ids": ids if isinstance(ids, list) else [ids]}
    if asked.get("max_length") is not None and asked.get("max_new_tokens") is None:
        arguments["max_tokens"] = _length(asked, "max_length", num_prompt_tokens + 1) - num_prompt_tokens
    if asked.get("min_length") is not None and asked.get("min_new_tokens") is None:
        arguments["min_tokens"] = max(_length(asked, "min_length", 0) - num_prompt_tokens, 0)
    try:
        return SamplingParams(**arguments)
    except RequestError as error:
        key = next((key for key in asked if _SAMPLING_KEYS.get(key) == error.param), error.param)
        raise RequestError(str(error).replace(str(error.param), str(key), 1), key) from None


def _length(asked: Mapping[str, Any], key: str, lowest: int) -> int:
    try:
        return whole_number(lowest)(asked[key])
    except ValueError as error:
        raise RequestError(f"{key} counts the prompt too, and {error}, not {asked[key]!r:.60}.", key) from None
