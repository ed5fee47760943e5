import importlib
import json
import os
import pkgutil
import subprocess
import sys
from itertools import product
from pathlib import Path

from whimbrel.ops.cuda import kernels

# What a block may have on sm_86 and sm_89. sm_80 allows 163 KB and sm_90 227 KB.
SHARED_MEMORY_BYTES = 99 * 1024


def launched_kernels():
    """The names that the kernels' files use as `name[grid](...)`."""
    names = set()
    for found in pkgutil.iter_modules(kernels.__path__):
        module = importlib.import_module(f"{kernels.__name__}.{found.name}")
        source = Path(module.__file__).read_text()
        names |= {name for name, value in vars(module).items() if hasattr(value, "warmup") and f" {name}[" in source}
    return names


def test_every_kernel_compiles_at_real_shapes_within_shared_memory():
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", str(Path(__file__).with_name("compile_kernels.py")), "80", "90"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    assert {(target, name) for target, name, _ in compiled} == set(product([80, 90], launched_kernels()))
    assert [(target, name) for target, name, shared_bytes in compiled if shared_bytes > SHARED_MEMORY_BYTES] == []
