"""llama.cpp's own converters and programs, from the source tree that LLAMA_SOURCE names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(os.environ.get("LLAMA_SOURCE", "llama.cpp"))
needs_source = pytest.mark.skipif(
    not (SOURCE / "convert_hf_to_gguf.py").exists(), reason="set LLAMA_SOURCE to llama.cpp's source"
)
needs_programs = pytest.mark.skipif(
    not (SOURCE / "build/bin/llama-quantize").exists(), reason="set LLAMA_SOURCE to llama.cpp, built in its build/"
)

# One process takes many jobs, since it imports torch. The converter knows tokenizers by a hash, and not the tiny ones.
_DRIVER = """
import json, runpy, sys, traceback
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel

def rule_or_gpt2(model, tokenizer, known=TextModel.get_vocab_base_pre):
    try:
        return known(model, tokenizer)
    except NotImplementedError:
        return "gpt-2"

TextModel.get_vocab_base_pre = rule_or_gpt2
failures = []
for job in json.load(sys.stdin):
    sys.argv = job
    try:
        runpy.run_path(job[0], run_name="__main__")
    except (Exception, SystemExit):
        failures.append(f"{job[1:]}: {traceback.format_exc(-1)}")
sys.exit("".join(failures) or 0)
"""


def conversion(folder, path, *flags, outtype="f32"):
    return ["convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", outtype, *flags]


def run_scripts(*jobs):
    """Each job is a script of the source tree, and its arguments."""
    listed = json.dumps([[str(SOURCE / script), *map(str, arguments)] for script, *arguments in jobs])
    _run([sys.executable, "-c", _DRIVER, SOURCE], listed)


def quantize(source, path, kind):
    _run([SOURCE / "build/bin/llama-quantize", source, path, kind, "1"])
    return path


def _run(command, text=""):
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-8000:]
