from functools import cache
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from whimbrel.core.request import NewTokens, TokenLogprobs
from whimbrel.core.sampling import SamplingParams
from whimbrel.replies.choice import Choice, join
from whimbrel.replies.detokenizer import locate_tokens
from whimbrel.replies.vocabulary import Vocabulary

EOS = 2
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
vocabulary_of = cache(Vocabulary)


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return Tokenizer.from_file(str(smollm2 / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece():
    """A tokenizer of Llama 2's and Gemma's kind: "▁" for a space, and byte tokens for what it lacks."""
    pieces = ["<s>", "▁", "a", "b", "é", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    made.add_special_tokens(["<s>"])
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return made


def read(tokenizer, token_ids, group=1, finish="length", **sampling):
    """The pieces of an answer whose tokens arrive `group` at a time."""
    answer = Choice(0, vocabulary_of(tokenizer), SamplingParams(logprobs=0, **sampling), [EOS])
    pieces = []
    for start in range(0, len(token_ids), group):
        ids = token_ids[start : start + group]
        logprobs = [TokenLogprobs(-float(token_id), [], []) for token_id in ids]
        pieces.append(
            answer.read(NewTokens("r", start, ids, logprobs, finish if start + group >= len(token_ids) else None))
        )
        if pieces[-1].finish_reason:
            break
    return pieces


def texts(pieces):
    return [piece.text for piece in pieces]


def test_a_split_character_comes_out_whole(tokenizer):
    token_ids = tokenizer.encode("🦤").ids
    assert len(token_ids) > 1
    assert texts(read(tokenizer, token_ids)) == [""] * (len(token_ids) - 1) + ["🦤"]


def test_a_character_cut_by_the_limit_is_left_out(tokenizer):
    token_ids = tokenizer.encode("a🦤").ids[:-1]
    assert join(read(tokenizer, token_ids)).text == join(read(tokenizer, token_ids, group=9)).text == "a"


@seeded
@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=12), st.booleans())
def test_any_tokens_read_as_the_tokenizer_decodes_them(tokenizer, token_ids, skip):
    token_ids = [*token_ids, *tokenizer.encode(".").ids]
    expected = tokenizer.decode(token_ids, skip_special_tokens=skip)
    assert join(read(tokenizer, token_ids, skip_special_tokens=skip)).text == expected


@seeded
@given(st.text("ab é🦤\n", min_size=1))
def test_sentencepiece_text_keeps_its_spaces_and_bytes(sentencepiece, text):
    assert join(read(sentencepiece, sentencepiece.encode(text).ids)).text == " " + text


def test_an_id_past_the_tokenizer_has_no_text_but_a_name(tokenizer):
    assert join(read(tokenizer, [60000, *tokenizer.encode("hi").ids])).text == "hi"
    assert vocabulary_of(tokenizer).name(60000) == "token_id:60000"


def test_no_two_tokens_share_a_name(tokenizer):
    names = [vocabulary_of(tokenizer).name(token_id) for token_id in range(tokenizer.get_vocab_size())]
    assert len(set(names)) == len(names)


def test_the_start_of_a_stop_string_is_never_shown(tokenizer):
    pieces = read(tokenizer, tokenizer.encode("one two three four five").ids, stop="wo three fo")
    assert texts(pieces) == ["one", " t", "", ""]
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == ("stop", "wo three fo")


def test_held_text_is_released_when_no_stop_string_follows(tokenizer):
    token_ids = tokenizer.encode("one two three four two").ids
    assert texts(read(tokenizer, token_ids, stop="two three five")) == ["one", " ", "", "two three four", " two"]


def test_a_stop_string_counts_only_after_min_tokens(tokenizer):
    answer = join(read(tokenizer, tokenizer.encode("a b a b a b").ids, stop="b", min_tokens=2))
    assert (answer.text, len(answer.token_ids)) == ("a b a ", 4)


def test_a_stop_string_can_be_kept(tokenizer):
    token_ids = tokenizer.encode("one two three").ids
    assert join(read(tokenizer, token_ids, stop="tw", include_stop_str_in_output=True)).text == "one tw"


def test_the_token_that_ends_an_answer_is_counted_but_not_shown(tokenizer):
    one, two = tokenizer.encode("one two").ids
    by_id = join(read(tokenizer, [one, two], finish="stop", stop_token_ids=[two]))
    by_eos = join(read(tokenizer, [one, EOS], finish="stop", skip_special_tokens=False))
    assert (by_id.text, by_id.token_ids, by_id.stop_reason) == ("one", [one, two], two)
    assert (by_eos.text, by_eos.token_ids, by_eos.stop_reason) == ("one", [one, EOS], None)


def plainly(tokenizer, token_ids, stops, min_tokens, keep):
    """Decode each start of the answer anew. Gives what is safe to show after each token, and the stop string."""
    shown, before = [], ""
    for count in range(1, len(token_ids) + 1):
        text = tokenizer.decode(token_ids[:count]).rstrip("\ufffd")  # an unfinished character
        found = [
            (at, stop)
            for stop in stops
            for at in range(len(text))
            if text.startswith(stop, at) and at + len(stop) > len(before) and count > min_tokens
        ]
        if found:
            at, stop = min(found)
            return [*shown, text[:at] + stop * keep], stop
        shown.append(text[: next(at for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in stops))])
        before = text
    return [*shown[:-1], before], None


@settings(seeded, max_examples=400)
@given(st.data(), st.integers(0, 4), st.booleans(), st.integers(2, 9))
def test_each_token_shows_all_that_is_safe_and_no_more_however_tokens_are_grouped(
    tokenizer, data, min_tokens, keep, group
):
    words = data.draw(st.lists(st.text("ab é🦤", min_size=1, max_size=4), min_size=1, max_size=8))
    token_ids = [token_id for word in words for token_id in tokenizer.encode(word).ids]
    token_ids = token_ids[: data.draw(st.integers(max(1, len(token_ids) - 2), len(token_ids)))]
    text = "".join(words)
    # Taken from the text, so that they span tokens, overlap, and match or fail only at their last character.
    stretches = st.tuples(st.integers(0, len(text) - 1), st.integers(1, 6), st.sampled_from(["", "a", "x"]))
    stops = [text[at : at + size] + tail for at, size, tail in data.draw(st.lists(stretches, min_size=1, max_size=3))]
    sampling = {"stop": stops, "min_tokens": min_tokens, "include_stop_str_in_output": keep}
    pieces = read(tokenizer, token_ids, **sampling)
    shown, stop = plainly(tokenizer, token_ids, stops, min_tokens, keep)
    assert list(accumulate(texts(pieces))) == shown
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == ("stop" if stop else "length", stop)
    assert join(pieces) == join(read(tokenizer, token_ids, group, **sampling))


def test_prompt_tokens_are_located_past_what_the_tokenizer_added(sentencepiece):
    token_ids = [0, *sentencepiece.encode("a é a").ids]
    assert locate_tokens(vocabulary_of(sentencepiece), token_ids, "a é a") == ("a é a", [0, 0, 1, 2, 3])
