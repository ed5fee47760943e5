import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whimbrel.compat.socket.frames import Frame, LengthFraming, SeparatorFraming, framing_for

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
MARKS = ["<SEP>", "<EOS>", "<", "SEP>", '"', "\\", "{", '{"id', "}", " ", "a", "é", "🐦", "\n", "x" * 90]
texts = st.lists(st.sampled_from(MARKS), max_size=12).map("".join)
FRAMINGS = [LengthFraming, SeparatorFraming]


def wrapped(kind, content):
    return len(content).to_bytes(4) + content if kind is LengthFraming else content + b"<SEP>"


def fed(framing, stream, read_size):
    return [frame for at in range(0, len(stream), read_size) for frame in framing.feed(stream[at : at + read_size])]


@pytest.mark.parametrize("kind", FRAMINGS)
@seeded
@given(st.lists(texts, max_size=4), st.integers(1, 200), st.booleans())
def test_frames_are_put_together_wherever_the_reads_cut_them(kind, sent, read_size, is_ascii):
    contents = [json.dumps({"id": 1, text: [text], "data": text}, ensure_ascii=is_ascii).encode() for text in sent]
    stream = b"".join(wrapped(kind, content) for content in contents)
    assert fed(kind(2**20), stream, read_size) == [Frame(content) for content in contents]


@pytest.mark.parametrize("kind", FRAMINGS)
@seeded
@given(st.lists(st.integers(0, 600), max_size=5), st.integers(1, 700))
def test_frames_past_the_cap_are_reported_once_and_cost_no_other_frame_and_no_memory(kind, lengths, read_size):
    contents = [json.dumps({"id": at, "data": '"\\<'[at % 3] * length}).encode() for at, length in enumerate(lengths)]
    framing, stream, frames = kind(300), b"".join(wrapped(kind, content) for content in contents), []
    for at in range(0, len(stream), read_size):
        frames += framing.feed(stream[at : at + read_size])
        assert len(framing._buffer) <= 300 + len(b"<SEP>")
    assert not framing.is_inside_frame
    for frame, content in zip(frames, contents, strict=True):
        assert frame == Frame(content) if len(content) <= 300 else frame.is_too_large
        assert frame.content[:256] == content[:256]


@seeded
@given(texts, st.integers(1, 200))
def test_after_any_junk_a_separator_and_a_frame_find_the_stream_again(junk, read_size):
    good = b'{"id": 2, "data": "<SEP>"}'
    assert fed(SeparatorFraming(2**20), junk.encode() + b"<SEP>" + good + b"<SEP>", read_size)[-1] == Frame(good)


@seeded
@given(st.lists(texts, max_size=40))
def test_any_text_reaches_a_client_that_parses_each_full_read_alone(pieces):
    stream = b"".join(SeparatorFraming(1).encode_text(2**32 - 1, piece) for piece in [*pieces, "<EOS>"] * 8)
    reads = [stream[at : at + 8192].decode() for at in range(0, len(stream), 8192)]
    received = [json.loads(content)["data"] for read in reads for content in read.split("<SEP>") if content]
    assert "".join(received) == "".join([*pieces, "<EOS>"] * 8)
    assert "<EOS>" not in received


def test_text_that_equals_the_end_mark_goes_as_two_frames():
    frames = LengthFraming(99).feed(LengthFraming(99).encode_text(1, "<EOS>"))
    assert [json.loads(frame.content)["data"] for frame in frames] == ["<", "EOS>"]


@pytest.mark.parametrize("kind", FRAMINGS)
@pytest.mark.parametrize("read_size", [1, 7, 10_000])
def test_a_frame_past_the_cap_is_reported_once_and_skipped(kind, read_size):
    large, exact = b'{"id": 5, "data": "%s"}' % (b"x" * 2000), b'{"id": 6}'.ljust(300)
    first, second = fed(kind(300), wrapped(kind, large) + wrapped(kind, exact), read_size)
    assert (first.is_too_large, first.content[:8], second) == (True, b'{"id": 5', Frame(exact))


@pytest.mark.parametrize("read_size", [1, 10_000])
def test_a_frame_that_ends_inside_a_string_does_not_swallow_the_next(read_size):
    frames = fed(SeparatorFraming(999), b'{"id": 1, "data": "cut<SEP>{"id": 2}<SEP>', read_size)
    assert frames == [Frame(b'{"id": 1, "data": "cut'), Frame(b'{"id": 2}')]


@pytest.mark.parametrize(("kind", "stream"), [(SeparatorFraming, b'{"id": 1, "cut<SEP>'), (LengthFraming, b"\xff" * 4)])
def test_a_pause_settles_that_a_doubtful_frame_is_broken(kind, stream):
    framing = kind(999)
    assert (list(framing.feed(stream)), framing.is_in_doubt) == ([], True)
    assert (len(list(framing.feed(b""))), framing.is_in_doubt) == (1, False)


@pytest.mark.parametrize(
    ("start", "kind"),
    [(b'{"id', SeparatorFraming), (b"\n {\n", SeparatorFraming), (b"junk", SeparatorFraming),
     (b"\0\0\0{", LengthFraming), (b"\x40\0\0\0", LengthFraming), (b"\xff" * 4, LengthFraming)],
)  # fmt: skip
def test_the_first_bytes_tell_the_framings_apart(start, kind):
    assert type(framing_for(start, 1)) is kind
