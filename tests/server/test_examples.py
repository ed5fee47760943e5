"""The programs under examples/, run as their docstrings say."""

import os
import subprocess
import sys
from pathlib import Path

from tests.server.servers import PATIENCE_SECONDS

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, argument):
    command, environment = [sys.executable, EXAMPLES / name, str(argument)], os.environ | {"no_proxy": "127.0.0.1"}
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
