import os
import signal
from functools import cache

import pytest

from tests.checkpoints import SMOLLM2, SMOLVLM, download, write_tiny

# torch's threads spin while they wait, which starves the other test process.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In a parallel run a folder's tests stay in one process, since they share servers and checkpoints."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(item.nodeid.split("/")[1]))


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
