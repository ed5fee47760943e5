import pytest

from whimbrel.compat.socket.generation_config import read_generation_config
from whimbrel.core.errors import RequestError

CHECKPOINT = {"do_sample": True, "temperature": 0.7, "top_k": 20, "eos_token_id": [1, 2], "max_length": 20}


@pytest.mark.parametrize(
    ("asked", "defaults", "expected"),
    [
        (None, {}, {"temperature": 0, "max_tokens": None}),
        ({"temperature": 0.5}, {}, {"temperature": 0}),
        ({"do_sample": True}, {}, {"temperature": 1, "top_k": 50}),
        ({}, CHECKPOINT, {"temperature": 0.7, "top_k": 20, "ignore_eos": False, "max_tokens": None}),
        ({"do_sample": False, "temperature": 2}, CHECKPOINT, {"temperature": 0}),
        ({"temperature": 0, "top_p": 0.9, "top_k": None}, CHECKPOINT, {"temperature": 0, "top_p": 0.9, "top_k": 0}),
        ({"max_length": 30, "min_length": 12}, {}, {"max_tokens": 20, "min_tokens": 2}),
        ({"max_length": 30, "max_new_tokens": 5, "min_new_tokens": 3}, {}, {"max_tokens": 5, "min_tokens": 3}),
        ({"eos_token_id": 9}, CHECKPOINT, {"stop_token_ids": (9,), "ignore_eos": True}),
        ({"stop_strings": ".", "num_beams": 1, "use_cache": False, "pad_token_id": 0}, {}, {"stop": (".",)}),
    ],
)
def test_keys_mean_what_they_do_to_transformers(asked, defaults, expected):
    assert vars(read_generation_config(asked, defaults, num_prompt_tokens=10)).items() >= expected.items()


@pytest.mark.parametrize(
    "asked",
    [{"num_beams": 4}, {"bad_words_ids": [[1]]}, {"no_such_key": 0}, {"do_sample": "no"}, {"max_new_tokens": -1},
     {"max_length": 10}, {"top_p": 2}],
)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_by_name(asked):
    with pytest.raises(RequestError, match=next(iter(asked))):
        read_generation_config(asked, {}, num_prompt_tokens=10)
