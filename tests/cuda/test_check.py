"""`make gpu-check` fails when any of its parts does. A script stands in for Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="it needs make")


@pytest.fixture
def check(tmp_path):
    def run(failing_word):
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\necho "$PYTHONPATH"\ncase "$*" in *{failing_word}*) exit 1;; esac\n')
        python.chmod(0o755)
        command = ["make", "-s", "gpu-check", f"PYTHON={python}", f"GPU_RESULTS={tmp_path}"]
        environment = os.environ | {"PYTHONPATH": "/own/wheels"}
        return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True).returncode

    return run


@pytest.mark.parametrize("part", ["test_real_models", "kernels.xml", "test_families", "qwen3-0.6b", "qwen3-30b-a3b"])
def test_a_part_that_fails_makes_the_check_fail(check, part):
    assert check(part) != 0


def test_the_check_keeps_the_callers_path_and_writes_its_results(check, tmp_path):
    assert check("nothing") == 0
    assert (tmp_path / "qwen3-0.6b.json").read_text() == "src:/own/wheels\n"
