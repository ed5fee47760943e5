"""A grammar's state follows from the request and its output, so a held answer keeps the same bits."""

import json
import random
import shutil
import subprocess
import sys
from array import array
from types import SimpleNamespace

import jsonschema
import llguidance
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace
from tokenizers import Tokenizer

from tests.driving import drain, make_engine, make_request, run
from whimbrel.engine.sampling.grammar import GrammarCompiler, GrammarState
from whimbrel.replies.grammar.lark import json_of

EOS = 2
INFO = SimpleNamespace(vocab_size=49152, eos_token_ids=(EOS,))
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
LARK = f"start: {json_of(SCHEMA)}"


def held(lark=LARK, request_id="r", **sampling):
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


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return LLTokenizer((smollm2 / "tokenizer.json").read_text("utf-8"), eos_token=EOS)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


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


@pytest.mark.parametrize("lark", [f"start: {json_of({'type': 'array'})}", 'start: "a" /[x-z]+/ "." | "b" /[x-z]+/ "!"'])
def test_guesses_leave_no_trace_in_later_masks(tokenizer, compiler, lark):
    start, chance = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark)), random.Random(0)
    few = [EOS, *(tokenizer.tokenize_str(text)[0] for text in [*'[]{}",:1abxy.!', "ax", "bx", '":', '{"', '["'])]

    def walk(token_ids, length):
        """Random next tokens, and the masks that a matcher gives which has never stepped back."""
        matcher, walked, masks = start.deep_copy(), [], []
        matcher.consume_tokens(token_ids.tolist())
        while len(walked) < length and EOS not in walked:
            masks.append(np.frombuffer(matcher.compute_bitmask(), np.int32))
            walked.append(chance.choice([each for each in few if masks[-1][each // 32] >> each % 32 & 1]))
            matcher.consume_token(walked[-1])
        return walked, masks

    for _ in range(60):
        grammar_state, token_ids = GrammarState(compiler.compile(lark), 0, INFO), array("i")
        while len(token_ids) < 12 and EOS not in token_ids:
            grammar_state.propose(token_ids, len(token_ids))
            walked, masks = walk(token_ids, chance.randint(1, 4))
            for count, mask in enumerate(masks):
                assert np.array_equal(grammar_state.allowed(token_ids, walked[:-1], count).mask, mask)
            token_ids.extend(walk(token_ids, chance.randint(1, 2))[0])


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


def test_a_grammar_that_dictates_a_huge_text_fails_before_it_slows_the_steps(engine):
    engine.add(held("start: /(ab ){100000}/"))
    assert drain(engine) == {}
    [(_, cause)] = engine.take_failures()
    assert "more than 8192 bytes" in cause


@pytest.mark.parametrize("rest", ["/(a{1000}){1000}/", "line{9000}\nline: /a{8000}/", "(<[1]> /a{5000}/){2}"])
def test_a_huge_text_in_mid_answer_is_never_expanded_and_spoils_no_other_answer(engine, tokenizer, decode, rest):
    lark = f'start: "yes" | "x" {rest}'
    (x,), (yes,) = tokenizer.tokenize_str("x"), tokenizer.tokenize_str("yes")
    engine.add(held(lark, logit_bias={x: 100}))
    assert drain(engine)["r"].token_ids == [x]
    [(_, cause)] = engine.take_failures()
    assert "more than 8192 bytes" in cause
    assert decode(run(engine, held(lark, logit_bias={yes: 100}))[0].token_ids) == "yes"


def test_a_guess_that_leads_to_a_huge_text_is_not_made(tokenizer, compiler):
    grammar_state = GrammarState(compiler.compile("start: /[0-9]*(x(a{1000}){1000})?/"), 0, INFO)
    assert grammar_state.usable(tokenizer.tokenize_str("12x")) == tokenizer.tokenize_str("12")


def test_answers_do_not_use_up_their_grammar(engine, monkeypatch):
    """With so low a limit, a lexer that they shared would be full after a few."""
    limits = llguidance.LLParserLimits
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **given: limits(max_lexer_states=3000, **given))
    lark = "start: /([A-Za-z ,]{1,80}[. ]){1,5}/"
    first = run(engine, held(lark, seed=0, max_tokens=8))
    for seed in range(1, 25):
        run(engine, held(lark, seed=seed, max_tokens=8))
        assert engine.take_failures() == []
    assert run(engine, held(lark, seed=0, max_tokens=8)) == first


def test_a_grammar_works_while_the_model_s_folder_is_away(tiny_checkpoint, tmp_path, decode):
    engine = make_engine(shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "model"))
    (tmp_path / "model").rename(tmp_path / "away")
    assert decode(run(engine, held('start: "yes"'))[0].token_ids) == "yes"


def test_a_request_can_be_aborted_while_its_grammar_compiles(engine):
    engine.add(held())
    engine.abort("r")
    assert not engine.has_work


def test_an_engine_without_grammars_never_imports_llguidance():
    code = "import sys, whimbrel.engine.engine, whimbrel.serving.loading; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
