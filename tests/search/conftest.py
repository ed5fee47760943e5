from functools import cache

import pytest

from tests.search import tiny


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    """Takes a name in `tiny.EMBEDDERS` and gives its folder, which tests share and must not change."""
    return cache(lambda name: tiny.write_embedder(tmp_path_factory.mktemp("embedder"), **tiny.EMBEDDERS[name]))


@pytest.fixture(scope="package")
def cross_encoder(tmp_path_factory):
    return cache(lambda name: tiny.write_cross_encoder(tmp_path_factory.mktemp("ranker"), **tiny.CROSS_ENCODERS[name]))


@pytest.fixture(scope="package")
def qwen3_reranker(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("Qwen3-Reranker-tiny"), "qwen3", "AutoModelForCausalLM")
