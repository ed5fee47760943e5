"""What a server writes about itself, and the unit that runs it under systemd."""

import json
import re
import shutil
import subprocess

import pytest

from tests.server.servers import serving, wait_for

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "


@pytest.mark.parametrize("level", ["info", "ERROR"])
def test_each_line_has_a_time_and_the_level_reaches_the_workers(tmp_path, level):
    sizes = dict(vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    quantized = {"quant_method": "fp8"}  # of which a worker warns, since dummy weights are not
    config = {"model_type": "llama", "max_position_embeddings": 4096, "quantization_config": quantized} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--load-format", "dummy", "--threads", 1, "--kv-cache-memory", "64KiB", "--trust-remote-code"]
    with serving(tmp_path, *flags, "--log-level", level) as server:
        server.ask(prompt=[1], max_tokens=1)
        wait_for(lambda: level != "info" or "/v1/completions" in server.log)
        logged = [line for line in server.log.splitlines() if not re.match(r"[A-Z][\w ]{9} \S", line)]  # the summary
    if level == "ERROR":
        assert logged == []
        return
    assert all(re.match(TIME, line) for line in logged)
    for words in (
        r"WARNING \[worker pid \d+\] Dummy weights",
        r"WARNING The context of \S+ is cut from 4,096 to 256 tokens, since --kv-cache-memory is 64.0 KiB.*-len 256",
        "WARNING --trust-remote-code",
        "POST /v1/completions 200",
    ):
        assert any(re.match(TIME + words, line) for line in logged), words


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(pytestconfig):
    command = ["systemd-analyze", "verify", pytestconfig.rootpath / "examples/whimbrel.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "whimbrel.service" in done.stderr) == (0, False), done.stderr
