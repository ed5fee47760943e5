"""The programs under examples/, run as their docstrings say."""

import os
import subprocess
import sys
from pathlib import Path

from tests.prompts.test_documents import pdf
from tests.server.servers import PATIENCE_SECONDS, serving

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *arguments):
    command, environment = (
        [sys.executable, EXAMPLES / name, *map(str, arguments)],
        os.environ | {"no_proxy": "127.0.0.1"},
    )
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_describe_image(cat_photo):
    assert "cat" in output_of("describe_image.py", cat_photo).lower()


def test_structured_output(server):
    assert output_of("structured_output.py", server.client.base_url) == "Capital(city='Paris', continent='Europe')\n"


def test_tool_loop(server):
    call, answer = output_of("tool_loop.py", server.client.base_url).split("\n", 1)
    assert call.replace(" ", "") == 'get_weather({"city":"Oslo"})'
    assert "snow" in answer.lower() or "17" in answer  # which only the tool knows


def test_ask_pdfs(smollm2, tmp_path):
    wide = {"size": (2000, 100)}
    (tmp_path / "birds.pdf").write_bytes(pdf("Curlews nest on moors.", "A whimbrel winters in Africa.", **wide))
    (tmp_path / "Lease.PDF").write_bytes(pdf("Pets are not allowed.", "The rent is 735 euros a month.", **wide))
    (tmp_path / "damaged.pdf").write_bytes(b"%PDF-1.4")
    with serving(smollm2, "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2") as server:
        output = output_of("ask_pdfs.py", tmp_path, "How much is the rent?", server.client.base_url)
    answer, sources = output.split("Sources:")
    assert "735" in answer
    assert sources.split("\n")[1].strip() == "Lease.PDF, page 2"
