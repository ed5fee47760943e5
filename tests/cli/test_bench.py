import json
import re
import shutil
from importlib.util import find_spec

import pytest

from whimbrel.cli import bench as command
from whimbrel.cli.main import main

SMALL = ["--num-seqs=3", "--min-input-len=5", "--max-input-len=40", "--max-output-len=7", "--max-model-len=64"]


@pytest.fixture
def bench(tiny_checkpoint, tmp_path, capfd):
    shutil.copy(tiny_checkpoint("qwen3_moe") / "config.json", tmp_path)
    return lambda *flags: (
        main(["bench", "--model", str(tmp_path), "--load-format=dummy", *SMALL, *flags]),
        *capfd.readouterr(),
    )


@pytest.mark.slow
@pytest.mark.skipif(bool(find_spec("vllm")), reason="it needs an engine that is missing")
def test_every_engine_makes_as_many_tokens_and_a_missing_one_is_reported(bench):
    status, out, _ = bench("--engine", "all")
    assert status == 0 and "vllm did not run: it is not installed" in out
    assert len(re.findall(r"^Total: 21tok, Time: [\d.]+s, Throughput: [\d.]+tok/s$", out, re.MULTILINE)) == 2
    assert "| Inference Engine | Output Tokens | Time (s) | Throughput (tokens/s) |" in out


def test_json_has_the_machines_limits_and_our_shares(bench):
    status, out, _ = bench("--engine", "cleanvllm-30b", "--quantization", "int8", "--json")
    [result] = json.loads(out)
    assert (status, result["engine"], result["output_tokens"], result["precision"]) == (0, "whimbrel", 21, "int8")
    assert min(result["limits"].values()) > 0 and set(result["shares"]) == {"prefill", "decode"}


def test_it_fails_when_whimbrel_does_even_if_another_engine_runs(bench, monkeypatch):
    measure, result = command._measure, {"output_tokens": 21, "seconds": 1, "tokens_per_second": 21}

    def others_succeed(name, *settings):
        return measure(name, *settings) if name == "whimbrel" else {"engine": name} | result

    monkeypatch.setattr(command, "_measure", others_succeed)
    status, out, _ = bench("--engine", "all", "--kv-cache-memory", "1KiB")
    assert status == 1 and "whimbrel did not run" in out


def test_the_other_engines_are_given_whimbrels_kv_pool(bench, monkeypatch):
    pools = {}

    def measure(name, _, engine):
        pools[name] = engine.kv_cache_memory
        return {"engine": name, "output_tokens": 21, "seconds": 1, "tokens_per_second": 21, "kv_cache_bytes": 2**30}

    monkeypatch.setattr(command, "_measure", measure)
    bench("--engine", "all")
    assert (pools["whimbrel"], pools["vllm"]) == (None, 2**30)


def test_lengths_that_cannot_fit_are_refused(bench):
    status, _, err = bench("--max-output-len", "25")
    assert status == 1 and "65 tokens" in err
