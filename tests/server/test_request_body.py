import pytest

from whimbrel.core.errors import RequestError
from whimbrel.server.openai.chat import ChatBody


def read(**fields):
    return ChatBody.read({"messages": [], **fields})


@pytest.mark.parametrize(("word", "meaning"), [("yes", True), ("ON", True), ("true", True), ("n", False), ("0", False)])
def test_a_boolean_may_be_a_word(word, meaning):
    assert read(stream=word).stream is meaning


def test_another_word_is_refused_by_name():
    with pytest.raises(RequestError, match="stream must be true or false, not 'perhaps'"):
        read(stream="perhaps")
