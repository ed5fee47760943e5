"""Files from llama.cpp's converter give what the checkpoints give that they were made from."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.checkpoints import download
from tests.gguf.llama_cpp import conversion, needs_source, run_scripts
from tests.search import tiny
from tests.search.calls import exact, scores, vectors
from tests.search.tiny import TEXTS
from whimbrel import LLM, WhimbrelError
from whimbrel.checkpoints.checkpoint import open_checkpoint

pytestmark = [needs_source, pytest.mark.slow]

EMBEDDERS = ("bert", "roberta", "xlm-roberta", "modernbert", "nomic_bert", "qwen3")
# What Nomic's own config.json has, and the converter asks for.
NOMIC_KEYS = dict(n_positions=8192, n_embd=64, n_head=4, n_layer=2, n_inner=96, layer_norm_epsilon=1e-12,
                  rotary_emb_base=1000, activation_function="swiglu", causal=False, qkv_proj_bias=False,
                  mlp_fc1_bias=False, mlp_fc2_bias=False, prenorm=False, rotary_emb_fraction=1.0,
                  rotary_emb_interleaved=False, rotary_emb_scale_base=None)  # fmt: skip


@pytest.fixture(scope="module")
def converted(embedder, cross_encoder, qwen3_reranker, tmp_path_factory):
    """By name: a checkpoint, and its GGUF."""
    folder = tmp_path_factory.mktemp("converted")
    sources = {name: embedder(name) for name in EMBEDDERS} | {"qwen3 reranker": qwen3_reranker}
    sources |= {f"{name} reranker": cross_encoder(name) for name in tiny.CROSS_ENCODERS}
    sources |= {"MiniLM": download(tiny.MINILM), "ms-marco": download(tiny.MS_MARCO)}
    sources["nomic_bert"] = shutil.copytree(sources["nomic_bert"], folder / "nomic")
    tiny.edit_json(folder / "nomic/config.json", **NOMIC_KEYS)
    sources["qwen3"] = shutil.copytree(sources["qwen3"], folder / "qwen3")
    tiny.edit_json(folder / "qwen3/config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True)
    tiny.edit_json(folder / "qwen3/tokenizer_config.json", eos_token="<|endoftext|>")
    files = {name: (source, folder / f"{name}.gguf") for name, source in sources.items()}
    run_scripts(*(conversion(*pair, outtype="q8_0" if name == "MiniLM" else "f32") for name, pair in files.items()))
    return files


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_converted_embedder_gives_the_same_vectors(name, converted):
    with exact(converted[name][0]) as original, exact(converted[name][1]) as llm:
        assert_allclose(vectors(llm, TEXTS), vectors(original, TEXTS), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", [*tiny.CROSS_ENCODERS, "qwen3"])
def test_a_converted_reranker_gives_the_same_scores(name, converted):
    source, file = converted[f"{name} reranker"]
    with exact(source) as original, exact(file) as llm:
        assert_allclose(scores(llm, TEXTS[0], TEXTS[:5]), scores(original, TEXTS[0], TEXTS[:5]), rtol=0, atol=1e-6)


def test_a_real_quantized_embedder_stays_close(converted):
    with exact(converted["MiniLM"][0]) as original, LLM(converted["MiniLM"][1], threads=1) as llm:
        errors = np.linalg.norm(vectors(llm, TEXTS[:5]) - vectors(original, TEXTS[:5]), axis=1)
    assert (errors < 1.2 * np.array([0.0236, 0.0592, 0.0281, 0.0245, 0.0316])).all()  # llama-server's, on this file


def test_a_reranker_that_has_lost_its_pooler_is_refused(converted):
    with pytest.raises(WhimbrelError, match="whose pooler the converter left out"):
        open_checkpoint(str(converted["ms-marco"][1]))
