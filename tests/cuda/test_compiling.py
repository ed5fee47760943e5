import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from whimbrel.ops.cuda import kernels

# What a block may have. sm_80 allows more, but sm_86 and sm_89 take the same tiles.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def launched_kernels():
    """The names that the kernels' files use as `name[grid](...)`."""
    names = set()
    for found in pkgutil.iter_modules(kernels.__path__):
        module = importlib.import_module(f"{kernels.__name__}.{found.name}")
        source = Path(module.__file__).read_text()
        names |= {name for name, value in vars(module).items() if hasattr(value, "warmup") and f" {name}[" in source}
    return names


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("extent", ["kernels", pytest.param("variants", marks=pytest.mark.slow)])
def test_every_kernel_compiles_at_real_shapes_within_shared_memory(capability, extent):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", str(Path(__file__).with_name("compile_kernels.py")), str(capability), extent]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    assert {name for name, _ in compiled} == launched_kernels()
    assert [name for name, shared_bytes in compiled if shared_bytes > SHARED_MEMORY_BYTES[capability]] == []
