from functools import cache

import pytest

from tests.gguf import tiny


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    """Takes a name in `tiny.CONFIGS` and gives its folder, which tests share and must not change."""
    return cache(lambda name: tiny.write_checkpoint(name, tmp_path_factory.mktemp(name)))
