"""Embedders and rerankers, against the reference ops. tests/search holds the CPU to sentence-transformers."""

import numpy as np
import pytest
import transformers

from tests.checkpoints import seed_weights
from tests.cuda.devices import NARROW, hurry_interpreter, slow_without_gpu
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.cluster.warm_up import open_engine
from whimbrel.core.request import PooledText, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings

pytestmark = slow_without_gpu

SIZES = dict(vocab_size=100, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2,
             max_position_embeddings=64, num_labels=1, pad_token_id=0)  # fmt: skip
MODELS = {
    "bert": ("AutoModelForSequenceClassification", "score", {}),
    "modernbert": ("AutoModel", "embed", dict(local_attention=8)),
    "nomic_bert": ("AutoModel", "embed", {}),
    "qwen3": ("AutoModel", "embed", dict(num_key_value_heads=1, head_dim=32)),
}


def matmul_in_doubles(a, b, dtype=np.float32):
    """For the interpreter, since in floats the last bit of numpy's product depends on a row's place."""
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


def pooled(engine, *lengths):
    token_ids = [token_id for length in lengths for token_id in range(1, 1 + length)]
    texts = tuple(PooledText(length, length // 2, 0) for length in lengths)
    engine.add(Request("texts", Prompt(token_ids), SamplingParams(), texts=texts))
    results = []
    while engine.has_work:
        results += engine.step()
    return np.frombuffer(results[0].pooled, "<f4").reshape(len(lengths), -1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), (NARROW, 0.1)])
@pytest.mark.parametrize("name", MODELS)
def test_results_match_the_reference_and_keep_their_bits(name, dtype, tolerance, tmp_path, monkeypatch):
    hurry_interpreter(monkeypatch)
    monkeypatch.setattr(np, "matmul", matmul_in_doubles)
    head, task, values = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **SIZES | values)
    seed_weights(getattr(transformers, head).from_config(config)).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path), task=task)
    common = dict(max_num_batched_tokens=64, max_num_seqs=4, kv_cache_memory=2**20)
    reference = open_engine(checkpoint, EngineSettings(device="reference", dtype="float32", **common))
    engine = open_engine(checkpoint, EngineSettings(device="cuda", dtype=dtype, deterministic=True, **common))
    together = pooled(engine, 2, 37, 19)
    np.testing.assert_allclose(together, pooled(reference, 2, 37, 19), rtol=0, atol=tolerance)
    np.testing.assert_array_equal(together[2], pooled(engine, 19)[0])
    np.testing.assert_array_equal(together[0], pooled(engine, 2)[0])  # which is a graph's size
