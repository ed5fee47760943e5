"""A grammar's state follows from the request and its output, so a held answer keeps the same bits."""

import json
import subprocess
import sys

import jsonschema
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from tests.driving import drain, make_engine, make_request, run
from whimbrel.replies.lark import json_of

EOS = 2
WORD = {"type": "string", "maxLength": 20}
SCHEMA = {
    "type": "object",
    "properties": {
        "name_of_the_bird": WORD,
        "places_where_it_was_seen": {"type": "array", "items": {"enum": ["by the sea"]}, "minItems": 9, "maxItems": 12},
    },
    "required": ["name_of_the_bird", "places_where_it_was_seen"],
    "additionalProperties": False,
}


def held(lark=f"start: {json_of(SCHEMA)}", request_id="r", **sampling):
    options = {"temperature": 1, "max_tokens": 200, "ignore_eos": False, "structured_outputs": {"grammar": lark}}
    return make_request(range(100, 130), request_id, **options | sampling)


@pytest.fixture(scope="module")
def engine(tiny_checkpoint):
    return make_engine(tiny_checkpoint("qwen3"))


@pytest.fixture(scope="module")
def plain_engine(tiny_checkpoint):
    """It makes no guesses, and has room for about one answer."""
    roomy = make_engine(tiny_checkpoint("qwen3"), speculation="off", kv_cache_memory="1MiB")
    num_bytes = 2**20 * 256 // roomy.info.kv_capacity_tokens
    return make_engine(tiny_checkpoint("qwen3"), speculation="off", kv_cache_memory=num_bytes)


@pytest.fixture(scope="module")
def decode(smollm2):
    return Tokenizer.from_file(str(smollm2 / "tokenizer.json")).decode


def test_random_weights_write_valid_json_with_the_same_bits_guessed_or_preempted(engine, plain_engine, decode):
    requests = [held(request_id=f"r{seed}", seed=seed) for seed in range(6)]
    alone = [run(engine, request)[0] for request in requests]
    assert run(plain_engine, *requests) == alone
    assert engine.scheduler.totals["accepted_draft_tokens"]
    assert plain_engine.scheduler.totals["preemptions"]
    for answer in alone:
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(decode(answer.token_ids)), SCHEMA)


def test_another_engine_goes_on_from_any_token(engine, plain_engine):
    (whole,) = run(engine, held())
    for count in range(1, len(whole.token_ids), 7):
        (rest,) = run(plain_engine, replace(held(), output_token_ids=tuple(whole.token_ids[:count])))
        assert (rest.token_ids, rest.logprobs) == (whole.token_ids[count:], whole.logprobs[count:])


def test_a_grammar_that_cannot_step_back_loses_nothing_to_a_guess(engine, plain_engine):
    request = held('start: "one two three four five " word " six seven eight"\nword[max_tokens=3]: /[a-z]+/')
    assert run(engine, request) == run(plain_engine, request)


def test_min_tokens_yields_to_a_grammar_that_has_ended(engine, decode):
    (answer,) = run(engine, held('start: "yes" | "no"', min_tokens=20))
    assert decode(answer.token_ids) in ("yes", "no")
    assert answer.token_ids[-1] == EOS


def test_a_grammar_that_fails_takes_no_other_request_with_it(engine):
    (expected,) = run(engine, held())
    engine.add(held("start: <no_such_token>", "bad"))
    engine.add(held())
    assert drain(engine) == {"r": expected}
    ((request_id, cause),) = engine.take_failures()
    assert request_id == "bad"
    assert "no_such_token" in cause


def test_a_request_can_be_aborted_while_its_grammar_compiles(engine):
    engine.add(held())
    engine.abort("r")
    assert not engine.has_work


def test_an_engine_without_grammars_never_imports_llguidance():
    code = "import sys, whimbrel.engine.engine, whimbrel.api.service; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
