import os
from functools import cache

import pytest

from tests.checkpoints import SMOLLM2, SMOLVLM, download, write_tiny


@pytest.fixture(scope="session", autouse=True)
def private_pack_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of packed weights."""
    os.environ["WHIMBREL_CACHE_DIR"] = str(tmp_path_factory.mktemp("packs"))
    os.environ["WHIMBREL_DEVICE"] = "cpu"  # tests/cuda is where a GPU is used


@pytest.fixture(scope="session")
def smollm2():
    return download(SMOLLM2)


@pytest.fixture(scope="session")
def smolvlm():
    return download(SMOLVLM)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """Takes a name in `checkpoints.TINY` and gives its folder, which tests share and must not change."""
    return cache(lambda name: write_tiny(name, tmp_path_factory.mktemp(name)))
