import pytest
from tokenizers import Tokenizer

from tests.api.servers import serving


@pytest.fixture(scope="package")
def server(smollm2):
    with serving(smollm2, "--served-model-name", "smol", "other/name", "--max-body-size", "1MiB") as running:
        yield running


@pytest.fixture(scope="package")
def tokenizer(smollm2):
    return Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
