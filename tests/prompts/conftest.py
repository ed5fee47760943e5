import pytest

from tests.checkpoints import download
from tests.prompts.factories import make_builder

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="session")
def smolvlm2():
    return download(SMOLVLM2)


@pytest.fixture(scope="package")
def text_builder(smollm2):
    return make_builder(smollm2)


@pytest.fixture(scope="package")
def image_builder(smolvlm):
    """As behind a server."""
    return make_builder(smolvlm)


@pytest.fixture(scope="package")
def video_builder(smolvlm2):
    """As behind the offline door."""
    return make_builder(smolvlm2, trusted=True)
