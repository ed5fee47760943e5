import pytest

from tests.checkpoints import download
from tests.prompts.factories import byte_tokenizer, make_builder, write_folder

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="session")
def smolvlm2():
    return download(SMOLVLM2)


@pytest.fixture(scope="package")
def small_folder(tmp_path_factory):
    """Its tokenizer has a token a byte, and loads at once."""
    return write_folder(tmp_path_factory.mktemp("small"), byte_tokenizer())


@pytest.fixture
def with_template(small_folder, tmp_path):
    def make(source, folder=small_folder, **settings):
        (tmp_path / "chat.jinja").write_bytes(source if isinstance(source, bytes) else source.encode())
        return make_builder(folder, chat_template=tmp_path / "chat.jinja", **settings)

    return make


@pytest.fixture(scope="package")
def text_builder(smollm2):
    return make_builder(smollm2)


@pytest.fixture(scope="package")
def image_builder(smolvlm):
    """As behind a server."""
    return make_builder(smolvlm)


@pytest.fixture(scope="package")
def video_builder(smolvlm2):
    """As `LLM` has them."""
    return make_builder(smolvlm2, trusted=True)
